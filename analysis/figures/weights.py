"""How many iterations each sampled one stands for.

Detail is not spread evenly over a run: a phase's first iterations all have it, and so do those after a slowdown. A
plain mean over the samples would lean to those. So each iteration without detail counts towards the sample before it
or the one after, whichever took a time more like its own, and half towards each if they took the same. If one of the
few samples before those is much more like it, as in a job whose every fourth iteration is slow, it counts towards that.
"""

from __future__ import annotations

import collections
from collections.abc import Hashable, Mapping
from typing import NamedTuple

import numpy as np

from rankprof.analysis.arrays import Array

_BINS_PER_E = 50  # so that a bin of times is 2% wide
_SAME_BINS = 2  # samples whose times are this close are taken to be alike
_UNLIKE_BINS, _RECENT_SAMPLES = 4, 16


class _Sample(NamedTuple):
    bin: int
    values: Mapping[Hashable, Array]


class WeightedSums:
    """It is told one phase's timed iterations in order, and keeps no list of them."""

    def __init__(self) -> None:
        self._since: collections.Counter[int] = collections.Counter()  # iterations since the latest sample, by bin
        self._counted_bin = 0
        self._recent: list[_Sample] = []
        self._weights: list[float] = []  # of those, which may yet grow
        self._settled: dict[Hashable, Array] = {}

    def count(self, times_ns: Array) -> None:
        if bins := (_BINS_PER_E * np.log1p(times_ns)).astype(int).tolist():
            self._since.update(bins)
            self._counted_bin = bins[-1]

    def sample(self, values: Mapping[Hashable, Array]) -> None:
        """Gives the values of the last iteration that was counted."""
        self._since[self._counted_bin] = max(0, self._since[self._counted_bin] - 1)
        self._recent.append(_Sample(self._counted_bin, values))
        self._weights.append(1)
        self._weights = self._with_the_rest(neighbours=2)
        self._since.clear()
        if len(self._recent) > _RECENT_SAMPLES:
            _add(self._settled, self._recent.pop(0), self._weights.pop(0))

    def sums(self) -> dict[Hashable, Array]:
        """Estimates each value's sum over all iterations. It is NaN if any sample's was: those that show a value are
        no fair sample, since they are the slow ones.
        """
        sums = dict(self._settled)
        for each, weight in zip(self._recent, self._with_the_rest(neighbours=1)) if self._recent else ():
            _add(sums, each, weight)
        return sums

    def _with_the_rest(self, neighbours: int) -> list[float]:
        """The weights, with the iterations that no sample stands for yet. So many of the last are next to those."""
        weights, bins = list(self._weights), [each.bin for each in self._recent]
        latest_first = range(len(bins) - 1, -1, -1)
        near = latest_first[:neighbours]
        for own, count in self._since.items() if any(self._since.values()) else ():
            distances = [abs(own - each) for each in bins]
            nearest, best = (min(places, key=distances.__getitem__) for places in (near, latest_first))
            chosen = list(near) if abs(bins[near[0]] - bins[near[-1]]) <= _SAME_BINS else [nearest]
            chosen = [best] if distances[nearest] - distances[best] > _UNLIKE_BINS else chosen
            for place in chosen:
                weights[place] += count / len(chosen)
        return weights


def _add(sums: dict[Hashable, Array], sample: _Sample, weight: float) -> None:
    sums.update({key: sums.get(key, 0) + weight * values for key, values in sample.values.items()})


def weights_of(times_ns: Array, sampled: list[int]) -> list[float]:
    """For the iterations at some places in a list of all."""
    weighted = WeightedSums()
    for place, stretch_ns in zip([*sampled, None], np.split(times_ns, [place + 1 for place in sampled])):
        weighted.count(stretch_ns)
        if place is not None:
            weighted.sample({place: np.ones(1)})
    return [weight.item() for weight in weighted.sums().values()]
