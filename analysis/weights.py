"""How many iterations each sampled one stands for.

Detail is not spread evenly over a run: a phase's first iterations all have it, and so do those after a slowdown. A
plain mean over the samples would lean to those. So each iteration without detail counts towards the sample before it
or the one after, whichever took a time more like its own, and half towards each if they took the same.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Container, Iterable
from itertools import compress

from rankprof.analysis.summaries import Columns

_BINS_PER_E = 50  # so that a bin of times is 2% wide
_SAME_BINS = 2  # samples whose times are this close are taken to be alike


def _bin(time_ns: int) -> int:
    return int(_BINS_PER_E * math.log(time_ns + 1))


class Weights:
    """It is told one phase's timed iterations in order, and keeps no list of them."""

    def __init__(self) -> None:
        self._since: collections.Counter[int] = collections.Counter()  # iterations since the latest sample, by bin
        self._latest_bin: int | None = None
        self._latest_weight = 0.0

    def count(self, times_ns: Iterable[int]) -> None:
        self._since.update(map(_bin, times_ns))

    def sample(self, time_ns: int) -> float:
        """Says that the last iteration counted has detail. Returns the final weight of the sample before it."""
        own, earlier = _bin(time_ns), self._latest_bin
        self._since[own] = max(0, self._since[own] - 1)
        between = sum(self._since.values())
        if earlier is None:
            to_earlier = 0.0
        elif abs(own - earlier) <= _SAME_BINS:
            to_earlier = between / 2
        else:
            to_earlier = sum(count for each, count in self._since.items() if abs(each - earlier) < abs(each - own))
        final = self._latest_weight + to_earlier
        self._latest_bin, self._latest_weight = own, 1 + between - to_earlier
        self._since.clear()
        return final

    @property
    def latest(self) -> float:
        """The weight of the latest sample, if no other follows."""
        return self._latest_weight + sum(self._since.values())


def weights_of(columns: Columns, sampled: Container[int]) -> dict[int, float]:
    """By the numbers of those timed iterations that are `sampled`."""
    weights, numbers, finals = Weights(), [], []
    for number, time_ns in compress(zip(columns["number"], columns["device_ns"]), columns.timed()):
        weights.count((time_ns,))
        if number in sampled:
            numbers.append(number)
            finals.append(weights.sample(time_ns))
    return dict(zip(numbers, [*finals[1:], weights.latest]))
