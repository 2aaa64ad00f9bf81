"""Arithmetic on many intervals at once."""

from __future__ import annotations

import numpy as np

from rankprof.analysis.arrays import Array
from rankprof.analysis.traces.model import UNKNOWN, Ranges


class Union:
    """The time that any of some intervals covers, as pieces that are in order and apart."""

    def __init__(self, start_ns: Array, end_ns: Array) -> None:
        order = np.argsort(start_ns, kind="stable")
        start_ns, reached_ns = start_ns[order], np.maximum.accumulate(end_ns[order])
        opens = np.ones(len(order), bool)
        opens[1:] = start_ns[1:] > reached_ns[:-1]
        self.openers = order[opens]  # the interval that begins each piece
        self.start_ns, self.end_ns = start_ns[opens], reached_ns[np.roll(opens, -1)]
        self.ns = int(np.sum(self.end_ns - self.start_ns))

    def covered_ns(self, start_ns: Array, end_ns: Array) -> Array:
        """How much of each of these intervals it covers."""
        covered: Array = self._before(end_ns) - self._before(start_ns)
        return covered

    def _before(self, at_ns: Array) -> Array:
        if not len(self.start_ns):
            return np.zeros(len(at_ns), np.int64)
        begun = np.searchsorted(self.start_ns, at_ns, "right")
        totals = np.concatenate([[0], np.cumsum(self.end_ns - self.start_ns)])
        return np.where(begun > 0, totals[begun] - np.maximum(self.end_ns[begun - 1] - at_ns, 0), 0)


def _nested(ranges: Ranges, places: Array) -> tuple[Array, Array]:
    """Sorts ranges so that outer ones come first. For each, gives where in that order the one around it is."""
    places = places[np.lexsort((-ranges.end_ns[places], ranges.start_ns[places]))]
    ends, parents, stack = ranges.end_ns[places].tolist(), [], [UNKNOWN]
    for at, end_ns in enumerate(ends):
        while stack[-1] != UNKNOWN and ends[stack[-1]] < end_ns:
            stack.pop()
        parents.append(stack[-1])
        stack.append(at)
    return places, np.array(parents, np.int64)


def innermost(ranges: Ranges, chosen: Array, at_ns: Array, thread: Array | None = None) -> Array:
    """For each moment, the innermost chosen range around it: on that moment's thread, or on any."""
    found = np.full(len(at_ns), UNKNOWN)
    if thread is not None:
        for each in np.intersect1d(thread, ranges.thread[chosen]):
            found[thread == each] = innermost(ranges, chosen & (ranges.thread == each), at_ns[thread == each])
        return found
    places, parents = _nested(ranges, np.flatnonzero(chosen))
    tried = np.searchsorted(ranges.start_ns[places], at_ns, "right") - 1
    left = np.flatnonzero((tried != UNKNOWN) & (at_ns != UNKNOWN))
    while len(left):
        holds = ranges.end_ns[places[tried[left]]] >= at_ns[left]
        found[left[holds]] = places[tried[left[holds]]]
        left = left[~holds]
        tried[left] = parents[tried[left]]
        left = left[tried[left] != UNKNOWN]
    return found


def self_times_ns(ranges: Ranges, chosen: Array) -> Array:
    """Each range's length, less that of the chosen ranges directly inside it."""
    lengths: Array = ranges.end_ns - ranges.start_ns
    own = lengths.copy()
    for thread in np.unique(ranges.thread[chosen]):
        places, parents = _nested(ranges, np.flatnonzero(chosen & (ranges.thread == thread)))
        np.subtract.at(own, places[parents[parents != UNKNOWN]], lengths[places[parents != UNKNOWN]])
    return np.asarray(np.maximum(own, 0))
