"""The jobs that `scripts/bench_cost.py` and `scripts/bench_device_cost.py` measure."""

import contextlib
import sys
import time

import planted
import psutil
import torch
import torch.distributed as dist

import rankprof
from rankprof.hooks.timing import sampling

device = planted.start()


def million():
    torch.ones(1, device=device)
    resident, events = [], []
    with rankprof.profile("runs"):
        for number in rankprof.iterate(range(1_000_000)):
            with rankprof.span("work"):
                pass
            if number % 64 == 0:
                planted.synchronize()
            if number in (99_999, 999_999):
                time.sleep(1)
                resident.append(psutil.Process().memory_info().rss / 2**20)
                events.append(planted.counter("events_live"))
        began = time.monotonic()
    planted.tell(resident_mib=resident, events=events, exit_s=time.monotonic() - began)


def best_us(body, count, profile):
    """Process CPU time for one call of `body`, with the reading and writing that follow it."""
    bursts = []
    with rankprof.profile("runs") if profile else contextlib.nullcontext():
        for calls in (count, 0) * 5:
            began = time.process_time()
            for _ in rankprof.iterate(range(20)):
                for _ in range(calls):
                    body()
                planted.synchronize()
            time.sleep(0.5 * profile)
            bursts.append(time.process_time() - began)
    return (min(bursts[::2]) - min(bursts[1::2])) / 20 / count * 1e6


def device_calls():
    """A span, and a marked ring step, beside the calls of torch that any timer of them needs."""
    api, block, steps = planted.accelerator, torch.ones(2, device=device), 10
    side = api.Stream()
    events = [api.Event(enable_timing=True) for _ in range(6)]

    def span():
        with rankprof.span("work"):
            pass

    def read(*pairs):
        for start, end in pairs:
            while not events[end].query():
                pass
            events[start].elapsed_time(events[end])

    def bare_span():
        events[0].record()
        events[1].record()
        read((0, 1))

    def issue():
        return dist.batch_isend_irecv(
            [dist.P2POp(dist.isend, block[:1], dist.get_rank()), dist.P2POp(dist.irecv, block[1:], dist.get_rank())]
        )

    def ring():
        with rankprof.ring_pass() as ring:
            for _ in range(steps):
                with ring.step() as step:
                    with step.communicate():
                        works = issue()
                    with step.compute():
                        pass
                    with step.wait():
                        for work in works:
                            work.wait()

    def plain_ring():
        for _ in range(steps):
            for work in issue():
                work.wait()

    def bare_step():
        """An event for the step, two each for compute and wait less the one they share, and one on a side stream."""
        for event in events[:4]:
            event.record()
        with api.stream(side):
            side.wait_event(events[0])
            events[4].record()
        read((0, 3), (1, 2), (2, 3), (0, 4))

    costs = {"bare span": best_us(bare_span, 100, False), "bare step": best_us(bare_step, 100, False)}
    plain_us = best_us(plain_ring, 10, False)
    for name, detailed in (("sampled", False), ("detailed", True)):
        sampling.Sampler.wants = lambda sampler, number, detailed=detailed: detailed
        costs[f"{name} span"] = best_us(span, 100, True)
        costs[f"{name} step"] = (best_us(ring, 10, True) - plain_us) / steps
    planted.tell(**costs)


globals()[sys.argv[1]]()
planted.finish()
