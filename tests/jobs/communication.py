"""Collectives and transfers with planted lateness. Each scenario that is named gets a profile of its own."""

import gc
import sys
import time

import planted
import torch
import torch.distributed as dist
import torch.utils.checkpoint
from torch import nn

import rankprof
from rankprof.hooks.devices import ACCELERATORS
from rankprof.hooks.timing.sampling import Sampler
from rankprof.hooks.timing.timeline import RESERVED_EVENTS
from rankprof.job import lifecycle

ON_CPU = planted.accelerator is None
# A simulated link carries this in 8 ms.
FLOATS = 1000 if ON_CPU else 2_000_000


def lead():
    """The host gets ahead of the device, and the devices start together."""
    planted.work(30)
    dist.broadcast(token, 0)
    dist.broadcast(token, 1)


def empty_backend(pause_s=0.3):
    """When a backend frees the tensors of Works that nobody waited for is up to its watchdog. This leaves it none."""
    while gc.collect():  # a sharded model can take more than one collection to free
        pass
    for _ in range(2):
        planted.synchronize()
        time.sleep(0 if ON_CPU else pause_s)
        dist.broadcast(token, 0, async_op=True).wait()


def buffer(floats=FLOATS):
    return torch.zeros(floats, device=device)


def collectives():
    """Rank 1 is 20 ms late for an all-reduce. Then an all-gather is hidden behind work."""
    whole, part, reduced = buffer(2 * FLOATS), buffer(), buffer()
    for _ in rankprof.iterate(range(8)):
        lead()
        planted.work(20 * rank)
        dist.all_reduce(reduced)
        work = dist.all_gather_into_tensor(whole, part, async_op=True)
        planted.work(25)
        work.wait()


def functional():
    from torch.distributed import _functional_collectives as collectives

    reduced = buffer()
    for _ in rankprof.iterate(range(8)):
        lead()
        planted.work(20 * rank)
        collectives.all_reduce(reduced, "sum", dist.group.WORLD).add_(1)


def slow_backward():
    """Two buckets, each 8 ms on a simulated link. The first is hidden. Rank 1 is 30 ms slower before the second."""

    class Layer(planted.Block):
        def __init__(self, backward_ms):
            super().__init__(0, backward_ms)
            self.weight = nn.Parameter(torch.zeros(FLOATS))

        def forward(self, x):
            return super().forward(x + self.weight[0])

    layers = nn.Sequential(Layer(20 + 30 * rank), Layer(20))
    model = nn.parallel.DistributedDataParallel(layers.to(device), bucket_cap_mb=FLOATS * 4 / 2**20 * 0.9)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for number in range(10):
        if number < 2:  # DDP makes its buckets anew after the first iteration
            empty_backend(pause_s=1.1 if planted.KIND == "npu" else 0.3)  # HCCL's watchdog comes by less often
        lead()
        model(torch.ones(4, 16, device=device)).sum().backward()
        optimizer.step()


def between_samples(interrupted=False):
    """Rank 0 has detail in every iteration, and rank 1 in few. Each tells what it had issued in mid-backward.

    If `interrupted`, the job has a transfer of its own in one backward that rank 1 does not sample.
    """
    layers = nn.Sequential(*(nn.Linear(64, 64) for _ in range(4)))
    model = nn.parallel.DistributedDataParallel(layers.to(device), bucket_cap_mb=0.01)
    optimizer, session, seen = torch.optim.SGD(model.parameters(), lr=0.01), lifecycle.state.session, []

    def half_way(gradient):
        if interrupted and number == 5:
            swap(buffer(4))()
        tapped = torch._C._dispatch_has_kernel_for_dispatch_key("c10d::allreduce_", "BackendSelect")
        seen.append([tapped, *session._heartbeats.issued(2)[0][3:]])

    layers[0].weight.register_hook(half_way)
    wants, Sampler.wants = Sampler.wants, lambda sampler, number: rank == 0 or number in (0, 1, 2, 8)
    for number in range(11):  # noqa: B007
        model(torch.ones(4, 64, device=device)).sum().backward()
        optimizer.step()
        dist.all_reduce(buffer(1))
    Sampler.wants = wants
    planted.tell(**{f"issued, interrupted: {interrupted}": seen})


def interrupted():
    between_samples(interrupted=True)


def sharded():
    """FSDP2's collectives run on streams of its own. Rank 1 is 20 ms late for them."""
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(planted.Block(10, 10).to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(8):
        lead()
        planted.work(20 * rank)
        optimizer.step()
        model(torch.ones(4, 16, device=device)).sum().backward()


def accumulating():
    """With one layer, FSDP2 overlaps nothing. Each reduction begins after the compute stream has begun to wait."""
    from torch.distributed.fsdp import fully_shard

    model = planted.Block(5, 10)
    model.large = torch.nn.Parameter(torch.zeros(4_000_000))
    model.register_forward_pre_hook(lambda module, args: args[0] + module.large[0])
    optimizer = torch.optim.SGD(fully_shard(model.to(device)).parameters(), lr=0.01)
    for _ in range(8):
        for _ in range(2):
            model(torch.ones(4, 16, device=device)).sum().backward()
        optimizer.step()
        planted.synchronize()


def on_another_stream():
    """As in FSDP, a synchronous collective on a stream of its own is hidden by the computation that follows."""
    side, gradients = planted.accelerator.Stream(), buffer()
    for _ in rankprof.iterate(range(8)):
        lead()
        side.wait_stream(planted.accelerator.current_stream())
        with planted.accelerator.stream(side):
            dist.all_reduce(gradients)
        planted.work(20)
        planted.accelerator.current_stream().wait_stream(side)


def synchronizing():
    """It never calls `wait`. Rank 1 works 20 ms longer."""
    model = planted.Block(30 + 20 * rank, 30).to(device)
    optimizer, gradients = torch.optim.SGD(model.parameters(), lr=0.01), buffer()
    for _ in range(8):
        model(torch.ones(4, 16, device=device)).sum().backward()
        dist.all_reduce(gradients, async_op=True)
        planted.synchronize()
        optimizer.step()


class Stage(torch.autograd.Function):
    """Pipeline traffic, even inside a Function, with a halo exchange for good measure."""

    @staticmethod
    def forward(ctx, x):
        for _ in range(3):
            (dist.recv if rank else dist.send)(buffer(4), 1 - rank)
        swap(buffer(4))()
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        for _ in range(3):
            (dist.send if rank else dist.recv)(buffer(4), 1 - rank)
        return grad


def swap(outgoing):
    incoming = torch.empty_like(outgoing)
    works = dist.batch_isend_irecv(
        [dist.P2POp(dist.isend, outgoing, 1 - rank), dist.P2POp(dist.irecv, incoming, 1 - rank)]
    )
    return lambda: [work.wait() for work in works] and incoming


def pipeline():
    for _ in rankprof.iterate(range(4)):
        Stage.apply(torch.ones(1, device=device, requires_grad=True)).backward()
        for _ in range(3):  # as 1F1B sends forward and receives backward
            swap(buffer(4))()


class RingAttention(torch.autograd.Function):
    """Rank 1 posts 20 ms late. What is sent is a temporary, and the peak comes while it is in flight."""

    @staticmethod
    def forward(ctx, x):
        planted.work(20 * rank)
        arrive = swap(buffer())
        buffer(3 * FLOATS)
        planted.work(2)
        ctx.save_for_backward(arrive()[:1] * x)
        planted.work(5)
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        _ = ctx.saved_tensors
        return grad


def late_peer():
    for _ in rankprof.iterate(range(8)):
        lead()
        RingAttention.apply(torch.ones(1, device=device))


class Mixer(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        for _ in range(3):
            swap(x)()
        return x.clone()


def nameless():
    for _ in rankprof.iterate(range(3)):
        Mixer.apply(torch.ones(1, device=device))


def few_events():
    family = next(family for family in ACCELERATORS if family.kind == planted.KIND)
    usual, family.max_events = family.max_events, RESERVED_EVENTS + 100
    for _ in rankprof.iterate(range(2)):
        for _ in range(20):
            Mixer.apply(torch.ones(1, device=device))
        planted.synchronize()
    family.max_events = usual


def recomputed():
    for _ in rankprof.iterate(range(3)):
        x = torch.ones(1, device=device, requires_grad=True)
        torch.utils.checkpoint.checkpoint(RingAttention.apply, x, use_reentrant=False).backward()


def switched_off():
    late_peer()


class HeadsAllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scatter, gather):
        ctx.dimensions = gather, scatter
        swapped = torch.empty_like(x)
        dist.all_to_all_single(swapped, x.contiguous())
        return swapped

    @staticmethod
    def backward(ctx, grad):
        return HeadsAllToAll.apply(grad, *ctx.dimensions), None, None


def ulysses():
    """Each of the four all-to-alls takes 4 ms on a simulated link."""
    for _ in rankprof.iterate(range(8)):
        query, key, value = (buffer().view(2, 1, -1).requires_grad_() for _ in range(3))
        lead()
        mixed = sum(HeadsAllToAll.apply(each, 2, 1) for each in (query, key, value))
        HeadsAllToAll.apply(planted._Work.apply(mixed, 10, 20), 1, 2).sum().backward()


device = planted.start()
planted.keep_early_detail()
planted.time_scale = 3 if ON_CPU else 1
gc.disable()  # when a collection comes would change the peak, and would hide a cycle that holds a tensor
rank, token = dist.get_rank(), buffer(1)
for name in sys.argv[1:]:
    syncs = planted.counter("host_syncs") or 0
    with rankprof.profile(name, ring=name != "switched_off", warmup=0 if name == "few_events" else 2):
        globals()[name]()
    if not ON_CPU:
        planted.tell(**{name: [planted.counter("host_syncs") - syncs, planted.accelerator.max_memory_allocated()]})
        empty_backend()
        planted.accelerator.reset_peak_memory_stats()
planted.finish()
