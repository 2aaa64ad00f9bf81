"""How many iterations each sampled one stands for.

Detail is not spread evenly over a run: a phase's first iterations all have it, and so do those after a slowdown. A
plain mean over the samples would lean to those. So each iteration without detail counts towards the sample before it
or the one after, whichever took a time more like its own, and half towards each if they took the same.
"""

from __future__ import annotations

import collections
from collections.abc import Hashable, Mapping

import numpy as np

from rankprof.analysis.arrays import Array

_BINS_PER_E = 50  # so that a bin of times is 2% wide
_SAME_BINS = 2  # samples whose times are this close are taken to be alike


class WeightedSums:
    """It is told one phase's timed iterations in order, and keeps no list of them."""

    def __init__(self) -> None:
        self._since: collections.Counter[int] = collections.Counter()  # iterations since the latest sample, by bin
        self._counted_bin = 0
        self._latest_bin: int | None = None
        self._latest_weight = 0.0  # it grows until the next sample
        self._latest: Mapping[Hashable, Array] = {}
        self._settled: dict[Hashable, Array] = {}

    def count(self, times_ns: Array) -> None:
        if bins := (_BINS_PER_E * np.log1p(times_ns)).astype(int).tolist():
            self._since.update(bins)
            self._counted_bin = bins[-1]

    def sample(self, values: Mapping[Hashable, Array]) -> None:
        """Gives the values of the last iteration that was counted."""
        own, earlier = self._counted_bin, self._latest_bin
        self._since[own] = max(0, self._since[own] - 1)
        between = sum(self._since.values())
        if earlier is None:
            to_earlier = 0.0
        elif abs(own - earlier) <= _SAME_BINS:
            to_earlier = between / 2
        else:
            to_earlier = sum(count for each, count in self._since.items() if abs(each - earlier) < abs(each - own))
        self._settled = self._with_latest(self._latest_weight + to_earlier)
        self._latest, self._latest_bin, self._latest_weight = values, own, 1 + between - to_earlier
        self._since.clear()

    def sums(self) -> dict[Hashable, Array]:
        """Estimates each value's sum over all iterations. It is NaN if any sample's was: those that show a value are
        no fair sample, since they are the slow ones.
        """
        return self._with_latest(self._latest_weight + sum(self._since.values()))

    def _with_latest(self, weight: float) -> dict[Hashable, Array]:
        added = {key: self._settled.get(key, 0) + weight * values for key, values in self._latest.items()}
        return {**self._settled, **added}


def weights_of(times_ns: Array, sampled: list[int]) -> list[float]:
    """For the iterations at some places in a list of all."""
    weighted = WeightedSums()
    for place, stretch_ns in zip([*sampled, None], np.split(times_ns, [place + 1 for place in sampled])):
        weighted.count(stretch_ns)
        if place is not None:
            weighted.sample({place: np.ones(1)})
    return [weight.item() for weight in weighted.sums().values()]
