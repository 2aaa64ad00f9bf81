"""DDP on the CPU, in which only rank 1 cruises. Each rank tells what it had issued in the middle of each backward."""

import planted
import torch
import torch.distributed as dist
from torch import nn

import rankprof
from rankprof import lifecycle
from rankprof.hooks.sampling import Sampler

planted.start()
rank, issued, cruised, lingered = dist.get_rank(), [], [], []
Sampler.wants = lambda sampler, number: rank == 0 or number in (0, 1, 2, 45)
layers = nn.Sequential(*(nn.Linear(64, 64) for _ in range(4)))
model = nn.parallel.DistributedDataParallel(layers, bucket_cap_mb=0.01)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)


def half_way(gradient):
    issued.append(session._pulse.issued(2)[0][3:])
    cruised.append(session._cruise.thread is not None)
    lingered.append(session._cruise.tally_lingers)


def accumulate():
    with model.no_sync():
        model(torch.ones(4, 64)).sum().backward()


ONE_OFFS = {
    20: lambda: dist.all_reduce(torch.ones(1)),
    25: dist.monitored_barrier,
    30: lambda: nn.parallel.DistributedDataParallel(nn.Linear(2, 2)),
    35: lambda: (dist.recv if rank else dist.send)(torch.ones(1), 1 - rank),
    40: accumulate,
    **dict.fromkeys(range(60, 70), lambda: dist.all_reduce(torch.ones(1))),
    **dict.fromkeys(range(75, 85), lambda: dist._broadcast_coalesced(dist.group.WORLD, [torch.ones(1)], 64, 0)),
}

layers[0].weight.register_hook(half_way)
with rankprof.profile("runs"):
    session = lifecycle.state.session
    for number in range(100):
        model(torch.ones(4, 64)).sum().backward()
        optimizer.step()
        ONE_OFFS.get(number, int)()
    dist.destroy_process_group()
planted.tell(issued=issued, cruised=sum(cruised), lingered=sum(lingered))
