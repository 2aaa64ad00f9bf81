"""A line at which several ranks lose time in different iterations, so that the job loses far more than any one."""

from __future__ import annotations

import collections
from typing import NamedTuple

import numpy as np

from rankprof.analysis.figures.host_time import Spent, costliest, exposed_by_site
from rankprof.analysis.findings.case import Case
from rankprof.analysis.findings.prefetching import waits_for_room
from rankprof.analysis.findings.shared_loss import saved_without_ns
from rankprof.analysis.replay.sample import KINDS

_LEAST_LOSS_NS = 2.5e6  # of the worst rank, in an iteration
_LEAST_TURN = 0.1  # of that, for a second rank
_MOST_OF_ONE_RANK = 0.9  # of the iterations' longest losses. With more, that one is a slow rank


class Turns(NamedTuple):
    mean_ns: float  # that a rank loses there
    saved_ns: float  # by the job, without that
    part: str


def loss_in_turns(case: Case, spent: dict[int, list[Spent]]) -> Turns | None:
    """`spent` has the samples that count as a loss, by rank."""
    line = costliest(exposed_by_site(each for own in spent.values() for each in own))
    if case.work is None or line is None or len(spent) < 2 or case.sample.stages.any():
        return None
    there = {rank: [each for each in own if each.site.location == line.site.location] for rank, own in spent.items()}
    lost_ns = {rank: sum(each.exposed_ns for each in own) for rank, own in there.items()}
    *_, second, worst = sorted(lost_ns, key=lost_ns.__getitem__)
    part = collections.Counter(each.part for each in there[worst]).most_common(1)[0][0]
    is_shared = lost_ns[worst] >= _LEAST_LOSS_NS and lost_ns[second] >= _LEAST_TURN * lost_ns[worst]
    if not is_shared or worst not in case.series.ranks or part not in KINDS or case.reads[worst].lost_ns.get(part):
        return None
    own_ns = case.work.own_ns[:, :, KINDS.index(part)]
    if part in case.parts_without_waits:
        part_ns = case.sampled_hosts[worst].parts_ns[part]
    else:  # only detail tells the work in it from the waiting
        part_ns = float(np.average(own_ns[:, case.series.ranks.index(worst)], 0, case.sample.weights))
    rest_ns = max(0, part_ns - lost_ns[worst])
    late_ns = np.maximum(own_ns - rest_ns, 0)
    if late_ns.sum(axis=0).max() > _MOST_OF_ONE_RANK * late_ns.max(axis=1).sum() and not waits_for_room(line):
        return None
    everyone = np.arange(len(case.series.ranks))
    return Turns(line.ns / len(spent), saved_without_ns(case, case.work, part, rest_ns, everyone), part)
