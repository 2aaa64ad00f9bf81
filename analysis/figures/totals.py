"""One rank's running totals of one phase. A job keeps them as it goes, and a reader makes the same from a record."""

from __future__ import annotations

import dataclasses
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rankprof.analysis.tables.iterations import PART_COLUMNS, Iterations
from rankprof.schema import COUNTS, TRAIN, UNFINISHED, WARMUP

_SUMMED = (*PART_COLUMNS, *COUNTS)
_NOW_AND_THEN = ("tokens", "flops", "generated_tokens", "prompt_tokens", "steps")
_MOST_WITHOUT_FLOPS = 0.1
_MOST_SIZES = 256
_FEWEST_LATE_SIZES = 12
_FEWEST_SIZES = 6
_TIMES_A_FALL = 3


@dataclasses.dataclass
class PhaseTotals:
    """Sums are over the timed iterations. Their size does not grow with the run."""

    count: int = 0
    sums: dict[str, float] = dataclasses.field(default_factory=lambda: dict.fromkeys(_SUMMED, 0.0))  # by column
    lacking: dict[str, int] = dataclasses.field(default_factory=lambda: dict.fromkeys(_SUMMED, 0))  # its value
    without_parts_ns: float = 0  # the time of those whose parts are unknown
    unfinished: int = 0
    unread: int = 0  # how many have no device time
    reserved_bytes: int = 0  # the most, in any iteration
    allocated_bytes: list[int] = dataclasses.field(default_factory=list)  # at the end of every `stride`th
    stride: int = 1

    def add(self, table: Iterations) -> PhaseTotals:
        self.unfinished += int(np.sum(table.flags & (UNFINISHED | WARMUP) == UNFINISHED))
        self.unread += int(np.sum(np.isnan(table["device_ns"]) & (table.flags & WARMUP == 0)))
        self.reserved_bytes = int(np.fmax.reduce(table["reserved_bytes"], initial=self.reserved_bytes))
        timed = np.flatnonzero(table.timed)
        for name in _SUMMED:
            lacking = np.isnan(values := table[name][timed])
            self.sums[name] += float(values[~lacking].sum())
            self.lacking[name] += int(np.count_nonzero(lacking))
        self.without_parts_ns += float(table["device_ns"][timed][np.isnan(table[PART_COLUMNS[0]][timed])].sum())
        sizes = table["allocated_bytes"][timed][-self.count % self.stride :: self.stride]
        sizes = np.concatenate([self.allocated_bytes, sizes[~np.isnan(sizes)]])
        while len(sizes) > _MOST_SIZES:
            sizes, self.stride = sizes[::2], 2 * self.stride
        self.allocated_bytes = sizes.astype(np.int64).tolist()
        self.count += len(timed)
        return self

    def mean(self, count: str) -> float | None:
        """A script may count, and a job generate, only now and then. What is read from inputs must always be known.

        FLOPs that rankprof works out may be unknown in the odd iteration, which is then like the others.
        """
        lacking = self.lacking[count]
        if count.endswith("flops") and self.lacking["hardware_flops"] < self.count:
            is_known = lacking <= _MOST_WITHOUT_FLOPS * self.count + 0.5  # so that a short run may lack one
            return self.sums[count] / (self.count - lacking) if is_known else None
        allowed = self.count - 1 if count in _NOW_AND_THEN else 0
        return self.sums[count] / self.count if self.count and lacking <= allowed else None


class Growth(NamedTuple):
    per_iteration_bytes: int
    is_steady: bool  # it goes on at much the same pace, and has come to 5% of the memory
    allocated_bytes: int  # lately, between iterations
    outgrows_its_falls: bool  # it has grown by far more than it falls back now and then


def growth_of(phases: dict[str, PhaseTotals]) -> Growth | None:
    """In `train`, or else in the commonest phase. It compares the medians of the thirds of the run."""
    totals = _main(phases)
    return _growth(totals.allocated_bytes, totals.stride)


def late_growth_of(phases: dict[str, PhaseTotals]) -> Growth | None:
    """Steady growth in the last quarter or half of the run, to more than it ever held before."""
    totals = _main(phases)
    for start in (len(totals.allocated_bytes) * 3 // 4, len(totals.allocated_bytes) // 2):
        earlier, later = totals.allocated_bytes[:start], totals.allocated_bytes[start:]
        growth = _growth(later, totals.stride) if len(later) >= _FEWEST_LATE_SIZES else None
        if growth is not None and growth.is_steady and min(later[len(later) // 2 :]) > max(earlier):
            return growth
    return None


def has_stopped_growing(phases: dict[str, PhaseTotals], growth: Growth) -> bool:
    """Whether memory has been level for far longer than ever before, as when a buffer is full."""
    totals, rises = _main(phases), [0]
    sizes = totals.allocated_bytes
    for place, size in enumerate(sizes):
        if size > sizes[rises[-1]] + growth.per_iteration_bytes * totals.stride / 2:
            rises.append(place)
    longest = max((after - before for before, after in zip(rises, rises[1:])), default=len(sizes))
    return len(sizes) - rises[-1] > max(3 * longest, len(sizes) / 20, _FEWEST_LATE_SIZES)


def _main(phases: dict[str, PhaseTotals]) -> PhaseTotals:
    return phases.get(TRAIN) or max(phases.values(), key=lambda each: each.count, default=PhaseTotals())


def _growth(sizes: Sequence[int], stride: int) -> Growth | None:
    third = len(sizes) // 3
    if len(sizes) < _FEWEST_SIZES:
        return None
    first, middle, last = (statistics.median(sizes[-third * count :][:third]) for count in (3, 2, 1))
    is_steady = min(middle - first, last - middle) > (last - first) / 4 and last - first > max(first / 20, 1 << 20)
    # Memory that is freed now and then, as by a backend's watchdog, falls back to where it was.
    is_steady &= min(sizes[-third:]) - min(sizes[-3 * third :][:third]) > (last - first) / 2
    second_largest_fall = sorted(before - after for before, after in zip(sizes, sizes[1:]))[-2]
    per_iteration_bytes = round((last - first) / (2 * third * stride))
    return Growth(per_iteration_bytes, is_steady, sizes[-1], last - first > _TIMES_A_FALL * second_largest_fall)
