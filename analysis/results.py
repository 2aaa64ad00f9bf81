"""Every figure that the exports and the summary give about one run."""

from __future__ import annotations

import collections
import statistics
from typing import Callable, NamedTuple

from rankprof.analysis.layout import coordinates_of
from rankprof.analysis.record import Record
from rankprof.analysis.ring import RingProfile, profiles
from rankprof.analysis.run import Run
from rankprof.analysis.throughput import Throughput, throughput_of
from rankprof.analysis.timings import FEWEST_ITERATIONS, MergeSums, PhaseTimings, main_phase, timings_of
from rankprof.analysis.totals import RankTotals, totals_of
from rankprof.schema import FINISHED, OTHER_PHASES, OUT_OF_MEMORY, UNFINISHED

# The optimizer makes its state in the first iteration, so the second is the first that can have the usual peak.
_ITERATIONS_TO_THE_PEAK = 2


class LeastWaiting(NamedTuple):
    rank: int
    waiting_ns: float
    others_ns: float


class Results(NamedTuple):
    run: Run
    totals: dict[int, RankTotals]  # by rank
    peak_bytes: dict[int, int]  # by rank
    phases: list[PhaseTimings]
    unheard: dict[str, list[int]]  # for a phase that has no timings: the ranks that may have run it unrecorded
    iteration_ns: float | None  # in the main phase
    throughput: dict[str, Throughput]  # by phase
    pp_size: int
    rings: list[RingProfile]
    least_waiting: LeastWaiting | None


def results_of(run: Run) -> Results:
    totals = {record.rank: totals_of(record) for record in run.records}
    return results_from(run, totals, timings_of, lambda phase: throughput_of(run.records, run.label, phase))


def results_from(
    run: Run,
    totals: dict[int, RankTotals],
    timings: Callable[[str, list[Record]], PhaseTimings],
    throughput: Callable[[str], Throughput],
) -> Results:
    """The records need not hold every iteration. `timings` is given a phase and the records that have it."""
    phases, unheard = [], {}
    for name in run.phases:
        if ranks := run.unheard_in(name):
            unheard[name] = ranks
        records = [record for record in run.records if name in record.summaries.phases]
        phases.append(PhaseTimings(name, MergeSums({})) if ranks or name == OTHER_PHASES else timings(name, records))
    main = main_phase(phases)
    return Results(
        run,
        totals,
        peak_bytes=_peaks(run),
        phases=phases,
        unheard=unheard,
        iteration_ns=None if main is None else main.iteration_ns,
        throughput={phase.name: throughput(phase.name) for phase in phases},
        pp_size=_pp_size(run),
        rings=profiles([mean for each in totals.values() for mean in each.ring_means]),
        least_waiting=None if main is None else _least_waiting(run, totals, main),
    )


def _peaks(run: Run) -> dict[int, int]:
    """A job that ran out of memory, or was cut short at its start, never reached its peak on any rank."""
    if any(fate.kind == OUT_OF_MEMORY for fate in run.outcome.fates):
        return {}
    reached = (fate.record for fate in run.outcome.fates if fate.kind == FINISHED or _has_settled(fate.record))
    return {record.rank: record.peak_bytes for record in reached if record.peak_bytes is not None}


def _has_settled(record: Record) -> bool:
    return any(
        columns["number"][-1] + (not columns["flags"][-1] & UNFINISHED) >= _ITERATIONS_TO_THE_PEAK
        for columns in record.summaries.phases.values()
    )


def _least_waiting(run: Run, totals: dict[int, RankTotals], phase: PhaseTimings) -> LeastWaiting | None:
    """The rank that keeps waiting less than any other of its stage, if there is one."""
    stages: dict[int | None, dict[int, dict[int, int]]] = collections.defaultdict(dict)
    for record in run.records:
        own = totals[record.rank].phases.get(phase.name)
        stages[coordinates_of(record).get("pp")][record.rank] = (
            {number: ns for number, ns in own.waits_ns} if own else {}
        )
    found = []
    for waits_ns in stages.values():
        shared = set.intersection(*map(set, waits_ns.values()))
        if len(waits_ns) > 1 and len(shared) >= FEWEST_ITERATIONS and phase.iteration_ns is not None:
            ordered = sorted((statistics.median(own[each] for each in shared), rank) for rank, own in waits_ns.items())
            (least_ns, rank), (next_ns, _) = ordered[:2]
            wins = sum(waits_ns[rank][each] == min(own[each] for own in waits_ns.values()) for each in shared)
            if next_ns - least_ns > 0.05 * phase.iteration_ns and wins >= 0.8 * len(shared):
                found.append(LeastWaiting(rank, least_ns, statistics.median(ns for ns, _ in ordered[1:])))
    return max(found, key=lambda each: each.others_ns - each.waiting_ns, default=None)


def _pp_size(run: Run) -> int:
    given = run.meta.get("pp_size")
    if type(given) is int and given > 0:
        return given
    return run.label.sizes.get("pp", 1)
