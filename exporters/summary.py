"""The few lines that a job prints at its end."""

from __future__ import annotations

from collections.abc import Iterator

from rankprof.analysis.memory import picture_of
from rankprof.analysis.results import Results
from rankprof.analysis.ring import StepTimes
from rankprof.analysis.totals import PhaseTotals
from rankprof.exporters.memory_text import contents, place
from rankprof.exporters.wording import counted, rates_text
from rankprof.schema import ALL_PARTS

_MOST_PHASES = 6


def summary(results: Results, status: str | None = None) -> list[str]:
    run = results.run
    devices = " and ".join(sorted({record.device.partition(":")[0] for record in run.records}))
    lines = [*_phases(results), *_waiting(results), *_memory(results), *_rings(results)]
    return [
        f"{run.config}, {counted(run.world_size, 'rank')} on {devices}, {status or run.status}",
        *(f"  {x}" for x in lines),
    ]


def _phases(results: Results) -> Iterator[str]:
    for phase in results.phases[:_MOST_PHASES]:
        if phase.slowest_mean is not None and phase.iteration_ns is not None:
            rank, mean_ns = phase.slowest_mean
            who = f"the slowest rank ({rank})" if phase.iteration_ns == mean_ns else "whichever rank was slowest"
            count, time_ms = len(phase.slowest_ns), phase.iteration_ns / 1e6
            yield f"{phase.name}: {time_ms:.2f} ms per iteration on {who}, over {counted(count, 'iteration')}"
            own = results.totals[rank].phases[phase.name]
            if own.count == own.with_parts == count and phase.iteration_ns == mean_ns:
                parts_ns = zip(ALL_PARTS, [*own.parts_ns, own.time_ns - sum(own.parts_ns)])
                shares = [f"{part} {ns / count / 1e6:.2f}" for part, ns in parts_ns if ns / count >= 5000]
                yield from [f"  {', '.join(shares)}"] * (len(shares) > 1)
            if rates := rates_text(results.throughput[phase.name]):
                yield f"  {rates}"
            if inputs := _inputs(own):
                yield f"  each iteration on rank {rank}: {inputs}"


def _inputs(totals: PhaseTotals) -> str:
    samples, decoder_tokens, real_tokens = totals.inputs
    amounts = {
        "samples": samples,
        "tokens": totals.tokens,
        "decoder tokens": decoder_tokens,
        "real tokens": real_tokens,
    }
    shown = [f"{name} {total / totals.count:,.0f}" for name, total in amounts.items() if total]
    return ", ".join(shown) if samples or decoder_tokens or real_tokens else ""


def _waiting(results: Results) -> Iterator[str]:
    if (least := results.least_waiting) is not None:
        against = f"{least.waiting_ns / 1e6:.2f} ms per iteration, against {least.others_ns / 1e6:.2f} for the others"
        yield f"rank {least.rank} waited least: {against}"


def _memory(results: Results) -> Iterator[str]:
    peaks = results.peak_bytes
    if peaks:
        highest, lowest = max(peaks, key=peaks.__getitem__), min(peaks, key=peaks.__getitem__)
        spread = f", down to {peaks[lowest] / 2**20:.1f} MiB on rank {lowest}" if lowest != highest else ""
        yield f"peak memory: {peaks[highest] / 2**20:.1f} MiB on rank {highest}{spread}"
        record = next(record for record in results.run.records if record.rank == highest)
        if (picture := picture_of(record, "peak")) is not None:
            yield f"  {place(picture)}: {contents(picture)}"


def _rings(results: Results) -> Iterator[str]:
    means = results.rings[0].means if results.rings else []
    for direction in ("fwd", "bwd"):
        passes = [(mean, mean.whole_pass) for mean in means if mean.direction == direction]
        if passes:
            mean, times = max(passes, key=lambda pair: pair[1].wait_ns or 0)
            figures = ", ".join(
                f"{field.removesuffix('_ns')} {ns / 1e6:.2f}"
                for field, ns in zip(StepTimes._fields, times)
                if ns is not None
            )
            steps = counted(len(mean.steps), "step")
            yield f"{mean.method} {direction}, {steps}: {figures} ms per pass on rank {mean.rank}, which waits most"
