"""Whether a rank that seems slow in some iterations kept pace for much of them.

Most detail is early in a run or a stretch, so a rank that was slow only then can seem slow in all of it. The iteration
times do not show its recovery if another rank turns slow.
"""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import numpy as np

from rankprof.analysis.arrays import Array
from rankprof.analysis.findings.case import Case
from rankprof.analysis.findings.excesses import latest_iterations
from rankprof.analysis.findings.slow_rank import SlowRank, judge
from rankprof.analysis.findings.stretches import highest_sum, period_between_samples
from rankprof.analysis.replay.sample import KINDS
from rankprof.analysis.replay.work import compare_summaries
from rankprof.analysis.report import FEWEST_ITERATIONS

_LEAST_RECOVERY = 0.2  # of the iterations in which a rank seems slow
_MOST_LATE_ELSEWHERE = 0.1  # of the iterations outside its stretch


class _Lateness(NamedTuple):
    numbers: Array  # of the iterations that show the rank's own work
    is_late: Array
    weights: Array | int


def split_at_recovery(case: Case, judged: Case, found: SlowRank) -> list[SlowRank]:
    """`found` is of `judged`, which is all of `case` or a stretch of it. It is returned itself if it holds."""
    if (lateness := _lateness(case, judged, found)) is None:
        return [found]
    (numbers, is_late, weights), ends = lateness, judged.everyone.numbers[[0, -1]]
    late, quick = highest_sum(is_late - 0.5), highest_sum(0.5 - is_late)
    # An iteration with detail stands for those that are nearest to it.
    edges = np.concatenate([ends[:1], (numbers[1:] + numbers[:-1]) / 2, ends[1:]])
    is_long = edges[quick.stop] - edges[quick.start] > _LEAST_RECOVERY * np.ptp(ends)
    is_plain = len(numbers[quick]) >= min(FEWEST_ITERATIONS, np.sum(~is_late))
    if len(numbers[late]) < FEWEST_ITERATIONS:
        return [found]
    shown = case.everyone.numbers if found.part in case.parts_without_waits else case.sample.numbers
    sampled = np.union1d(numbers, [each for each in shown if not ends[0] <= each <= ends[1]])
    if not (is_long and is_plain):
        if found.period is None or is_late[[0, -1]].all():
            return [found]
        # Something else made the first or the last iterations of the stretch slow.
        period = period_between_samples(case.everyone, sampled, *numbers[is_late][[0, -1]])
        return [dataclasses.replace(found, period=period)]
    if late.start <= quick.start < late.stop or np.delete(is_late, late).mean() > _MOST_LATE_ELSEWHERE:
        return [found if found.period else dataclasses.replace(found, scattered=how_often(is_late, weights))]
    # Each stretch is shorter than `judged`, so the splitting ends.
    stretches = (numbers[each] for each in (late, quick) if FEWEST_ITERATIONS <= len(numbers[each]) < len(numbers))
    return [each for stretch in stretches for each in _slow_from(case, sampled, stretch[0], stretch[-1])]


def how_often(is_late: Array, weights: Array | int) -> str:
    """A plain count of sampled iterations would lean to the early and the slow ones."""
    if np.all(weights == 1):
        return f"{is_late.sum()} of the {len(is_late)} iterations that were compared"
    return f"about {np.average(is_late, weights=weights):.0%} of the iterations"


def _lateness(case: Case, judged: Case, found: SlowRank) -> _Lateness | None:
    series = latest_iterations(judged.everyone)
    weights: Array | int = 1
    if found.part in case.parts_without_waits and len(series) == len(judged.everyone):
        comparison = compare_summaries(series, case.stages_of(series), case.parts_without_waits)
    elif judged.work is not None:
        series, comparison, weights = judged.series, judged.work.comparison, np.array(judged.sample.weights)
    else:
        return None
    own_ns, typical_ns = (each[:, series.ranks.index(found.worst), KINDS.index(found.part)] for each in comparison[2:])
    # A peer's delay can hide its excess, and a small batch can shorten its work. Neither is a recovery.
    is_late = own_ns - np.minimum(typical_ns, found.work_ns[1]) > (found.work_ns[0] - found.work_ns[1]) / 3
    return _Lateness(comparison.numbers, is_late, weights)


def _slow_from(case: Case, sampled: Array, first: int, last: int) -> list[SlowRank]:
    rows = slice(*case.everyone.numbers.searchsorted([first, last + 1]).tolist())
    within = case.within(rows)
    if (found := judge(within, case, None)) is None:
        return []
    period = period_between_samples(case.everyone, sampled, first, last)
    return split_at_recovery(case, within, dataclasses.replace(found, period=period))
