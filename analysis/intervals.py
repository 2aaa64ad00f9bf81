"""Arithmetic on intervals of device time."""

from __future__ import annotations

from collections.abc import Iterable

from rankprof.schema import Row


def covered_ns(rows: Iterable[Row]) -> int | None:
    """The length of the rows' union. None if any of them has no device time."""
    intervals = []
    for row in rows:
        if row.device_start_ns is None or row.device_ns is None:
            return None
        intervals.append((row.device_start_ns, row.device_start_ns + row.device_ns))
    total, reached = 0, None
    for start, end in sorted(intervals):
        if reached is None or end > reached:
            total += end - (start if reached is None else max(start, reached))
            reached = end
    return total


def covered_apart_from_ns(rows: list[Row], others: list[Row]) -> int | None:
    """The length of the rows' union, less what the others cover of it."""
    if not rows:
        return 0
    both, theirs = covered_ns([*rows, *others]), covered_ns(others)
    return None if both is None or theirs is None else both - theirs
