"""Says what a run's files leave out, and why."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Iterator

from rankprof.analysis.memory import steady_growth_bytes
from rankprof.analysis.results import Results
from rankprof.analysis.ring import StepTimes
from rankprof.analysis.run import Run
from rankprof.exporters import timings
from rankprof.exporters.memory_text import running_out, size_text
from rankprof.exporters.ring_profile import file_stem
from rankprof.exporters.wording import counted, listed, numbered, ranks
from rankprof.schema import DROPPED_LINES, EXCEPTION, FINISHED, OTHER_PHASES, OUT_OF_MEMORY, RING

_HOW_TO_LABEL = "RANKPROF_CONFIG sets it"
HOW_TO_MARK = (
    "no optimizer stepped, so loop over rankprof.iterate(loader), or put each pass of the loop in rankprof.iteration()"
)
_MOST_ALIKE = 6


def notes(results: Results) -> list[str]:
    topics = _about_ranks, _about_memory, _about_label, _about_iterations, _about_detail, _about_rings
    return [note for topic in topics for note in topic(results)]


def _by_ranks(pairs: Iterable[tuple[int, str]]) -> Iterator[str]:
    """Says each thing once, with the ranks that it holds for."""
    grouped = collections.defaultdict(list)
    for rank, text in pairs:
        grouped[text].append(rank)
    said = list(grouped.items())
    for text, numbers in said[:_MOST_ALIKE]:
        yield f"{ranks(numbers)}: {text}"
    if len(said) > _MOST_ALIKE:
        yield f"{ranks(rank for _, numbers in said[_MOST_ALIKE:] for rank in numbers)}: more of the like"


def _about_ranks(results: Results) -> Iterator[str]:
    run = results.run
    if run.status != FINISHED:
        yield f"the run's status is {run.status}; the figures cover what was recorded"
    yield from (f"{record.path} ends in a torn line, which is left out" for record in run.records if record.torn)
    yield from about_records(run, exceptions=True)


def about_records(run: Run, exceptions: bool) -> Iterator[str]:
    if run.missing_ranks:
        yield f"no record of {ranks(run.missing_ranks)}; the figures cover {len(run.records)} of {run.world_size} ranks"
    if run.label.contradiction is not None:
        yield f"the label {run.config} contradicts the job: {run.label.contradiction}"
    if dropped := {each.rank: count for each in run.records if (count := each.fact(DROPPED_LINES, int))}:
        yield f"{ranks(dropped)}: {sum(dropped.values())} lines were dropped, as the disk failed or fell behind"
    if run.captured:
        spans = listed([f"{phase} {first}-{last}" for phase, first, last in run.captured])
        yield f"captured iterations, and one on each side, are left out of the timings: {spans}"
    refused = ((record.rank, each) for record in run.records for each in record.captures if each.refusal)
    yield from _by_ranks((rank, f"no capture: {each.refusal}") for rank, each in refused)
    incidents = ((record.rank, each) for record in run.records for each in record.incidents)
    yield from _by_ranks((rank, each.message) for rank, each in incidents if exceptions or each.kind != EXCEPTION)
    yield from _by_ranks((record.rank, "peak memory is unknown") for record in run.records if record.peak_bytes is None)
    yield from _by_ranks((record.rank, limit) for record in run.records for limit in record.texts("limits"))


def _about_memory(results: Results) -> Iterator[str]:
    records = results.run.records
    yield from _by_ranks((record.rank, text) for record in records if (text := running_out(record)))
    if unreached := [each.rank for each in records if each.peak_bytes and each.rank not in results.peak_bytes]:
        cause = "ran out of memory" if results.run.status == OUT_OF_MEMORY else "has not run two iterations"
        yield f"{ranks(unreached)}: peak memory is left out, as the job {cause} and so has not reached its peak"
    if retries := {record.rank: count for record in records if (count := record.fact("allocator_retries", int))}:
        times = counted(max(retries.values()), "time")
        yield f"{ranks(retries)}: the allocator emptied its cache to go on, up to {times}"
    if growth := {
        record.rank: size for record in records if (size := steady_growth_bytes(results.totals[record.rank]))
    }:
        yield f"{ranks(growth)}: memory grows with each iteration, by up to {size_text(max(growth.values()))}"


def _about_label(results: Results) -> Iterator[str]:
    label = results.run.label
    if label.gap is not None:
        yield f"the label is only {label.text}, as {label.gap}. {_HOW_TO_LABEL}"
    for phase, rates in results.throughput.items():
        if rates.caveat is not None:
            yield f"{phase}: {rates.caveat}"


def _about_iterations(results: Results) -> Iterator[str]:
    records = results.run.records
    if not results.phases:
        cause = f"; {HOW_TO_MARK}" if results.run.status == FINISHED else ""
        yield f"no iteration was recorded, so there are no timings{cause}"
        if outside := max(record.fact("outside_iterations", int) or 0 for record in records):
            yield f"spans and ring passes are timed only inside iterations, and {outside} were outside"
    for phase in results.phases:
        own = {rank: each.phases[phase.name] for rank, each in results.totals.items() if phase.name in each.phases}
        if phase.name in results.unheard:
            unheard = ranks(results.unheard[phase.name])
            yield f"{phase.name}: the slowest rank's times are left out, as nothing of {unheard} is recorded"
        elif phase.name == OTHER_PHASES:
            yield f"there were too many phases, so the last are recorded as {OTHER_PHASES} and have no timings"
        elif note := uneven_counts(results.run, phase.name, {rank: each.count for rank, each in own.items()}):
            yield note
        elif not phase.slowest_ns:
            yield f"{phase.name}: no iteration was timed after warm-up; run more, or lower RANKPROF_WARMUP"
    for record_note in (_unfinished, _untimed):
        yield from _by_ranks(record_note(results))
    for name in timings.render(results):
        if "/" in name:
            yield f"the phases that ran in another dtype are in {name}"


def uneven_counts(run: Run, phase: str, by_rank: dict[int, int]) -> str | None:
    counts = collections.defaultdict(list)
    for record in run.records:
        counts[by_rank.get(record.rank, 0)].append(record.rank)
    shares = listed([f"{count} on {ranks(numbers)}" for count, numbers in sorted(counts.items())])
    return f"{phase}: ranks timed different numbers of iterations ({shares})" if len(counts) > 1 else None


def _unfinished(results: Results) -> Iterator[tuple[int, str]]:
    for rank, totals in results.totals.items():
        if count := sum(phase.unfinished for phase in totals.phases.values()):
            yield rank, f"left out {counted(count, 'iteration')} that ended in a break or an exception"


def _untimed(results: Results) -> Iterator[tuple[int, str]]:
    for rank, totals in results.totals.items():
        if count := sum(phase.unread for phase in totals.phases.values()):
            yield rank, f"left out {counted(count, 'iteration')} whose device time could not be read"


def _about_detail(results: Results) -> Iterator[str]:
    yield from _by_ranks(
        (rank, f"dropped {totals.dropped} intervals and ring passes, for lack of events or room")
        for rank, totals in results.totals.items()
        if totals.dropped
    )
    yield from _by_ranks(
        (record.rank, f"not timed, as they were not called or ran inside fused or compiled code: {listed(names)}")
        for record in results.run.records
        if record.summaries.phases
        and (names := [name for name in record.texts("watched") if name not in results.totals[record.rank].called])
    )


def _about_rings(results: Results) -> Iterator[str]:
    every = results.totals.items()
    yield from _by_ranks(
        (rank, "no ring pass was timed after warm-up") for rank, each in every if each.saw_ring and not each.ring_means
    )
    yield from _by_ranks(
        (rank, "left out some ring passes, as there were too many different schedules")
        for rank, each in every
        if each.unscheduled
    )
    phases = (phase for _, each in every for phase in each.phases.values())
    if sampled := [(phase.with_rings, phase.count) for phase in phases if 0 < phase.with_rings < phase.count]:
        yield "ring times are means over the whole run, from a sample of as few as {} of {} iterations".format(
            *min(sampled)
        )
    for profile in results.rings:
        if methods := sorted({mean.method for mean in profile.means} - {RING}):
            yield f"{file_stem(profile)} holds attention that uses no ring, but {' and '.join(methods)}"
        if any(step.computation is None for mean in profile.means for step in mean.schedule):
            yield f"{file_stem(profile)} gives no blocks, as they cannot be seen; rankprof.ring_pass() can name them"
        if profile.place or profile.recomputed:
            kind = "recomputed passes" if profile.recomputed else "passes of another schedule or phase"
            yield f"{file_stem(profile)} holds {kind} ({listed(sorted({mean.phase for mean in profile.means}))})"
        yield from _by_ranks(
            (mean.rank, f"{mean.direction} {field.removesuffix('_ns')} was not measured in {numbered('step', steps)}")
            for mean in profile.means
            for field in StepTimes._fields
            if (steps := [step for step, times in enumerate(mean.steps) if getattr(times, field) is None])
        )
