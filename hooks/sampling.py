"""Which iterations get detail: the first of a phase, then a sample that fits a time and a byte budget."""

from __future__ import annotations

ALWAYS_DETAILED = 32
TIME_BUDGET = 0.001  # of the iterations' time
BYTE_BUDGET_PER_S = 8e6 / 3600

# Upper estimates of what one interval costs to mark, read and write.
_ROW_BYTES = 72
_ROW_NS = {False: 30_000, True: 50_000}  # by whether it needs events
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

    def wants(self, number: int) -> bool:
        return number < ALWAYS_DETAILED or position(number) < self.rate

    def learn(self, rows: int, iteration_ns: int, with_events: bool) -> None:
        rows += _DETAIL_ROWS
        by_time = TIME_BUDGET * iteration_ns / (rows * _ROW_NS[with_events])
        by_bytes = BYTE_BUDGET_PER_S * iteration_ns / 1e9 / (rows * _ROW_BYTES)
        # It falls at once and rises slowly, so that one long iteration does not set it.
        self.rate = min(1.0, by_time, by_bytes, 2 * self.rate)
