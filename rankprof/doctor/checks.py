"""Each runs a known workload, and gives rankprof's figure beside an independent one."""

from __future__ import annotations

import contextlib
import statistics
import time
from collections.abc import Iterator
from typing import Any, Callable, NamedTuple

import psutil
import torch
import torch.distributed as dist

import rankprof
from rankprof.doctor.bench import REPEATS, Bench
from rankprof.doctor.kernel_trace import KernelTime, traced

_BLOCK_BYTES = 96 << 20
_IDLE_ITERATIONS = 60  # the first ten get few samples
_MOST_TRANSFER_BYTES = 512 << 20


class Check(NamedTuple):
    name: str
    unit: str
    ours: float | None
    independent: float
    allowed: float
    only_above: bool = False  # a cost, which may be as low as it likes

    @property
    def error(self) -> float:
        """As a share of what is allowed."""
        if self.ours is None:
            return 1e9
        difference = self.ours - self.independent
        return (max(0, difference) if self.only_above else abs(difference)) / self.allowed


def _time(bench: Bench, name: str, ours: float | None, independent: float, only_above: bool = False) -> Check:
    share, least_ms = (0.06, 2.0) if bench.api is None else (0.03, 0.6)
    return Check(name, "ms", ours, independent, max(share * independent, least_ms), only_above)


def peaks(bench: Bench, attempt: int) -> Iterator[Check]:
    """The block is freed at once, so only a true peak shows it."""
    held = 0
    with bench.profiled():
        for _ in rankprof.iterate(range(2)):
            block = torch.ones(_BLOCK_BYTES * attempt, dtype=torch.uint8, device=bench.device)
            held = psutil.Process().memory_info().rss if bench.api is None else bench.api.memory_allocated()
            del block
    ours = None if bench.peak_bytes is None else bench.peak_bytes / 2**20
    yield Check("peak memory", "MiB", ours, held / 2**20, 8 if bench.api is None else 1)


class _Busy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, bench: Bench) -> torch.Tensor:
        ctx.bench = bench
        bench.work(25)
        return x.clone()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        ctx.bench.work(50)
        return gradient, None


class _Model(torch.nn.Linear):
    def forward(self, bench: Bench) -> torch.Tensor:  # type: ignore[override]
        output: torch.Tensor = _Busy.apply(self.weight, bench)
        return output


def times(bench: Bench, attempt: int) -> Iterator[Check]:
    model = _Model(4, 4).to(bench.device)

    def step() -> None:
        with rankprof.span("known"):
            bench.work(25)
        model(bench).sum().backward()

    def each_step() -> tuple[float, float]:
        """The time of a step, and how much of it the host takes."""
        taken = [_with_host_ms(bench, step) for _ in rankprof.iterate(range(REPEATS))]
        return statistics.median(pair[0] for pair in taken), statistics.median(pair[1] for pair in taken)

    span_ms, forward_ms = bench.measure_ms(lambda: bench.work(25)), bench.measure_ms(lambda: model(bench))
    losses = [model(bench).sum() for _ in range(REPEATS)]
    backward_ms, (bare_ms, bare_host_ms) = bench.measure_ms(lambda: losses.pop().backward()), each_step()
    with bench.profiled():
        # The host runs ahead here, as in training, so a timer that read the host's clock would show.
        for _ in rankprof.iterate(range(REPEATS), "free"):
            step()
        profiled_ms, host_ms = each_step()
    yield _time(bench, "iteration", bench.median("iterations", "time_ms", phase=["free"]), bare_ms)
    yield _time(bench, "span", bench.median("spans", "time_ms", phase=["free"]), span_ms)
    yield _time(bench, "forward", bench.median("iterations", "forward_ms", phase=["free"]), forward_ms)
    yield _time(bench, "backward", bench.median("iterations", "backward_ms", phase=["free"]), backward_ms)
    yield _time(bench, "overhead, with detail", profiled_ms, bare_ms, only_above=True)
    if bench.api is not None:
        yield Check("host not held up", "ms", host_ms, bare_host_ms, bare_ms / 10, only_above=True)


def _with_host_ms(bench: Bench, function: Callable[[], None]) -> tuple[float, float]:
    host_ms = []

    def timed() -> None:
        began = time.monotonic()
        function()
        host_ms.append((time.monotonic() - began) * 1e3)

    return bench.time_ms(timed), host_ms[0]


def idle_time(bench: Bench, attempt: int) -> Iterator[Check]:
    """The host works between short kernels, which leaves the device idle, and again while a long one hides it."""
    if bench.api is None:
        return

    def spin(ms: float) -> None:
        end = time.monotonic() + ms / 1e3
        while time.monotonic() < end:
            pass

    def steps() -> None:
        for number in rankprof.iterate(range(1 + _IDLE_ITERATIONS)):
            for _ in range(5 * bool(number)):  # the trace would also have a warm-up's kernels
                bench.work(1)
                spin(4)
            if number:
                bench.work(20)
                spin(10)
                bench.synchronize()

    work_ms, traces = 25 / 20 * bench.measure_ms(lambda: bench.work(20)), list[KernelTime]()
    with bench.profiled(), contextlib.nullcontext() if bench.simulated else traced(bench.device.type, traces):
        taken_ms = bench.time_ms(steps)
    # Where there is no trace, as on a simulator, the planted work and a stopwatch give the share.
    independent = traces[0].idle_share if traces else 1 - _IDLE_ITERATIONS * work_ms / taken_ms
    ours = None if bench.idle_share is None else 100 * bench.idle_share
    yield Check(f"idle time, by {'a trace' if traces else 'a stopwatch'}", "%", ours, 100 * independent, 5)


def _ring_pass(bench: Bench, blocks: torch.Tensor, work_ms: float, steps: int) -> None:
    following, previous = (bench.rank + 1) % bench.ranks, (bench.rank - 1) % bench.ranks
    with rankprof.ring_pass() as ring:
        for index in range(steps):
            with ring.step() as step:
                with step.communicate():
                    operations = [
                        dist.P2POp(dist.isend, blocks[0], following),
                        dist.P2POp(dist.irecv, blocks[1], previous),
                    ]
                    works = dist.batch_isend_irecv(operations)
                with step.compute((0, index)):
                    bench.work(work_ms)
                with step.wait():
                    for each in works:
                        each.wait()


def _blocks(bench: Bench, size_bytes: int) -> torch.Tensor:
    return torch.zeros(2, size_bytes // 4, device=bench.device)


def ring_waits(bench: Bench, attempt: int) -> Iterator[Check]:
    """Every eighth rank computes for longer, so in the end the others wait for the difference in every step."""
    if bench.ranks == 1:
        return
    blocks, work_ms, settled = _blocks(bench, 1024), 10 if bench.rank % 8 else 30, 2 * min(bench.ranks, 8)
    compute_ms = bench.measure_ms(lambda: bench.work(work_ms))
    step_ms = max(bench.from_all(compute_ms))
    with bench.profiled():
        for _ in rankprof.iterate(range(3)):
            _ring_pass(bench, blocks, work_ms, settled + 5)
    later = range(settled, settled + 5)
    yield _time(bench, "ring compute", bench.median("ring_steps", "compute_ms", step=later), compute_ms)
    wait = _time(bench, "ring wait", bench.median("ring_steps", "wait_ms", step=later), step_ms)
    yield wait._replace(independent=step_ms - compute_ms)


def ring_overlap(bench: Bench, attempt: int) -> Iterator[Check]:
    """A transfer is about as long as the computation, so a step would double if our events put them in series."""
    if bench.ranks == 1 or bench.api is None:
        return
    trial = _blocks(bench, 16 << 20)
    trial_ms = max(bench.from_all(bench.measure_ms(lambda: _ring_pass(bench, trial, 0, 1))))
    size_bytes = min(_MOST_TRANSFER_BYTES, round((16 << 20) * 10 / trial_ms))
    blocks, work_ms = _blocks(bench, size_bytes), trial_ms * size_bytes / (16 << 20)

    def passes() -> float:
        return statistics.median(
            bench.time_ms(lambda: _ring_pass(bench, blocks, work_ms, 6)) for _ in rankprof.iterate(range(REPEATS))
        )

    bare_ms = passes()
    with bench.profiled():
        profiled_ms = passes()
    yield Check("overlap in a ring", "ms", profiled_ms, bare_ms, max(0.08 * bare_ms, 1.5), only_above=True)


def stream_overlap(bench: Bench, attempt: int) -> Iterator[Check]:
    """Work on a second stream stands in for a transfer. Events go where rankprof puts them in this environment."""
    if bench.api is None:
        return
    api, transfers, observer = bench.api, bench.api.Stream(), bench.api.Stream()

    def step(timed: bool) -> None:
        def mark() -> None:
            if timed:
                api.Event(enable_timing=True).record()

        mark()
        transfers.wait_stream(api.current_stream())
        with api.stream(transfers):
            bench.work(30)
        sent = transfers.record_event()
        if timed and not bench.one_queue:
            with api.stream(observer):
                observer.wait_event(sent)
                mark()
            mark()
        bench.work(20)
        mark()
        api.current_stream().wait_event(sent)

    bare_ms = bench.measure_ms(lambda: step(False))
    yield Check(
        "overlap of two streams", "ms", bench.measure_ms(lambda: step(True)), bare_ms, 0.1 * bare_ms, only_above=True
    )


# Peaks come first, as a process has one counter.
CHECKS = (peaks, times, idle_time, stream_overlap, ring_waits, ring_overlap)
