"""Every figure that the exports and the summary give about one run."""

from __future__ import annotations

import collections
import statistics
from typing import NamedTuple

from rankprof.analysis.communication import waiting_ns
from rankprof.analysis.label import coordinates_of
from rankprof.analysis.record import Record, timed
from rankprof.analysis.ring import RingMean, RingProfile, add_passes, profiles
from rankprof.analysis.run import Run
from rankprof.analysis.throughput import Throughput, throughput_of
from rankprof.analysis.timings import FEWEST_ITERATIONS, PhaseTimings, main_phase, phase_timings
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
    waiting_ns: dict[tuple[str, int], int]  # by phase and number


class LeastWaiting(NamedTuple):
    rank: int
    waiting_ns: float
    others_ns: float


class Results(NamedTuple):
    run: Run
    peak_bytes: dict[int, int]  # by rank
    phases: list[PhaseTimings]
    iteration_ns: float | None  # the largest of the ranks' means in the main phase
    throughput: dict[str, Throughput]  # by phase
    pp_size: int
    rings: list[RingProfile]
    details: list[DetailFacts]
    least_waiting: LeastWaiting | None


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
        least_waiting=None if main is None or slowest is None else _least_waiting(run, details, main.name, slowest[1]),
    )


def _least_waiting(run: Run, details: list[DetailFacts], phase: str, iteration_ns: float) -> LeastWaiting | None:
    """The rank that keeps waiting less than any other of its stage, if there is one."""
    stages = collections.defaultdict(list)
    for record, facts in zip(run.records, details):
        stages[coordinates_of(record).get("pp")].append(facts)
    found = []
    for members in stages.values():
        shared = [
            key for key in members[0].waiting_ns if key[0] == phase and all(key in each.waiting_ns for each in members)
        ]
        if len(members) > 1 and len(shared) >= FEWEST_ITERATIONS:
            ordered = sorted(
                (statistics.median(map(each.waiting_ns.__getitem__, shared)), each.rank) for each in members
            )
            (least_ns, rank), (next_ns, _) = ordered[:2]
            wins = sum(min(members, key=lambda each: each.waiting_ns[key]).rank == rank for key in shared)
            if next_ns - least_ns > 0.05 * iteration_ns and wins >= 0.8 * len(shared):
                found.append(LeastWaiting(rank, least_ns, statistics.median(ns for ns, _ in ordered[1:])))
    return max(found, key=lambda each: each.others_ns - each.waiting_ns, default=None)


def _pp_size(run: Run) -> int:
    given = run.meta.get("pp_size")
    if type(given) is int and given > 0:
        return given
    return run.label.sizes.get("pp", 1)


def _detail_facts(record: Record) -> DetailFacts:
    means: dict[tuple[object, ...], RingMean] = {}
    called: set[str] = set()
    waits: dict[tuple[str, int], int] = {}
    saw_ring, ring_iterations, unscheduled, dropped = False, 0, 0, 0
    for iteration, detail in record.details():
        dropped += detail.dropped
        called.update(row.name for row in detail.rows if row.kind == FORWARD)
        saw_ring = saw_ring or any(row.kind == RING for row in detail.rows)
        if timed(iteration):
            ring_passes = add_passes(means, record.rank, iteration.phase, detail.rows)
            ring_iterations += bool(ring_passes)
            unscheduled += sum(each.schedule is None for each in ring_passes)
            if (waited_ns := waiting_ns(detail)) is not None:
                waits[iteration.phase, iteration.number] = waited_ns
    ring_phases = {mean.phase for mean in means.values()}
    possible = sum(sum(record.summaries.phases[phase].timed()) for phase in ring_phases)
    never_called = [name for name in record.texts("watched") if name not in called] if record.summaries.phases else []
    return DetailFacts(
        record.rank,
        list(means.values()),
        ring_iterations,
        possible,
        saw_ring,
        unscheduled,
        dropped,
        never_called,
        waits,
    )
