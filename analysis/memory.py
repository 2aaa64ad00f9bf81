"""What a rank's record says about its memory, beyond the peak's size."""

from __future__ import annotations

import statistics

from rankprof.analysis.record import Record
from rankprof.analysis.totals import RankTotals
from rankprof.schema import MemorySnapshot

LEAST_ITERATIONS = 6
_TEXT_FIELDS = ("phase", "part", "module")


def picture_of(record: Record, kind: str) -> MemorySnapshot | None:
    fact = record.fact(kind, dict)
    if fact is None:
        return None
    values = ((fact.get(field), str if field in _TEXT_FIELDS else int) for field in MemorySnapshot._fields)
    return MemorySnapshot._make(value if type(value) is expected else None for value, expected in values)


def _thirds(sizes: list[int], stride: int) -> tuple[list[float], int] | None:
    """The median of each third of some sizes, which are `stride` iterations apart, and how far apart those are."""
    if len(sizes) < LEAST_ITERATIONS:
        return None
    third = len(sizes) // 3
    starts = (len(sizes) - third * count for count in (3, 2, 1))
    return [statistics.median(sizes[start : start + third]) for start in starts], third * stride


def _growth_bytes(medians: list[float], apart: int) -> int:
    return round((medians[2] - medians[0]) / (2 * apart))


def growth_bytes(record: Record) -> int | None:
    """From one iteration of the commonest phase to the next, after warm-up."""
    longest = max(record.summaries.phases.values(), key=len, default=None)
    found = _thirds([] if longest is None else [size for size in longest.of_timed("allocated_bytes") if size >= 0], 1)
    return None if found is None else _growth_bytes(*found)


def steady_growth_bytes(totals: RankTotals) -> int | None:
    """The same, if it is worth a word."""
    longest = max(totals.phases.values(), key=lambda phase: phase.count, default=None)
    found = None if longest is None else _thirds(longest.allocated_bytes, longest.stride)
    return _growth_bytes(*found) if found is not None and is_steady(*found[0]) else None


def is_steady(first: float, middle: float, last: float) -> bool:
    """Whether growth goes on at much the same pace, and has come to 5% of the memory."""
    return min(middle - first, last - middle) > (last - first) / 4 and last - first > max(first / 20, 1 << 20)
