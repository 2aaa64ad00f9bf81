"""Notices when iterations turn slower and stay so, and whether this rank is the cause. It talks to no other rank."""

from __future__ import annotations

import collections
import statistics

from rankprof.hooks.timing.iteration import Phase
from rankprof.schema import WAIT, WARMUP, Detail, Iteration

_SLOWER, _SLOWER_NS = 1.15, 2_000_000
_IN_A_ROW, _LASTING_NS = 10, 1e9
_FEWEST_USUAL, _MOST_USUAL, _RENEW_EVERY = 5, 200, 16
_PATIENCE = 3  # rank 0 lets the slowdown last this many times as long, for the rank that causes it to speak up


class _Stretch:
    def __init__(self) -> None:
        self.times_ns: collections.deque[int] = collections.deque(maxlen=_MOST_USUAL)
        self.waits_ns: collections.deque[int] = collections.deque(maxlen=_MOST_USUAL)
        self.count = self.total_ns = 0

    def add(self, ns: int) -> None:
        self.times_ns.append(ns)
        self.count, self.total_ns = self.count + 1, self.total_ns + ns

    def has_lasted(self, times: int) -> bool:
        return self.count >= times * _IN_A_ROW and self.total_ns >= times * _LASTING_NS


class SlowdownWatch:
    """All ranks of a job slow down together. The one that is the cause does not wait longer than before."""

    def __init__(self, phase: Phase) -> None:
        self._phase, self._usual, self._slow = phase, _Stretch(), _Stretch()
        self._usual_ns = 0.0
        self._number = self._detail_number = -1

    @property
    def pace_ns(self) -> int:
        return min(self._slow.times_ns)

    def should_ask(self, rank: int, disturbed: list[range]) -> bool:
        """Call this once in each iteration. It tells whether this rank should ask for a capture now."""
        latest = None if self._phase.latest is None else Iteration._make(self._phase.latest)
        if latest is None or latest.number == self._number or latest.flags & WARMUP or latest.device_ns is None:
            return False
        self._number = latest.number
        if any(latest.number in each for each in disturbed):
            return False
        is_slow = self._usual.count >= _FEWEST_USUAL and latest.device_ns > self._usual_ns * _SLOWER + _SLOWER_NS
        if self._slow.count and not is_slow:
            self._slow = _Stretch()
        stretch, detail = self._slow if is_slow else self._usual, self._phase.latest_detail
        stretch.add(latest.device_ns)
        if detail is not None and detail.number != self._detail_number and not detail.dropped:
            self._detail_number = detail.number
            # Detail from before a slow stretch would make every rank look as if it waited no longer.
            if not is_slow or detail.number > latest.number - stretch.count:
                stretch.waits_ns.append(_waiting_ns(detail))
        if not is_slow and (stretch.count < _RENEW_EVERY or stretch.count % _RENEW_EVERY == 0):
            self._usual_ns = statistics.median(stretch.times_ns)
        return self._slow.has_lasted(1) and (self._is_cause() or (rank == 0 and self._slow.has_lasted(_PATIENCE)))

    def _is_cause(self) -> bool:
        if not self._slow.waits_ns:
            return False
        more_waiting_ns = statistics.median(self._slow.waits_ns) - statistics.median(self._usual.waits_ns or [0])
        return more_waiting_ns < (statistics.median(self._slow.times_ns) - self._usual_ns) / 2


def _waiting_ns(detail: Detail) -> int:
    return sum(row.device_ns or 0 for row in detail.rows if row.kind == WAIT and row.stream == detail.stream)
