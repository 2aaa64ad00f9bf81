"""One rank's running totals: all that the exports need of its iterations and detail, but for the list of times.

Their size does not grow with the run. A job keeps them as it goes, and a reader makes the same from a record.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from rankprof.analysis.communication import waiting_ns
from rankprof.analysis.record import Record, timed
from rankprof.analysis.ring import Means, RingMean, RingSample, add_passes
from rankprof.schema import FORWARD, PARTS, RING, UNFINISHED, UNTIMED, WARMUP, Detail, Iteration, Summary

_MOST_SIZES = 256
_MOST_WAITS = 64


@dataclasses.dataclass
class PhaseTotals:
    """Sums are over the timed iterations."""

    count: int = 0
    time_ns: int = 0
    tokens: float | None = None
    flops: float | None = None
    # The samples, the decoder's tokens and the real tokens. Each is None unless every iteration has it.
    inputs: list[int | None] = dataclasses.field(default_factory=lambda: [0, 0, 0])
    parts_ns: list[int] = dataclasses.field(default_factory=lambda: [0] * len(PARTS))
    with_parts: int = 0  # how many have their parts known
    unfinished: int = 0
    unread: int = 0  # how many have no device time
    allocated_bytes: list[int] = dataclasses.field(default_factory=list)  # at the end of every `stride`th
    stride: int = 1
    waits_ns: list[list[int]] = dataclasses.field(default_factory=list)  # the latest with detail: number and waiting
    with_rings: int = 0  # how many have a ring pass in their detail

    def add(self, iterations: Sequence[Summary]) -> list[int]:
        """Returns the times of those that are timed."""
        kept = [each for each in iterations if not each[5] & UNTIMED and each[4] is not None]
        if len(kept) < len(iterations):
            self.unfinished += sum(each[5] & (UNFINISHED | WARMUP) == UNFINISHED for each in iterations)
            self.unread += sum(each[4] is None and not each[5] & WARMUP for each in iterations)
        if not kept:
            return []
        _, _, _, _, times_ns, _, _, allocated_bytes, _, parts_ns, tokens, flops, *counts = zip(*kept)
        self.inputs = [
            None if total is None or None in new else total + sum(new) for total, new in zip(self.inputs, counts)
        ]
        self._add_sizes(allocated_bytes)
        self.count += len(kept)
        self.time_ns += sum(times_ns)
        self.tokens, self.flops = _plus(self.tokens, tokens), _plus(self.flops, flops)
        known = [each for each in parts_ns if each is not None]
        self.with_parts += len(known)
        self.parts_ns = list(map(sum, zip(self.parts_ns, *known)))
        return list(times_ns)

    def _add_sizes(self, sizes: Sequence[int | None]) -> None:
        chosen = sizes[-self.count % self.stride :: self.stride]
        self.allocated_bytes += [size for size in chosen if size is not None]
        while len(self.allocated_bytes) > _MOST_SIZES:
            self.allocated_bytes, self.stride = self.allocated_bytes[::2], 2 * self.stride


def _plus(total: float | None, values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return (total or 0) + sum(known) if known else total


class RankTotals:
    def __init__(self) -> None:
        self.phases: dict[str, PhaseTotals] = {}
        self.saw_ring = False
        self.unscheduled = 0  # passes whose schedule was not kept
        self.dropped = 0
        self.called: set[str] = set()  # watched modules
        self._samples: dict[str, RingSample] = {}  # by phase
        self._ring_means: list[RingMean] = []  # if they were read from a fact

    def add_iterations(self, phase: str, iterations: Sequence[Summary]) -> None:
        times_ns = self.phases.setdefault(phase, PhaseTotals()).add(iterations)
        if phase in self._samples:
            self._samples[phase].weights.count(times_ns)

    def add_detail(self, rank: int, iteration: Iteration, detail: Detail) -> None:
        """Call this just after its iteration has been added."""
        kinds, phase = {row.kind for row in detail.rows}, self.phases[iteration.phase]
        self.dropped += detail.dropped
        self.called.update(row.name for row in detail.rows if row.kind == FORWARD)
        self.saw_ring |= RING in kinds
        if not timed(iteration):
            return
        if (waited_ns := waiting_ns(detail)) is not None:
            phase.waits_ns = [*phase.waits_ns[1 - _MOST_WAITS :], [iteration.number, waited_ns]]
        means: Means = {}
        passes = add_passes(means, rank, iteration.phase, detail.rows) if RING in kinds else []
        phase.with_rings += bool(passes)
        self.unscheduled += sum(each.schedule is None for each in passes)
        if means or iteration.phase in self._samples:
            self._samples.setdefault(iteration.phase, RingSample()).add(iteration.device_ns or 0, means)

    @property
    def ring_means(self) -> list[RingMean]:
        return self._ring_means or [mean for sample in self._samples.values() for mean in sample.means()]

    def as_fact(self) -> dict[str, Any]:
        return {
            "phases": [[name, vars(phase)] for name, phase in self.phases.items()],
            "counts": [self.saw_ring, self.unscheduled, self.dropped],
            "called": list(self.called),
            "ring_means": [mean.as_list() for mean in self.ring_means],
        }

    @classmethod
    def from_fact(cls, fact: dict[str, Any]) -> RankTotals:
        totals = cls()
        totals.phases = {name: PhaseTotals(**fields) for name, fields in fact["phases"]}
        totals.saw_ring, totals.unscheduled, totals.dropped = fact["counts"]
        totals.called = set(fact["called"])
        totals._ring_means = list(map(RingMean.from_list, fact["ring_means"]))
        return totals


def totals_of(record: Record) -> RankTotals:
    totals = RankTotals()
    for phase, columns in record.summaries.phases.items():
        index_of, added = {number: index for index, number in enumerate(columns["number"])}, 0
        for iteration, detail in record.details(phase, index_of):
            end = max(added, index_of[iteration.number] + 1)
            _add_range(totals, record, phase, added, end)
            totals.add_detail(record.rank, iteration, detail)
            added = end
        _add_range(totals, record, phase, added, len(columns))
    return totals


def _add_range(totals: RankTotals, record: Record, phase: str, start: int, stop: int) -> None:
    columns, at_once = record.summaries.phases[phase], 4096
    for first in range(start, stop, at_once):
        totals.add_iterations(phase, [columns.iteration(phase, index) for index in range(first, stop)[:at_once]])
