"""What a job would gain if its slow ranks worked as long as their peers."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from rankprof.analysis.arrays import Array, lower_median
from rankprof.analysis.findings.case import Case
from rankprof.analysis.findings.stretches import Stretch
from rankprof.analysis.replay.sample import KINDS
from rankprof.analysis.replay.work import OCCASIONAL, Comparison, Work, numbers_of

_SLIGHT = 0.1  # of a part
_MOSTLY = 0.8


class Gain(NamedTuple):
    slowdown: float | None
    iteration_ns: float  # the mean, with the delay


def gain_from(case: Case, comparison: Comparison, blamed: list[int], stretch: Stretch | None, has_stages: bool) -> Gain:
    totals_ns = comparison.own_ns.copy()
    is_fixed = np.zeros(totals_ns.shape[1:], bool)  # by rank and kind
    is_fixed[blamed] = True
    is_fixed[:, numbers_of(OCCASIONAL)] = False
    if case.work is not None:
        is_fixed &= ~_side_effects(case.work, comparison)
    totals_ns[:, is_fixed] = comparison.typical_ns[:, is_fixed]
    if case.work is not None:
        totals_ns = np.maximum(totals_ns - comparison.own_ns + case.work.own_ns, 0)
        work_ns = case.work.scaled_to(np.maximum(totals_ns, case.work.own_ns))
        ahead = [position for position in blamed if case.series.ranks[position] in case.hosts_ahead]
        slowdown = case.slowdown(work_ns, cut_ns=case.work.cuts_to(totals_ns, blamed), faster_hosts=ahead)
        if stretch is None:
            return _over_all_iterations(case, slowdown, blamed)
        return Gain(min(slowdown, max(1, case.mean_ns / stretch.quick_ns)), case.measured_ns)
    # With no replay, the iterations themselves must show the loss. A pipeline may hide it, or multiply it.
    saved_ns, time_ns = (comparison.own_ns - totals_ns).sum(axis=2).max(axis=1), comparison.time_ns
    if stretch is not None:
        saved_ns = np.minimum(saved_ns, np.maximum(time_ns - stretch.usual_ns, 0))
    slowdown = float(time_ns.sum() / max(time_ns.sum() - saved_ns.sum(), 1))
    return Gain(None if has_stages and stretch is None else slowdown, float(time_ns.mean()))


def _over_all_iterations(case: Case, slowdown: float, blamed: list[int]) -> Gain:
    """Corrects the replayed iterations' slowdown, if the delay is in parts that every iteration shows."""
    series, sample = case.series, case.sample
    parts = sorted(
        {KINDS[kind] for kind in sample.kind.tolist()}.intersection(case.parts_without_waits) - {*OCCASIONAL}
    )
    if len(sample) == len(series) or sample.stages.any() or not parts:
        return Gain(slowdown, case.measured_ns)
    work_ns = functools.reduce(np.add, (np.nan_to_num(series.part_ns(part)) for part in parts))
    late_ns = np.maximum(work_ns[:, blamed].max(axis=1) - lower_median(work_ns, axis=1), 0)
    saved_ns, scale = case.saved_by_ns(slowdown), case.scale_to_all(late_ns)
    if not _MOSTLY * saved_ns * scale < late_ns.mean() < saved_ns * scale / _MOSTLY:
        return Gain(slowdown, case.measured_ns)
    return Gain(1 + (slowdown - 1) * scale, case.measured_ns + saved_ns * (scale - 1))


def _side_effects(work: Work, comparison: Comparison) -> Array:
    """By rank and kind: whether the rank differs in that work only because it is last.

    Where the hosts set the pace, the last one is a little slower than those that are ahead, whatever put it behind.
    """
    own_ns, typical_ns = (np.median(each, axis=0) for each in comparison[2:])
    hosts_set_the_pace = np.median(work.paced_ns - work.own_ns, axis=0).max(axis=0) > _SLIGHT * typical_ns
    more_ns = own_ns - typical_ns
    is_slight = more_ns < np.minimum(_SLIGHT * typical_ns, more_ns.max(axis=1, keepdims=True) / 4)
    is_side_effect: Array = hosts_set_the_pace & is_slight
    return is_side_effect
