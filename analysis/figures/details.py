"""What one rank's detail says about its whole run. A job works it out as it goes, and a reader from the record."""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple, Optional

import numpy as np

from rankprof.analysis.arrays import Array, known
from rankprof.analysis.figures.weights import WeightedSums
from rankprof.analysis.readers.record import Record
from rankprof.analysis.report import RingMean, StepTimes
from rankprof.analysis.tables.modules import module_times
from rankprof.analysis.tables.own_delay import OwnDelay
from rankprof.analysis.tables.ring import passes_in
from rankprof.analysis.tables.transfers import by_part_ns, waiting_by_part_ns, waits_of
from rankprof.schema import ALL_PARTS, FORWARD, PARTS, RING, SPAN, UNTIMED, Detail, Iteration, StepPlan

_MOST_RINGS = 1000  # as many as a record keeps schedules
_MOST_SPANS = 1000
_LATEST_KEPT = 64
# The key of two rows, each by `ALL_PARTS`: the waiting in each part, and the part's whole time.
WAITING = "waiting"


class RingKey(NamedTuple):
    """Passes are averaged together only if all this is the same. Their values are each step's times, and a count."""

    direction: str
    recomputed: bool
    method: str
    schedule: tuple[StepPlan, ...]
    steps: int


class ModuleKey(NamedTuple):
    name: str


@dataclasses.dataclass
class PhaseDetail:
    waiting_shares: Optional[list[float]] = None  # of each of `ALL_PARTS`
    # These are means over the iterations with detail: by part, its time and our own delay in it; and our host time.
    parts_ns: list[float] = dataclasses.field(default_factory=list)
    delays_ns: list[float] = dataclasses.field(default_factory=list)
    own_ns: float = 0
    sampled: int = 0  # how many timed iterations have detail
    latest_work_ns: list[tuple[int, int]] = dataclasses.field(default_factory=list)  # with the iteration's number
    with_rings: int = 0  # how many timed iterations have a ring pass in their detail
    spans: set[str] = dataclasses.field(default_factory=set)
    # These two are filled in only for a page or a comparison.
    modules_ns: dict[str, list[float]] = dataclasses.field(default_factory=dict)
    samples: dict[int, Any] = dataclasses.field(default_factory=dict)  # each iteration's values, by its number


@dataclasses.dataclass
class DetailTotals:
    phases: dict[str, PhaseDetail] = dataclasses.field(default_factory=dict)
    rings: list[RingMean] = dataclasses.field(default_factory=list)
    saw_ring: bool = False
    unscheduled: int = 0  # passes whose schedule was not kept
    dropped: int = 0
    called: set[str] = dataclasses.field(default_factory=set)  # watched modules


class DetailReader:
    def __init__(self, rank: int, keeps_samples: bool = False) -> None:
        self._rank, self._keeps_samples, self._totals = rank, keeps_samples, DetailTotals()
        self._sums: dict[str, WeightedSums] = collections.defaultdict(WeightedSums)  # by phase
        self._rings: set[RingKey] = set()

    def count(self, phase: str, times_ns: Array) -> None:
        """It must be told every timed iteration, in order."""
        self._sums[phase].count(times_ns)

    def add(self, iteration: Iteration, detail: Detail) -> None:
        """Call this just after its iteration has been counted."""
        totals, has_ring = self._totals, any(row.kind == RING for row in detail.rows)
        totals.dropped += detail.dropped
        totals.called.update([row.name for row in detail.rows if row.kind == FORWARD])
        totals.saw_ring |= has_ring
        if iteration.flags & UNTIMED or iteration.device_ns is None:
            return
        phase = totals.phases.get(iteration.phase) or totals.phases.setdefault(iteration.phase, PhaseDetail())
        phase.sampled += 1
        if len(phase.spans) < _MOST_SPANS:
            phase.spans.update([row.name for row in detail.rows if row.kind == SPAN])
        waits = waits_of(detail)
        delay = OwnDelay(iteration, detail, waits)
        waiting_ns, parts_ns = waiting_by_part_ns(detail, waits), iteration.parts_ns or [0] * len(PARTS)
        if waiting_ns is not None:
            latest = iteration.number, round(iteration.device_ns - sum(waiting_ns) - delay.total_ns)
            phase.latest_work_ns = [*phase.latest_work_ns[1 - _LATEST_KEPT :], latest]
            waiting_ns = waiting_ns if iteration.parts_ns else [*parts_ns, sum(waiting_ns)]
        rows = waiting_ns or np.full(len(ALL_PARTS), np.nan), [*parts_ns, iteration.device_ns - sum(parts_ns)]
        values: dict[Hashable, Array] = {WAITING: np.array(rows, float)}
        if has_ring:
            self._add_passes(values, phase, detail)
        if self._keeps_samples:
            phase.samples[iteration.number] = dict(values)
            for each in module_times(detail.rows):  # with rows dropped, a module's sums would be too low
                values[ModuleKey(each.name)] = np.array([np.nan if detail.dropped else ns or 0 for ns in each[2:5]])
        values["count"], values["delay"] = np.ones(1), np.array([*by_part_ns(detail, delay), delay.host_ns])
        self._sums[iteration.phase].sample(values)

    def _add_passes(self, values: dict[Hashable, Array], phase: PhaseDetail, detail: Detail) -> None:
        passes = list(passes_in(detail.rows))
        phase.with_rings += bool(passes)
        for each in passes:
            key = RingKey(each.direction, each.recomputed, each.method, each.schedule or (), len(each.steps))
            if each.schedule is None or (len(self._rings) >= _MOST_RINGS and key not in self._rings):
                self._totals.unscheduled += 1
            else:
                self._rings.add(key)
                values[key] = values.get(key, 0) + np.array([*each.steps, [1] * len(StepTimes._fields)], float)

    def totals(self) -> DetailTotals:
        self._totals.rings = []
        for name, phase in self._totals.phases.items():
            sums = self._sums[name].sums()
            waiting_ns, parts_ns = sums[WAITING]
            shares = np.clip(waiting_ns / np.maximum(parts_ns, 1), 0, 1)
            phase.waiting_shares = None if np.isnan(shares).any() else shares.tolist()
            phase.parts_ns = (parts_ns / sums["count"]).tolist()
            *phase.delays_ns, phase.own_ns = (sums["delay"] / sums["count"]).tolist()
            phase.modules_ns = {
                key.name: (ns / sums["count"]).tolist() for key, ns in sums.items() if isinstance(key, ModuleKey)
            }
            self._totals.rings += self._ring_means(name, sums)
        return self._totals

    def _ring_means(self, phase: str, sums: dict[Hashable, Array]) -> Iterator[RingMean]:
        for key, values in sums.items():
            if isinstance(key, RingKey):
                means_ns = values[:-1] / values[-1]
                *steps, whole = (StepTimes(*map(known, times)) for times in (*means_ns, means_ns.sum(axis=0)))
                yield RingMean(self._rank, phase, *key[:4], steps, whole, float(np.nansum(values[:-1, -1])))


def detail_totals(record: Record, keeps_samples: bool) -> DetailTotals:
    reader = DetailReader(record.rank, keeps_samples)
    for phase in record.phases:
        for iteration, detail in record.with_times(phase, functools.partial(reader.count, phase)):
            reader.add(iteration, detail)
    return reader.totals()
