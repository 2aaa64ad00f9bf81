"""What a rank's record says about its memory, beyond the peak's size."""

from __future__ import annotations

import statistics

from rankprof.analysis.record import Record
from rankprof.schema import Picture

LEAST_ITERATIONS = 6
_TEXT_FIELDS = ("phase", "part", "module")


def picture_of(record: Record, kind: str) -> Picture | None:
    fact = record.fact(kind, dict)
    if fact is None:
        return None
    values = ((fact.get(field), str if field in _TEXT_FIELDS else int) for field in Picture._fields)
    return Picture._make(value if type(value) is expected else None for value, expected in values)


def _thirds(record: Record) -> tuple[list[float], int] | None:
    """The median allocated bytes in each third of the commonest phase, and how many iterations apart they are."""
    longest = max(record.summaries.phases.values(), key=len, default=None)
    sizes = [] if longest is None else [size for size in longest.of_timed("allocated_bytes") if size >= 0]
    if len(sizes) < LEAST_ITERATIONS:
        return None
    third = len(sizes) // 3
    starts = (len(sizes) - third * count for count in (3, 2, 1))
    return [statistics.median(sizes[start : start + third]) for start in starts], third


def growth_bytes(record: Record) -> int | None:
    """From one iteration to the next, after warm-up."""
    found = _thirds(record)
    return None if found is None else round((found[0][2] - found[0][0]) / (2 * found[1]))


def steady_growth_bytes(record: Record) -> int | None:
    """The same, if it is worth a word."""
    found = _thirds(record)
    if found is None:
        return None
    return growth_bytes(record) if is_steady(*found[0]) else None


def is_steady(first: float, middle: float, last: float) -> bool:
    """Whether growth goes on at much the same pace, and has come to 5% of the memory."""
    return min(middle - first, last - middle) > (last - first) / 4 and last - first > max(first / 20, 1 << 20)
