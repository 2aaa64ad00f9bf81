"""The slowest rank's time for each iteration of each phase.

A long job has too many to read at its end, so the times are packed into integers, and the ranks' are merged a stretch
at a time. A merge can be put down and taken up again when there are more.
"""

from __future__ import annotations

import dataclasses
from array import array
from collections.abc import Iterable, Sequence
from itertools import compress
from typing import Callable, Protocol

from rankprof.analysis.record import Record
from rankprof.schema import CAPTURED, DATA, GATED, OTHER, PARTS, TRAIN, UNFINISHED, UNTIMED, WARMUP, Iteration

FEWEST_ITERATIONS = 5  # to tell a cause from chance

NOT_RECORDED = UNFINISHED  # in place of a packed time
_LONGEST_NS = (1 << 54) - 1
_VALUES_AT_ONCE = 1 << 20  # over all ranks
_ITERATIONS_AT_ONCE = 4096
_IS_TIMED = bytes(not flags & UNTIMED for flags in range(256))
_IS_GATED = bytes(not flags & (UNTIMED | GATED) for flags in range(256))

# Given a rank, and the indices of the iterations that are wanted.
ReadTimes = Callable[[int, slice], "array[int]"]


def packed(flags: Iterable[int], times_ns: Iterable[int | None]) -> array[int]:
    """The low byte has the flags, with `GATED` inverted, so that the ranks' flags can be joined with `or`."""
    pairs = zip(flags, times_ns)
    return array(
        "q",
        [
            min(ns, _LONGEST_NS) << 8 | (each ^ GATED) & 255 if ns is not None and ns >= 0 else each & 255 | UNFINISHED
            for each, ns in pairs
        ],
    )


class Column(Protocol):
    """A list of integers, in memory or in a file."""

    def __len__(self) -> int: ...
    def __getitem__(self, part: slice, /) -> array[int]: ...
    def extend(self, values: Iterable[int], /) -> None: ...


@dataclasses.dataclass
class MergeSums:
    """What a merge has added up so far. Times are over the iterations that every rank timed."""

    by_rank_ns: dict[int, int]  # ranks that never ran the phase are absent
    slowest_ns: int = 0  # the sum of each iteration's slowest time
    min_ns: int = _LONGEST_NS  # of those times
    max_ns: int = 0
    merged: int = 0  # iterations that have been looked at
    warmups: int = 0
    timed: int = 0
    gated: int = 0  # how many of the timed ones were gated on every rank


@dataclasses.dataclass
class PhaseTimings:
    """Its figures are over the iterations that every one of its ranks timed."""

    name: str
    sums: MergeSums
    places: Column = dataclasses.field(default_factory=lambda: array("q"))  # counted from the end of warm-up
    slowest_ns: Column = dataclasses.field(default_factory=lambda: array("q"))

    @property
    def slowest_mean(self) -> tuple[int, float] | None:
        """The rank with the largest mean, and that mean."""
        if not self.sums.timed:
            return None
        rank = max(self.sums.by_rank_ns, key=self.sums.by_rank_ns.__getitem__)
        return rank, self.sums.by_rank_ns[rank] / self.sums.timed

    @property
    def iteration_ns(self) -> float | None:
        """Between barriers, an iteration lasts as long as its slowest rank. Without them that mean would be too high,
        since a rank that is late in one iteration waits less in the next.
        """
        if self.sums.timed and self.sums.gated == self.sums.timed:
            return self.sums.slowest_ns / self.sums.timed
        return None if (slowest := self.slowest_mean) is None else slowest[1]

    def merge(
        self, numbers: Sequence[int], read: ReadTimes, captured: Sequence[range], pause: Callable[[], None]
    ) -> None:
        """`numbers` are those of all iterations so far, and `pause` is called between short spells of work."""
        sums = self.sums
        at_once = max(1, min(_ITERATIONS_AT_ONCE, _VALUES_AT_ONCE // max(1, len(sums.by_rank_ns))))
        while sums.merged < len(numbers):
            start, stop = sums.merged, min(sums.merged + at_once, len(numbers))
            by_rank, joined = {}, 0
            for rank in sums.by_rank_ns:
                by_rank[rank] = read(rank, slice(start, stop))
                joined |= int.from_bytes(_flags_of(by_rank[rank]), "little")
                pause()
            flags = bytearray(joined.to_bytes(stop - start, "little"))
            for each in captured:
                for number in set(each).intersection(numbers[start:stop]):
                    flags[numbers.index(number) - start] |= CAPTURED
            self._add(numbers[start:stop], bytes(flags), by_rank, pause)
            sums.merged = stop

    def _add(
        self, numbers: Sequence[int], flags: bytes, by_rank: dict[int, array[int]], pause: Callable[[], None]
    ) -> None:
        sums, timed = self.sums, flags.translate(_IS_TIMED)
        slowest = [0] * len(numbers)
        for rank, times in by_rank.items():
            sums.by_rank_ns[rank] += sum(compress(times, timed)) - sum(compress(_flags_of(times), timed)) >> 8
            slowest = [new if new > old else old for old, new in zip(slowest, times)]
            pause()
        places = []
        for number, each in zip(numbers, flags):
            if each & WARMUP:
                sums.warmups += 1
            elif not each & UNTIMED:
                places.append(number - sums.warmups)
        slowest_ns = [value >> 8 for value in compress(slowest, timed)]
        self.places.extend(places)
        self.slowest_ns.extend(slowest_ns)
        sums.timed += len(slowest_ns)
        sums.gated += sum(flags.translate(_IS_GATED))
        sums.slowest_ns += sum(slowest_ns)
        sums.min_ns, sums.max_ns = min([sums.min_ns, *slowest_ns]), max([sums.max_ns, *slowest_ns])


def _flags_of(times: array[int]) -> bytes:
    """Every device that PyTorch trains on has a little-endian host."""
    return times.tobytes()[:: times.itemsize]


def timings_of(name: str, records: list[Record]) -> PhaseTimings:
    """From whole records, which must all have the phase. A damaged one may lack iterations, or have them twice."""
    columns = {record.rank: record.summaries.phases[name] for record in records}
    times = {rank: packed(each["flags"], each["device_ns"]) for rank, each in columns.items()}
    numbers = array("q", sorted(set().union(*(each["number"] for each in columns.values()))))
    for rank, each in columns.items():
        if each["number"] != numbers:
            by_number = dict(zip(each["number"], times[rank]))
            times[rank] = array("q", [by_number.get(number, NOT_RECORDED) for number in numbers])
    timings = PhaseTimings(name, MergeSums(dict.fromkeys(columns, 0)))
    timings.merge(numbers, lambda rank, part: times[rank][part], (), lambda: None)
    return timings


def parts_of(iteration: Iteration, loads_data: bool) -> dict[str, int]:
    """They add up to the iteration's time. Empty if they are unknown."""
    if iteration.parts_ns is None or iteration.device_ns is None:
        return {}
    measured = {part: ns for part, ns in zip(PARTS, iteration.parts_ns) if loads_data or part != DATA}
    return {**measured, OTHER: iteration.device_ns - sum(iteration.parts_ns)}


def main_phase(phases: list[PhaseTimings]) -> PhaseTimings | None:
    """`train` if there is one, and otherwise the phase that took most time."""
    return max(phases, key=lambda phase: (phase.name == TRAIN, phase.sums.slowest_ns), default=None)
