"""The few lines that a job prints at its end. They are plain text, so that the job need not load rich."""

from __future__ import annotations

from collections.abc import Iterator

from rankprof.analysis.report import Phase, Report, StepTimes
from rankprof.analysis.wording import counted, joined
from rankprof.exporters import sentences

_MOST_PHASES = 6
_SHOWN = "tokens", "samples", "decoder_tokens", "real_tokens", "generated_tokens", "prompt_tokens"


def summary(report: Report, status: str | None = None) -> list[str]:
    timed = [phase for phase in report.phases if phase.iterations and not phase.unheard][:_MOST_PHASES]
    lines = [line for phase in timed for line in _phase(phase)]
    if any(each.has_reached_peak for each in report.ranks.values()):
        lines += sentences.memory(report)
    return [sentences.headline(report, status), *(f"  {line}" for line in (*lines, *_rings(report)))]


def _phase(phase: Phase) -> Iterator[str]:
    yield sentences.step_time(phase)
    if len(parts := [f"{name} {part.ns / 1e6:.2f}" for name, part in sentences.parts(phase)]) > 1:
        yield f"  Time by part, in ms: {', '.join(parts)}."
    yield from (f"  {line}" for line in sentences.rates(phase))
    for rank, own in list(phase.ranks.items())[:1]:
        if counts := [
            f"{each:,.0f} {name.replace('_', ' ')}" for name, each in own.counts.items() if each and name in _SHOWN
        ]:
            yield f"  Each iteration on rank {rank} has {joined(counts)}."
    if phase.straggler is not None:
        rank, (_, waiting_ns, work_ns), (_, others_waiting_ns, others_work_ns) = phase.straggler
        against = "{:.2f} ms per iteration, against {:.2f} ms for the others.".format
        yield f"  Rank {rank} worked longest: {against((work_ns or 0) / 1e6, (others_work_ns or 0) / 1e6)}"
        if waiting_ns is not None and others_waiting_ns and waiting_ns < others_waiting_ns / 2:
            yield f"  Rank {rank} waited least: {against(waiting_ns / 1e6, others_waiting_ns / 1e6)}"


def _rings(report: Report) -> Iterator[str]:
    for direction, name in (("fwd", "forward"), ("bwd", "backward")):
        if means := [mean for ring in report.rings[:1] for mean in ring.means if mean.direction == direction]:
            mean = max(means, key=lambda mean: mean.whole_pass.wait_ns or 0)
            times = zip(StepTimes._fields, mean.whole_pass)
            figures = ", ".join(f"{field.removesuffix('_ns')} {ns / 1e6:.2f}" for field, ns in times if ns is not None)
            one = f"{name} {mean.method} pass of {counted(len(mean.steps), 'step')}"
            yield from [f"Rank {mean.rank} waits most in a {one}. Its times, in ms: {figures}."] * bool(figures)
