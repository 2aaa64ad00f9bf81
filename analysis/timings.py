"""The slowest rank's time for each iteration of each phase.

A long job has too many to read at its end, so the times are packed into integers, and the ranks' are merged a stretch
at a time. A merge can be put down and taken up again when there are more.
"""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Sequence
from itertools import compress
from typing import Callable

from rankprof.analysis.record import Record
from rankprof.schema import CAPTURED, GATED, OTHER, PARTS, TRAIN, UNFINISHED, UNTIMED, WARMUP, Iteration

FEWEST_ITERATIONS = 5  # to tell a cause from chance

NOT_RECORDED = UNFINISHED  # in place of a packed time
_LONGEST_NS = (1 << 54) - 1
_VALUES_AT_ONCE = 1 << 20  # over all ranks
_ITERATIONS_AT_ONCE = 4096
_IS_TIMED = bytes(not flags & UNTIMED for flags in range(256))
_IS_GATED = bytes(not flags & (UNTIMED | GATED) for flags in range(256))

# Given a rank, and the indices of its first iteration and of the one after its last.
ReadTimes = Callable[[int, int, int], "array[int]"]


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


class PhaseTimings:
    """Its figures are over the iterations that every one of its ranks timed."""

    def __init__(self, name: str, ranks: Iterable[int]) -> None:
        self.name = name
        self.sums_ns = dict.fromkeys(ranks, 0)  # ranks that never ran the phase are absent
        self.places: array[int] = array("q")  # each iteration's, counted from the end of warm-up
        self.slowest_ns: array[int] = array("q")
        self.gated = 0  # how many were gated on every rank
        self.merged = self.warmups = 0  # iterations that have been looked at, and those of them that were warm-up

    @property
    def slowest_mean(self) -> tuple[int, float] | None:
        """The rank with the largest mean, and that mean."""
        if not self.slowest_ns:
            return None
        rank = max(self.sums_ns, key=self.sums_ns.__getitem__)
        return rank, self.sums_ns[rank] / len(self.slowest_ns)

    @property
    def iteration_ns(self) -> float | None:
        """Between barriers, an iteration lasts as long as its slowest rank. Without them that mean would be too high,
        since a rank that is late in one iteration waits less in the next.
        """
        if self.slowest_ns and self.gated == len(self.slowest_ns):
            return sum(self.slowest_ns) / len(self.slowest_ns)
        return None if (slowest := self.slowest_mean) is None else slowest[1]

    def merge(
        self, numbers: Sequence[int], read: ReadTimes, captured: Sequence[range], pause: Callable[[], None]
    ) -> None:
        """`numbers` are those of all iterations so far, and `pause` is called between short spells of work."""
        at_once = max(1, min(_ITERATIONS_AT_ONCE, _VALUES_AT_ONCE // max(1, len(self.sums_ns))))
        while self.merged < len(numbers):
            start, stop = self.merged, min(self.merged + at_once, len(numbers))
            by_rank, joined = {}, 0
            for rank in self.sums_ns:
                by_rank[rank] = read(rank, start, stop)
                joined |= int.from_bytes(_flags_of(by_rank[rank]), "little")
                pause()
            flags = bytearray(joined.to_bytes(stop - start, "little"))
            for each in captured:
                for number in set(each).intersection(numbers[start:stop]):
                    flags[numbers.index(number) - start] |= CAPTURED
            self._add(numbers[start:stop], bytes(flags), by_rank, pause)
            self.merged = stop

    def _add(
        self, numbers: Sequence[int], flags: bytes, by_rank: dict[int, array[int]], pause: Callable[[], None]
    ) -> None:
        timed = flags.translate(_IS_TIMED)
        slowest = [0] * len(numbers)
        for rank, times in by_rank.items():
            self.sums_ns[rank] += sum(compress(times, timed)) - sum(compress(_flags_of(times), timed)) >> 8
            slowest = [new if new > old else old for old, new in zip(slowest, times)]
            pause()
        for number, each, value in zip(numbers, flags, slowest):
            if each & WARMUP:
                self.warmups += 1
            elif not each & UNTIMED:
                self.places.append(number - self.warmups)
                self.slowest_ns.append(value >> 8)
        self.gated += sum(flags.translate(_IS_GATED))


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
    timings = PhaseTimings(name, columns)
    timings.merge(numbers, lambda rank, start, stop: times[rank][start:stop], (), lambda: None)
    return timings


def parts_of(iteration: Iteration) -> dict[str, int]:
    """They add up to the iteration's time. Empty if they are unknown."""
    if iteration.parts_ns is None or iteration.device_ns is None:
        return {}
    return {**dict(zip(PARTS, iteration.parts_ns)), OTHER: iteration.device_ns - sum(iteration.parts_ns)}


def main_phase(phases: list[PhaseTimings]) -> PhaseTimings | None:
    """`train` if there is one, and otherwise the phase that took most time."""
    return max(phases, key=lambda phase: (phase.name == TRAIN, sum(phase.slowest_ns)), default=None)
