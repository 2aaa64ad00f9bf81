"""Sorts the ranks' ring means into profiles, each of which becomes one pair of files."""

from __future__ import annotations

import bisect
import collections
from collections.abc import Iterator

import numpy as np

from rankprof.analysis.arrays import Array, known, median
from rankprof.analysis.report import Extremes, RingMean, RingProfile, RingStep, StepTimes
from rankprof.analysis.wording import listed
from rankprof.schema import RING


def extremes(ranks: list[int], values: Array) -> Extremes | None:
    if np.isnan(values).all():
        return None
    least, most = int(np.nanargmin(values)), int(np.nanargmax(values))
    middle, mean = float(median(values, axis=0)), float(np.nanmean(values))
    return Extremes(float(values[least]), ranks[least], middle, mean, float(values[most]), ranks[most])


def profiles(means: list[RingMean], has_all_ranks: bool) -> list[RingProfile]:
    """The schedules that took most time come first, and a ring before the all-to-alls round it."""
    taken: collections.Counter[tuple[int, str, bool]] = collections.Counter()
    grouped: dict[tuple[bool, int], list[RingMean]] = collections.defaultdict(list)
    for mean in sorted(means, key=lambda mean: (mean.method != RING, -mean.spent_ns)):
        key = mean.rank, mean.direction, mean.recomputed
        grouped[mean.recomputed, taken[key]].append(mean)
        taken[key] += 1
    return [
        _profile(*key, sorted(own, key=lambda mean: mean.rank), has_all_ranks) for key, own in sorted(grouped.items())
    ]


def _profile(recomputed: bool, place: int, means: list[RingMean], has_all_ranks: bool) -> RingProfile:
    name = f"ring_attention_profile{'_recomputed' * recomputed}{f'_{place + 1}' if place else ''}"
    methods, phases = (sorted({getattr(mean, field) for mean in means}) for field in ("method", "phase"))
    about = f"{'recomputed ' * recomputed}{' and '.join(methods)} passes in {listed(phases)}"
    return RingProfile(name, about + f", schedule {place + 1}" * bool(place), means, list(_steps(means, has_all_ranks)))


def step_times(means: list[RingMean]) -> tuple[list[tuple[str, int]], list[int], Array]:
    """Each direction and step, the ranks, and the times by step, rank and field."""
    ranks, lengths = sorted({mean.rank for mean in means}), collections.Counter[str]()
    for mean in means:
        lengths[mean.direction] = max(lengths[mean.direction], len(mean.steps))
    steps = [(each, step) for each in sorted(lengths, key=lambda each: each != "fwd") for step in range(lengths[each])]
    times_ns = np.full((len(steps), len(ranks), len(StepTimes._fields)), np.nan)
    for mean in means:
        times_ns[steps.index((mean.direction, 0)) :][: len(mean.steps), bisect.bisect_left(ranks, mean.rank)] = (
            mean.steps
        )
    return steps, ranks, times_ns


def _steps(means: list[RingMean], has_all_ranks: bool) -> Iterator[RingStep]:
    """Times differ by position in a ring, so some ranks' median is not the job's."""
    steps, ranks, times_ns = step_times(means)
    if not has_all_ranks:
        times_ns[:] = np.nan
    for step, medians_ns, own_ns in zip(steps, median(times_ns, axis=1), times_ns):
        yield RingStep(*step, StepTimes(*map(known, medians_ns)), extremes(ranks, own_ns[:, 2]))
