"""When a rank is slow: throughout the run, for a stretch of it, or now and then."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator

import numpy as np

from rankprof.analysis.arrays import Array
from rankprof.analysis.findings.candidate import (
    LEAST_SLOWDOWN,
    Candidate,
)
from rankprof.analysis.findings.case import Case
from rankprof.analysis.findings.excesses import (
    LEAST_EXCESS,
    keeps_getting_more,
    latest_iterations,
)
from rankprof.analysis.findings.recovery import how_often, split_at_recovery
from rankprof.analysis.findings.slow_rank import SlowRank, judge
from rankprof.analysis.findings.stretches import (
    Stretch,
    highest_sum,
    is_long_stretch,
    period_between_samples,
    period_in,
)
from rankprof.analysis.replay.work import OCCASIONAL, Comparison, compare_summaries, numbers_of
from rankprof.analysis.report import FEWEST_ITERATIONS
from rankprof.analysis.runs.series import Series

# For a rank that is slow now and then: its extra share of an iteration, in how many, and its share of all lateness.
_LEAST_SCATTERED_EXCESS, _FEWEST_SCATTERED, _OWN_SHARE = 0.1, 10, 0.9
_MOST_IN_TURN = 4  # ranks
_STEADY_SHARE = 0.8  # of a stretch's iterations
_MUCH_MORE = 1.3  # times the cost of one stretch


def find(case: Case) -> Iterator[Candidate]:
    if len((series := case.everyone).ranks) == 1:
        return
    is_judged = len(series) >= FEWEST_ITERATIONS and (case.work is not None or case.replay is None)
    throughout = judge(case, case, None) if is_judged else None
    stretch, within = case.slower or (None, None)
    for_a_while = _in_stretch(case, stretch, within) if stretch and within else None
    if throughout and stretch and for_a_while and for_a_while.worst in throughout.ranks:
        # Most detail is early in a run, so a rank that was slow only then can seem slow throughout.
        explains_it = not stretch.goes_on and stretch.time_ns - stretch.usual_ns > 0.7 * throughout.excess_ns
        is_over = explains_it and not judge(case.outside(stretch.rows), case, None)
        throughout, for_a_while = (None, for_a_while) if is_over else (throughout, None)
    in_stretch = split_at_recovery(case, within, for_a_while) if for_a_while and within else []
    in_run = split_at_recovery(case, case, throughout) if throughout else []
    if in_run and in_run[0] is throughout:
        yield from (*in_run, *in_stretch)
        return
    found = {rank: each for each in (*in_stretch, *in_run) for rank in each.ranks}
    for each in _now_and_then(case):
        # The stretch may be only one of many.
        known = found.get(each.worst)
        known_share = (
            0 if known is None or known.period is None else known.period.share * (1 - 1 / (known.slowdown or 1))
        )
        if known is None or (each.scattered and 1 - 1 / each.weight > _MUCH_MORE * known_share):
            found.update(dict.fromkeys(each.ranks, each))
    yield from {id(each): each for each in found.values()}.values()


def _in_stretch(case: Case, stretch: Stretch, within: Case) -> SlowRank | None:
    if (found := judge(within, case, stretch)) is None:
        return None
    # Some rank is late in any slow iteration. So one or two with detail need a long stretch, or the rest to agree.
    is_in_doubt = found.part in case.parts_without_waits or len(within.everyone) < 2 * _FEWEST_SCATTERED
    is_in_doubt &= 0 < len(within.sample) < FEWEST_ITERATIONS
    if is_in_doubt and found.worst not in _late_by_summaries(within.everyone, case):
        return None
    if found.kind == "uneven_work" and not keeps_getting_more(within, case, found.worst, found.unit):
        return None
    return dataclasses.replace(found, period=period_in(case.everyone, stretch.rows))


def _late_by_summaries(series: Series, case: Case) -> list[int]:
    series = latest_iterations(series)
    comparison = compare_summaries(series, case.stages_of(series), case.parts_without_waits)
    is_late = _more_work_ns(comparison) > LEAST_EXCESS * np.median(comparison.time_ns)
    return list(itertools.compress(series.ranks, is_late.mean(axis=0) >= _STEADY_SHARE))


def _more_work_ns(comparison: Comparison) -> Array:
    """By iteration and rank."""
    more_ns: Array = np.delete(comparison.own_ns - comparison.typical_ns, numbers_of(OCCASIONAL), axis=2).sum(axis=2)
    return more_ns


def _now_and_then(case: Case) -> Iterator[SlowRank]:
    """Every iteration shows the parts in which nobody waits. Only those with detail show the rest."""
    if case.work is None or len(case.everyone.ranks) < 2:
        return
    series = latest_iterations(case.everyone)
    summaries = compare_summaries(series, case.stages_of(series), case.parts_without_waits)
    found = list(_often_late(case, summaries, series.ranks, 1))
    in_detail = _often_late(case, case.work.comparison, case.series.ranks, np.array(case.sample.weights))
    yield from found or (each for each in in_detail if not set(each.parts) <= set(case.parts_without_waits))


def _often_late(case: Case, comparison: Comparison, ranks: list[int], weights: Array | int) -> Iterator[SlowRank]:
    """A rank that is often late where the others almost never are, or ranks that each have a slow stretch in turn.

    Iterations that are far longer are spikes.
    """
    series = case.everyone
    rows = series.numbers.searchsorted(comparison.numbers)
    is_late = _more_work_ns(comparison) > _LEAST_SCATTERED_EXCESS * np.median(comparison.time_ns)
    is_late &= ~case.is_a_spike[rows, None]
    for position in np.argsort(-is_late.sum(axis=0), kind="stable")[:_MOST_IN_TURN].tolist():
        own, is_alone = is_late[:, position], is_late[:, position].sum() >= _OWN_SHARE * is_late.sum()
        inside = np.zeros(len(own), bool)
        inside[highest_sum(own - 0.5)] = True  # there, late iterations most outnumber the others
        is_a_stretch = np.sum(own & inside) >= _OWN_SHARE * max(own.sum(), inside.sum())
        own = own & (inside if is_a_stretch else is_alone)
        numbers = comparison.numbers[own]
        is_enough = len(numbers) >= _FEWEST_SCATTERED or (is_a_stretch and is_long_stretch(numbers))
        found = judge(case.within(rows[own]), case, None) if is_enough else None
        if found is not None and found.worst == ranks[position]:
            if is_a_stretch:
                period = period_between_samples(series, comparison.numbers, numbers[0], numbers[-1])
                found = dataclasses.replace(found, period=period)
            else:
                lost_share = (1 - 1 / found.weight) * np.average(own, weights=weights * comparison.time_ns)
                lost_share /= _share_in(own, comparison, position, found.parts, weights)
                slowdown, often = case.slowdown_by(float(lost_share) * case.mean_ns), how_often(own, weights)
                found = dataclasses.replace(found, slowdown=slowdown, iteration_ns=case.mean_ns, scattered=often)
            yield from [found] * (found.weight >= LEAST_SLOWDOWN)


def _share_in(rows: Array, comparison: Comparison, position: int, parts: list[str], weights: Array | int) -> float:
    """How much of a rank's delay is in those iterations. The rest is in some that are only a little late, or spikes."""
    more_ns = (comparison.own_ns - comparison.typical_ns)[:, :, numbers_of(tuple(parts))].sum(axis=2)
    # Noise puts every rank above the median now and then.
    own_ns = weights * (more_ns[:, position] - np.delete(more_ns, position, axis=1).mean(axis=1))
    return float(own_ns[rows].sum() / own_ns.sum()) if 0 < own_ns[rows].sum() < own_ns.sum() else 1
