"""Every figure that the exports and the summary give about one run."""

from __future__ import annotations

from typing import NamedTuple

from rankprof.analysis.record import Record, timed
from rankprof.analysis.ring import RingMean, RingProfile, passes_in, profiles
from rankprof.analysis.run import Run
from rankprof.analysis.throughput import Throughput, throughput_of
from rankprof.analysis.timings import PhaseTimings, main_phase, phase_timings
from rankprof.schema import FORWARD, RING


class DetailFacts(NamedTuple):
    """What one rank's detail holds."""

    rank: int
    ring_means: list[RingMean]
    ring_iterations: int  # the timed iterations that the means are from
    ring_iterations_possible: int  # the timed iterations of the same phases
    saw_ring: bool
    unscheduled: int  # passes whose schedule was not kept
    dropped: int
    never_called: list[str]  # watched modules


class Results(NamedTuple):
    run: Run
    peak_bytes: dict[int, int]  # by rank
    phases: list[PhaseTimings]
    iteration_ns: float | None  # the largest of the ranks' means in the main phase
    throughput: dict[str, Throughput]  # by phase
    pp_size: int
    rings: list[RingProfile]
    details: list[DetailFacts]


def results_of(run: Run) -> Results:
    phases = phase_timings(run.records)
    main = main_phase(phases)
    slowest = None if main is None else main.slowest_mean
    details = [_detail_facts(record) for record in run.records]
    return Results(
        run,
        peak_bytes={record.rank: record.peak_bytes for record in run.records if record.peak_bytes is not None},
        phases=phases,
        iteration_ns=None if slowest is None else slowest[1],
        throughput={phase.name: throughput_of(run.records, run.label, phase.name) for phase in phases},
        pp_size=_pp_size(run),
        rings=profiles([mean for facts in details for mean in facts.ring_means]),
        details=details,
    )


def _pp_size(run: Run) -> int:
    given = run.meta.get("pp_size")
    if type(given) is int and given > 0:
        return given
    return run.label.sizes.get("pp", 1)


def _detail_facts(record: Record) -> DetailFacts:
    means: dict[tuple[object, ...], RingMean] = {}
    called: set[str] = set()
    saw_ring, ring_iterations, unscheduled, dropped = False, 0, 0, 0
    for iteration, detail in record.details():
        dropped += detail.dropped
        called.update(row.name for row in detail.rows if row.kind == FORWARD)
        saw_ring = saw_ring or any(row.kind == RING for row in detail.rows)
        ring_passes = list(passes_in(detail.rows)) if timed(iteration) else []
        ring_iterations += bool(ring_passes)
        for each in ring_passes:
            if each.schedule is None:
                unscheduled += 1
                continue
            key = iteration.phase, each.direction, each.recomputed, each.method, each.schedule, len(each.steps)
            if key not in means:
                means[key] = RingMean(record.rank, iteration.phase, each)
            means[key].add(each)
    ring_phases = {mean.phase for mean in means.values()}
    possible = sum(iteration.phase in ring_phases and timed(iteration) for iteration in record.iterations)
    never_called = [name for name in record.texts("watched") if name not in called] if record.iterations else []
    return DetailFacts(
        record.rank, list(means.values()), ring_iterations, possible, saw_ring, unscheduled, dropped, never_called
    )
