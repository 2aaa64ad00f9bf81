"""Which iterations get detail: the first of a phase, then a sample that fits a time and a byte budget."""

from __future__ import annotations

ALWAYS_DETAILED = 32
TIME_BUDGET = 0.0005  # of the iterations' time
BYTE_BUDGET_PER_S = 8e6 / 3600

_SLOWER, _SLOWER_NS, _SLOWER_IN_A_ROW = 1.07, 2_000_000, 3
_BURST = 10  # iterations
_BURSTS_SAVED = 3
_BURST_SHARE = 0.2  # of all detail, in the long run

# A ring's means are exported as the whole run's, so whatever the budget, samples lie about an eighth of the run so far
# apart at most. That is 55 more in 30,000 iterations.
_RING_SAMPLES = 8

# Upper estimates of what one interval costs to mark, read and write.
_ROW_BYTES = 72
_ROW_NS = {False: 30_000, True: 50_000}  # by whether it needs events
_DETAIL_NS = 5_000_000  # for code that has long left the caches, for tapping DDP, and for landing a cruise
_DETAIL_ROWS = 2  # a detail line's own cost, in rows


def position(number: int) -> float:
    """Spreads iteration numbers evenly over [0, 1), the same way on every rank.

    A rank samples those below its rate, so a lower rate's sample lies within a higher one's.
    """
    return (number * 0x9E3779B97F4A7C15 & (1 << 64) - 1) / 2**64


class Sampler:
    """One phase's rate."""

    def __init__(self) -> None:
        self.rate = 1.0
        self.has_ring = False
        self._detailed_until = ALWAYS_DETAILED
        self._usual_ns = 0.0
        self._slower = 0  # iterations in a row
        self._bursts = float(_BURSTS_SAVED)
        self.may_burst = False  # if the next iteration is slower too

    def wants(self, number: int) -> bool:
        if number < self._detailed_until:
            return True
        return position(number) < (max(self.rate, _RING_SAMPLES / number) if self.has_ring else self.rate)

    def next_wanted(self, first: int, within: int) -> int:
        return next((number for number in range(first, first + within) if self.wants(number)), first + within)

    def watch(self, iteration_ns: int, next_number: int) -> None:
        """When iterations turn slower, the next few get detail. Every rank sees that at once, without talking."""
        usual_ns = self._usual_ns
        if iteration_ns < usual_ns * _SLOWER + _SLOWER_NS:
            self._usual_ns, self._slower = min(0.8 * usual_ns + 0.2 * iteration_ns, 2.0 * iteration_ns), 0
        elif self._slower < _SLOWER_IN_A_ROW - 1:
            self._slower += 1
        else:
            self._usual_ns, self._slower = iteration_ns, 0
            if self._bursts >= 1 and next_number + _BURST // 2 > self._detailed_until:
                self._bursts -= 1
                self._detailed_until = max(self._detailed_until, next_number + _BURST)
        self.may_burst = self._slower == _SLOWER_IN_A_ROW - 1

    def learn(self, rows: int, iteration_ns: int, with_events: bool) -> None:
        rows += _DETAIL_ROWS
        by_time = TIME_BUDGET * iteration_ns / (_DETAIL_NS + rows * _ROW_NS[with_events])
        by_bytes = BYTE_BUDGET_PER_S * iteration_ns / 1e9 / (rows * _ROW_BYTES)
        self._bursts = min(_BURSTS_SAVED, self._bursts + _BURST_SHARE / _BURST)
        # It falls at once and rises slowly, so that one long iteration does not set it.
        self.rate = min(1.0, by_time, by_bytes, 2 * self.rate)
