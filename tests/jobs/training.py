"""Data-parallel training with planted times and allocations. Each scenario that is named gets a profile of its own."""

import contextlib
import gc
import sys
import threading
import time

import planted
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import rankprof

MIB = 1 << 20


def ones():
    return torch.ones(4, 16, device=device, requires_grad=True)


def lead():
    """Lets the host get ahead of the device."""
    planted.work(15)


class Model(nn.Module):
    def __init__(self, reentrant=None):
        super().__init__()
        self.reentrant = reentrant
        self.first, self.second = planted.Block(10, 20), planted.Block(5, 15)

    def forward(self, x):
        hidden = self.first(x) if self.reentrant is None else checkpoint(self.first, x, use_reentrant=self.reentrant)
        return {"output": self.second(hidden)}


def early():
    """The profile starts before the job has a device or a process group."""
    global device
    with rankprof.profile("early"):
        with rankprof.span("set-up"):
            device = planted.start()
        # The last rank has the highest peak, and it comes during warm-up.
        for number in rankprof.iterate(range(4)):
            block = torch.ones((1 + dist.get_rank()) * (96 if number == 0 else 1) * MIB // 4, device=device)
            del block
    planted.tell(early_peak=planted.accelerator and planted.accelerator.max_memory_allocated())


def times():
    """Nothing synchronises, so the host runs far ahead."""
    model = Model().to(device)
    planted.synchronize()
    with rankprof.profile("times", module_depth=1):
        rankprof.watch(model)
        syncs = planted.counter("host_syncs")
        for _ in rankprof.iterate(range(12)):
            loss = model(ones())["output"].sum()
            with rankprof.span("outer"):
                planted.work(4)
                with rankprof.span("inner"):
                    planted.work(6 + 10 * dist.get_rank())
            loss.backward()
    planted.tell(added_syncs=syncs is not None and planted.counter("host_syncs") - syncs)


def recomputation():
    for reentrant in (True, False):
        for depth in (0, 1):
            model = Model(reentrant).to(device)
            with rankprof.profile(f"recomputation-{reentrant}-{depth}", module_depth=depth):
                rankprof.watch(model)
                for _ in rankprof.iterate(range(7)):
                    lead()
                    model(ones())["output"].sum().backward()


def nested():
    with rankprof.profile("nested"):
        for _ in rankprof.iterate(range(7)):
            lead()
            for _ in rankprof.iterate(range(2), "eval"):
                planted.work(12)
            with rankprof.iteration("decode"):
                planted.work(8)
            planted.work(5)


def threads():
    def prefetch():
        with rankprof.span("prefetch"):
            time.sleep(0.01)

    with rankprof.profile("threads"):
        for _ in rankprof.iterate(range(7)):
            thread = threading.Thread(target=prefetch)
            thread.start()
            thread.join()


def resets():
    """The job resets the peak counter in each iteration, and reads it."""
    api, seen = planted.accelerator, {}
    if api is None:
        return
    for name, profile in (("bare", contextlib.nullcontext()), ("profiled", rankprof.profile("resets"))):
        seen[name] = []
        with profile:
            api.reset_peak_memory_stats()
            for size in rankprof.iterate([2, 30, 4, 2]):
                torch.empty(size * MIB // 4, device=device)
                seen[name].append(api.max_memory_allocated())
                api.reset_peak_memory_stats()
                seen[name].append(api.max_memory_allocated())
    planted.tell(counter_readings=seen)


def hidden_peak():
    torch.ones(256 * MIB // 4, device=device)
    with rankprof.profile("hidden-peak"):
        for _ in rankprof.iterate(range(3)):
            torch.ones(MIB // 4, device=device)


def barriers():
    """Rank 1 is late for every meeting, and slower. An all-reduce would pass on any lateness that got through."""
    with rankprof.profile("barriers", barrier=True):
        for _ in range(9):
            time.sleep(0.06 * dist.get_rank())
            with rankprof.iteration():
                planted.work(30 + 20 * dist.get_rank())
            time.sleep(0.06 * dist.get_rank())
            with rankprof.iteration("joined"):
                planted.work(20)
                dist.all_reduce(torch.ones(1, device=device))


def benchmark():
    def decode():
        calls.append(None)
        planted.work(20 + 20 * dist.get_rank())

    calls, results = [], {}
    starts = planted.counter("profiler_starts"), planted.counter("profiler_stops")
    with rankprof.profile("benchmark", meta={"dtype": "bf16"}):
        results["inside"] = rankprof.benchmark(decode, phase="decode", warmup=3, repeat=7).slowest_ms
    planted.tell(calls=len(calls), profiler=[starts, [planted.counter(f"profiler_{x}") for x in ("starts", "stops")]])
    results["outside"] = rankprof.benchmark(decode, warmup=0, repeat=7).slowest_ms
    with rankprof.profile("benchmark-alone", config="alone") if dist.get_rank() else contextlib.nullcontext():
        results["one rank"] = rankprof.benchmark(decode, warmup=0, repeat=7).slowest_ms
    planted.tell(benchmark=results)


early()
for scenario in sys.argv[1:]:
    planted.time_scale = 3 if planted.accelerator is None and scenario in ("times", "recomputation", "nested") else 1
    globals()[scenario]()
    # A collection can come on any thread. On Ascend, an event that a new thread destroys touches device 0.
    collector = threading.Thread(target=gc.collect)
    collector.start()
    collector.join()
    planted.synchronize()
planted.tell(device_mask=planted.counter("device_mask"))
planted.finish()
