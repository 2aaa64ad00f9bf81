"""Says what a run's figures leave out, and why."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Iterator

from rankprof.analysis.figures.details import DetailTotals
from rankprof.analysis.figures.peak_flops import dtype_of
from rankprof.analysis.figures.totals import PhaseTotals, growth_of, has_stopped_growing
from rankprof.analysis.report import Finding, Phase, Report, StepTimes
from rankprof.analysis.runs.run import Run
from rankprof.analysis.wording import counted, failed_request, listed, numbered, ranks, sentence, size_text
from rankprof.schema import (
    DROPPED_LINES,
    EARLIER_EXCEPTION,
    FINISHED,
    INCOMPLETE,
    INFERENCE,
    OTHER_PHASES,
    OUT_OF_MEMORY,
    RING,
    TRAIN,
)

HOW_TO_MARK = (
    "No optimizer stepped. Loop over rankprof.iterate(loader), or put each pass of the loop in rankprof.iteration()."
)
NEVER_UPDATED = f"The job's training is not recorded. {HOW_TO_MARK}"
_MOST_ALIKE = 6
OwnTotals = dict[int, dict[str, PhaseTotals]]


def notes_of(
    run: Run, report: Report, own: OwnTotals, details: dict[int, DetailTotals], findings: Iterable[Finding]
) -> Iterator[str]:
    """Each is one or more whole sentences. None begins with a name of the user's, or repeats a finding."""
    said = {(each.kind, rank) for each in findings for rank in each.ranks}
    yield from map(sentence, _about_records(run))
    yield from map(sentence, _about_memory(run, report, own, said))
    yield from map(sentence, _about_iterations(run, report, own))
    yield from map(sentence, _about_detail(run, details))
    yield from map(sentence, _about_rings(report, own, details))


def _by_ranks(pairs: Iterable[tuple[int, str]], form: str = "on {}, {}") -> Iterator[str]:
    """Says each thing once, with the ranks that it holds for."""
    grouped = collections.defaultdict(list)
    for rank, text in pairs:
        grouped[text].append(rank)
    said = list(grouped.items())
    for text, numbers in said[:_MOST_ALIKE]:
        yield form.format(ranks(numbers), text)
    if len(said) > _MOST_ALIKE:
        yield f"there are similar notes about {ranks(rank for _, numbers in said[_MOST_ALIKE:] for rank in numbers)}"


def _about_records(run: Run) -> Iterator[str]:
    if run.status != FINISHED:
        yield f"the run's status is {run.status}, so the figures cover only what was recorded"
    yield from _by_ranks((each.rank, "the record ends early") for each in run.outcome.ranks if each.kind == INCOMPLETE)
    yield from (f"the last line of {record.path} is cut off, and is left out" for record in run.records if record.torn)
    if run.missing_ranks:
        covered = f"{len(run.records)} of {run.world_size} ranks"
        yield f"there is no record of {ranks(run.missing_ranks)}, so the figures cover {covered}"
    if run.label.contradiction is not None:
        yield f"the label {run.config} contradicts the job: {run.label.contradiction}"
    if dropped := {each.rank: count for each in run.records if (count := each.fact(DROPPED_LINES, int))}:
        yield f"on {ranks(dropped)}, {sum(dropped.values())} lines were dropped, as the disk failed or fell behind"
    if run.captured:
        spans = listed([f"{phase} {first}-{last}" for phase, first, last in run.captured])
        yield f"captured iterations, and one on each side, are left out of the timings: {spans}"
    refused = ((record.rank, each) for record in run.records for each in record.captures if each.refusal)
    yield from _by_ranks((rank, f"no capture was made: {each.refusal}") for rank, each in refused)
    incidents = ((record.rank, each) for record in run.records for each in record.incidents)
    yield from _by_ranks(((rank, each.message) for rank, each in incidents if each.kind != EARLIER_EXCEPTION), "{}: {}")
    yield from _by_ranks(((record.rank, limit) for record in run.records for limit in record.texts("limits")), "{}: {}")
    if run.label.gap is not None:
        yield f"the label is only {run.config}, as {run.label.gap}. Set RANKPROF_CONFIG to give the whole label"


def _running_out(run: Run) -> Iterator[tuple[int, str]]:
    for record in run.records:
        if (snapshot := record.snapshot(OUT_OF_MEMORY)) is not None:
            went_on = record.end is not None and record.end.status != OUT_OF_MEMORY
            yield (
                record.rank,
                f"ran out of memory{' and went on. The last time was' * went_on} {failed_request(snapshot)}",
            )


def _about_memory(run: Run, report: Report, own: OwnTotals, said: set[tuple[str, int]]) -> Iterator[str]:
    yield from _by_ranks(
        (rank, "peak memory is unknown") for rank, each in report.ranks.items() if each.peak_bytes is None
    )
    yield from _by_ranks((each for each in _running_out(run) if (OUT_OF_MEMORY, each[0]) not in said), "{} {}")
    if unreached := [rank for rank, each in report.ranks.items() if each.peak_bytes and not each.has_reached_peak]:
        cause = "ran out of memory" if run.status == OUT_OF_MEMORY else "has not run two iterations"
        yield f"the exports give no peak for {ranks(unreached)}, as the job {cause} and so has not reached it"
    unsaid = (record for record in run.records if ("allocator_retries", record.rank) not in said)
    if retries := {record.rank: count for record in unsaid if (count := record.fact("allocator_retries", int))}:
        times = counted(max(retries.values()), "time")
        yield f"on {ranks(retries)}, the allocator ran out of room and emptied its cache, up to {times}"
    growths = {rank: growth_of(phases) for rank, phases in own.items() if ("memory_growth", rank) not in said}
    steady = {rank: each for rank, each in growths.items() if each and each.is_steady}
    if sizes := {
        rank: each.per_iteration_bytes for rank, each in steady.items() if not has_stopped_growing(own[rank], each)
    }:
        yield f"on {ranks(sizes)}, memory grows with each iteration, by up to {size_text(max(sizes.values()))}"


def _about_iterations(run: Run, report: Report, own: OwnTotals) -> Iterator[str]:
    if not report.phases:
        yield f"no iteration was recorded, so there are no timings{f'. {HOW_TO_MARK}' * (run.status == FINISHED)}"
        if outside := max(record.fact("outside_iterations", int) or 0 for record in run.records):
            yield f"spans and ring passes are timed only inside iterations, and {outside} were outside"
    elif run.never_updated:
        yield NEVER_UPDATED
    for phase in report.phases:
        yield from _about_phase(
            phase, {rank: each[phase.name].count for rank, each in own.items() if phase.name in each}
        )
        yield from _about_counts(run, phase) if phase is report.main and phase.ranks else ()
        if absent := [rank for rank, each in own.items() if phase.name not in each and rank not in phase.unheard]:
            yield f"{ranks(absent)} ran no {phase.name} iteration, so that phase's figures are of the other ranks"
    for field, cause in (
        ("unfinished", "that ended in a break or an exception"),
        ("unread", "whose device time could not be read"),
    ):
        counts = ((rank, sum(getattr(each, field) for each in phases.values())) for rank, phases in own.items())
        yield from _by_ranks(
            (rank, f"the figures leave out {counted(count, 'iteration')} {cause}") for rank, count in counts if count
        )


def _about_phase(phase: Phase, timed: dict[int, int]) -> Iterator[str]:
    by_count = collections.defaultdict(list)
    for rank, count in timed.items():
        by_count[count].append(rank)
    if phase.name == OTHER_PHASES:
        yield f"there were too many phases, so the last are recorded as {OTHER_PHASES} and have no timings"
    elif len(by_count) > 1:
        shares = listed([f"{count} on {ranks(numbers)}" for count, numbers in sorted(by_count.items())])
        yield f"the ranks timed different numbers of {phase.name} iterations ({shares})"
    elif not phase.iterations:
        yield f"no {phase.name} iteration was timed after warm-up. Run more iterations, or lower RANKPROF_WARMUP"
    if phase.unheard:
        yield f"the slowest rank's {phase.name} times are left out, as nothing of {ranks(phase.unheard)} is recorded"
    elif phase.counts["tokens"] is None and any(each.counts["tokens"] for each in phase.ranks.values()):
        yield f"tokens per second is left out for {phase.name}, as ranks may share them. Set RANKPROF_CONFIG"


def _about_counts(run: Run, phase: Phase) -> Iterator[str]:
    records = [record for record in run.records if record.rank in phase.ranks]
    if overlapping := [record.rank for record in records if record.calls_overlap(phase.name)]:
        yield (
            f"on {ranks(overlapping)}, several threads called models at once. Only the calls that found no other "
            "running are recorded, so the job's throughput is left out"
        )
    has_tokens = any(own.counts["tokens"] or own.counts["steps"] for own in phase.ranks.values())
    if run.has_embedding and not has_tokens and phase.name in (TRAIN, INFERENCE):
        yield f"tokens are not known for {phase.name}. Call rankprof.count(tokens=...) in each iteration to give them"
    facts = [record.phase_facts(phase.name) for record in records]
    cause = next((each["without_flops"] for each in facts if each.get("without_flops")), None)
    is_counted = any(each.get("flops_dtype") and "without_flops" not in each for each in facts)
    if phase.counts["flops"] is None and not run.missing_ranks and (cause or is_counted):
        cause = str(cause or "they do not follow from the sizes of the model's inputs")[:200]
        yield f"FLOPs are left out for {phase.name}, as {cause}. Call rankprof.count(flops=...) to give them"
    elif phase.rates["flops"] and phase.mfu is None and records[0].device != "cpu":
        device = f"{(records[0].fact('hardware', str) or 'this device')[:60]} in {dtype_of(records[0], phase.name)}"
        yield f"MFU is left out, as the peak of {device} is not known. Set RANKPROF_PEAK_TFLOPS to give it"


def _about_detail(run: Run, details: dict[int, DetailTotals]) -> Iterator[str]:
    if len(details) < len(run.records):
        yield f"the run is large, so only the detail of {ranks(details)} was read. rankprof export reads it all"
    yield from _by_ranks(
        (rank, f"{each.dropped} intervals and ring passes were dropped, for lack of device events or room")
        for rank, each in details.items()
        if each.dropped
    )
    yield from _by_ranks(
        (
            record.rank,
            f"these modules were not timed, as they were not called or ran in fused or compiled code: {listed(names)}",
        )
        for record in run.records
        if record.phases and record.rank in details
        if (names := [name for name in record.texts("watched") if name not in details[record.rank].called])
    )


def _about_rings(report: Report, own: OwnTotals, details: dict[int, DetailTotals]) -> Iterator[str]:
    every = details.items()
    yield from _by_ranks(
        (rank, "no ring pass was timed after warm-up") for rank, each in every if each.saw_ring and not each.rings
    )
    yield from _by_ranks(
        (rank, "some ring passes are left out, as there were too many different schedules")
        for rank, each in every
        if each.unscheduled
    )
    counts = ((phase.with_rings, own[rank][name].count) for rank, each in every for name, phase in each.phases.items())
    if sampled := min(((some, count) for some, count in counts if 0 < some < count), default=None):
        yield "ring times are means over the whole run, from a sample of as few as {} of {} iterations".format(*sampled)
    for profile in report.rings:
        if methods := sorted({mean.method for mean in profile.means} - {RING}):
            yield f"the export {profile.name} holds attention that uses no ring, but {' and '.join(methods)}"
        if any(step.computation is None for mean in profile.means for step in mean.schedule):
            yield f"the export {profile.name} gives no blocks, as they cannot be seen. Use rankprof.ring_pass()"
        if profile is not report.rings[0] or profile.means[0].recomputed:
            yield f"the export {profile.name} holds {profile.about}"
        yield from _by_ranks(
            (mean.rank, f"{mean.direction} {field.removesuffix('_ns')} was not measured in {numbered('step', steps)}")
            for mean in profile.means
            for field in StepTimes._fields
            if (steps := [step for step, times in enumerate(mean.steps) if getattr(times, field) is None])
        )
