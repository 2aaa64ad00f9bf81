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
from rankprof.analysis.findings.slow_rank import SlowRank, judge
from rankprof.analysis.findings.stretches import Period, Stretch, highest_sum, period_in
from rankprof.analysis.replay.sample import KINDS
from rankprof.analysis.replay.work import OCCASIONAL, Comparison, compare_summaries, numbers_of
from rankprof.analysis.report import FEWEST_ITERATIONS
from rankprof.analysis.runs.series import Series

# For a rank that is slow now and then: its extra share of an iteration, in how many, and its share of all lateness.
_LEAST_SCATTERED_EXCESS, _FEWEST_SCATTERED, _OWN_SHARE = 0.1, 10, 0.9
_MOST_IN_TURN = 4  # ranks
_STEADY_SHARE = 0.8  # of a stretch's iterations
_MUCH_MORE = 1.3  # times the cost of one stretch
_LEAST_BREAK = 0.2  # of the iterations in which a rank seems slow


def find(case: Case) -> Iterator[Candidate]:
    series = case.everyone
    is_judged = len(series) >= FEWEST_ITERATIONS and (case.work is not None or case.replay is None)
    throughout = judge(case, case, None) if is_judged else None
    stretch, within = case.slower or (None, None)
    for_a_while = _in_stretch(case, stretch, within) if stretch and within else None
    if throughout and stretch and for_a_while and for_a_while.worst in throughout.ranks:
        # Most detail is early in a run, so a rank that was slow only then can seem slow throughout.
        explains_it = not stretch.goes_on and stretch.time_ns - stretch.usual_ns > 0.7 * throughout.excess_ns
        is_over = explains_it and not judge(case.outside(stretch.rows), case, None)
        throughout, for_a_while = (None, for_a_while) if is_over else (throughout, None)
    if for_a_while and within:
        for_a_while = _without_breaks(case, within, for_a_while)
    checked = throughout and _without_breaks(case, case, throughout)
    if throughout and checked is throughout:
        yield from filter(None, (throughout, for_a_while))
        return
    found = {rank: each for each in (for_a_while, checked) if each for rank in each.ranks}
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


def _without_breaks(case: Case, judged: Case, found: SlowRank) -> SlowRank | None:
    """Gives the same finding, unless the rank kept pace for much of `judged`.

    Most detail is early in a run or a stretch, so a rank that was slow only then can seem slow in all of it. The
    iteration times do not show its recovery if another rank turns slow.
    """
    series = latest_iterations(judged.everyone)
    weights: Array | int = 1
    if found.part in case.parts_without_waits and len(series) == len(judged.everyone):
        comparison = compare_summaries(series, case.stages_of(series), case.parts_without_waits)
    elif judged.work is not None:
        series, comparison, weights = judged.series, judged.work.comparison, np.array(judged.sample.weights)
    else:
        return found
    own_ns, typical_ns = (each[:, series.ranks.index(found.worst), KINDS.index(found.part)] for each in comparison[2:])
    # A peer's delay can hide its excess, and a small batch can shorten its work. Neither is a recovery.
    is_late = own_ns - np.minimum(typical_ns, found.work_ns[1]) > (found.work_ns[0] - found.work_ns[1]) / 3
    numbers, quick = comparison.numbers, highest_sum(0.5 - is_late)
    late, count = numbers[highest_sum(is_late - 0.5)], quick.stop - quick.start
    # An iteration with detail stands for those that are nearest to it.
    edges = np.concatenate([series.numbers[:1], (numbers[1:] + numbers[:-1]) / 2, series.numbers[-1:]])
    is_long = edges[quick.stop] - edges[quick.start] > _LEAST_BREAK * np.ptp(edges)
    if not is_long or len(late) < FEWEST_ITERATIONS or count < min(FEWEST_ITERATIONS, np.sum(~is_late)):
        return found
    is_late_elsewhere = np.sum(is_late & ~np.isin(numbers, late)) > (1 - _OWN_SHARE) * (len(numbers) - len(late))
    if is_late_elsewhere or numbers[quick.start] in late:
        return found if found.period else dataclasses.replace(found, scattered=_how_often(is_late, weights))
    first = series.numbers[0] if late[0] == numbers[0] else late[0]
    last = series.numbers[-1] if late[-1] == numbers[-1] else late[-1]
    rows = slice(*case.everyone.numbers.searchsorted([first, last + 1]).tolist())
    then = judge(case.within(rows), case, None)
    return then and dataclasses.replace(then, period=period_in(case.everyone, rows))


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
        found = judge(case.within(rows[own]), case, None) if own.sum() >= _FEWEST_SCATTERED else None
        if found is not None and found.worst == ranks[position]:
            first, last = comparison.numbers[own][[0, -1]].tolist()
            share = float(np.average(own, weights=weights * comparison.time_ns))
            found = dataclasses.replace(found, period=Period(first, last, share))
            if is_a_stretch and last == series.numbers[-1]:
                found = dataclasses.replace(found, period=Period(first, None, share))
            elif not is_a_stretch:
                lost_share = (1 - 1 / found.weight) / _share_in(own, comparison, position, found.parts, weights)
                slowdown, often = case.slowdown_by(lost_share * case.mean_ns), _how_often(own, weights)
                found = dataclasses.replace(
                    found, slowdown=slowdown, iteration_ns=case.mean_ns, period=None, scattered=often
                )
            yield from [found] * (found.weight >= LEAST_SLOWDOWN)


def _how_often(is_late: Array, weights: Array | int) -> str:
    """A plain count of sampled iterations would lean to the early and the slow ones."""
    if np.all(weights == 1):
        return f"{is_late.sum()} of the {len(is_late)} iterations that were compared"
    return f"about {np.average(is_late, weights=weights):.0%} of the iterations"


def _share_in(rows: Array, comparison: Comparison, position: int, parts: list[str], weights: Array | int) -> float:
    """How much of a rank's delay is in those iterations. The rest is in some that are only a little late, or spikes."""
    more_ns = (comparison.own_ns - comparison.typical_ns)[:, :, numbers_of(tuple(parts))].sum(axis=2)
    # Noise puts every rank above the median now and then.
    own_ns = weights * (more_ns[:, position] - np.delete(more_ns, position, axis=1).mean(axis=1))
    return float(own_ns[rows].sum() / own_ns.sum()) if 0 < own_ns[rows].sum() < own_ns.sum() else 1
