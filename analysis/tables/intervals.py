"""Arithmetic on intervals of device time."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterable

from rankprof.schema import Row


def is_timed(row: Row) -> bool:
    return row.device_start_ns is not None and row.device_ns is not None


def _union(rows: Iterable[Row]) -> list[tuple[int, int]] | None:
    intervals = []
    for row in rows:
        if row.device_start_ns is None or row.device_ns is None:
            return None
        intervals.append((row.device_start_ns, row.device_start_ns + row.device_ns))
    merged: list[tuple[int, int]] = []
    for start, end in sorted(intervals):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        else:
            merged.append((start, end))
    return merged


def covered_ns(rows: Iterable[Row]) -> int | None:
    """The length of the rows' union. None if any of them has no device time."""
    merged = _union(rows)
    return None if merged is None else sum(end - start for start, end in merged)


def not_before(row: Row, other: Row) -> Row:
    """What is left of a row from the other's start on."""
    if row.device_start_ns is None or row.device_ns is None or other.device_start_ns is None:
        return row._replace(device_ns=None)
    early_ns = max(0, other.device_start_ns - row.device_start_ns)
    return row._replace(device_start_ns=row.device_start_ns + early_ns, device_ns=max(0, row.device_ns - early_ns))


class Coverage:
    """How much of any interval some timed rows cover."""

    def __init__(self, rows: Iterable[Row]) -> None:
        self._merged = _union(rows) or []
        self._starts = [start for start, _ in self._merged]
        self._totals = list(itertools.accumulate(end - start for start, end in self._merged))
        self.total_ns = self._totals[-1] if self._totals else 0

    def _until(self, at: int) -> int:
        last = bisect.bisect_right(self._starts, at) - 1
        return 0 if last < 0 else self._totals[last] - max(0, self._merged[last][1] - at)

    def within_ns(self, start: int, end: int) -> int:
        return self._until(end) - self._until(start)


def covered_apart_from_ns(rows: list[Row], others: list[Row]) -> int | None:
    """The length of the rows' union, less what the others cover of it."""
    if not rows:
        return 0
    both, theirs = covered_ns([*rows, *others]), covered_ns(others)
    return None if both is None or theirs is None else both - theirs
