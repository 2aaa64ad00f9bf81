"""What NCCL, HCCL and torch do that is easy to miss. Each scenario that is named gets a profile of its own."""

import sys
import time

import planted
import torch
import torch.distributed as dist
from torch import nn

import rankprof

FLOATS = 2_000_000  # a simulated link carries this in 8 ms


def lead():
    """The host gets ahead of the device, and the devices start together."""
    planted.work(30)
    dist.all_reduce(buffer(1))


def buffer(floats=FLOATS):
    return torch.zeros(floats, device=device)


def late_for_buffers():
    """DDP broadcasts rank 0's buffers before each forward, and rank 0 is 30 ms late for that."""
    layers = nn.Sequential(planted.Block(10, 20))
    layers.register_buffer("running_mean", torch.zeros(16))
    model = nn.parallel.DistributedDataParallel(layers.to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(12):
        if planted.accelerator is not None:
            lead()
        planted.work(30 * (rank == 0))
        model(torch.ones(4, 16, device=device)).sum().backward()
        optimizer.step()


def behind_its_own_send():
    """Both ways to one peer share a stream. Rank 0's receive stands behind its own send, and waits for no peer."""
    there, back = buffer(3 * FLOATS), buffer()
    for _ in rankprof.iterate(range(8)):
        lead()
        calls = (dist.irecv, dist.isend) if rank else (dist.isend, dist.irecv)
        for work in [call(tensor, 1 - rank) for call, tensor in zip(calls, (there, back))]:
            work.wait()


def newer_operations():
    """Rank 1 is 20 ms late for each."""
    from torch.distributed import _functional_collectives  # noqa: F401

    x, whole, name = buffer(1024), buffer(2048), dist.group.WORLD.group_name
    functional = torch.ops._c10d_functional
    operations = (
        lambda: torch.ops._dtensor.shard_dim_alltoall(x.view(32, 32), 0, 1, name),
        lambda: functional.wait_tensor(functional.isend(x, 0, 0, name) if rank else functional.irecv(x, 1, 0, name)),
        lambda: dist.gather_single(x, None if rank else whole, 0),
    )
    for _ in rankprof.iterate(range(8)):
        lead()
        for operation in operations:
            planted.work(20 * rank)
            operation()


def many_streams():
    """Seven groups and the compute stream fill the eight work queues. Computation hides every transfer."""
    groups, tensors = [dist.new_group() for _ in range(7)], [buffer() for _ in range(7)]
    for _ in rankprof.iterate(range(8)):
        lead()
        works = [dist.all_reduce(each, group=group, async_op=True) for each, group in zip(tensors, groups)]
        with rankprof.span("hiding"):
            planted.work(20)
        for work in works:
            work.wait()
        planted.work(10)


def stuck_at_the_start():
    for _ in rankprof.iterate(range(2)):
        dist.all_reduce(buffer(1))
        time.sleep(1.5 + 600 * rank)
        dist.all_reduce(buffer(1))
        planted.synchronize()


device = planted.start()
planted.keep_early_detail()
rank = dist.get_rank()
for name in sys.argv[1:]:
    with rankprof.profile(name):
        globals()[name]()
planted.finish()
