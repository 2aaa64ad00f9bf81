"""The comm, compute, wait and total time of ring steps."""

from __future__ import annotations

import collections
import copy
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import orjson

from rankprof.analysis.decoder import step_plan
from rankprof.analysis.intervals import covered_apart_from_ns, covered_ns, not_before
from rankprof.analysis.weights import Weights
from rankprof.schema import COMPUTE, RING, STEP, TRANSFER, WAIT, Row, StepPlan

_MOST_KINDS = 1000  # as many as a record keeps schedules


class StepTimes(NamedTuple):
    comm_ns: float | None
    compute_ns: float | None
    wait_ns: float | None
    total_ns: float | None


class RingPass(NamedTuple):
    direction: str
    recomputed: bool
    schedule: tuple[StepPlan, ...] | None
    steps: list[StepTimes]
    method: str
    transfers: list[list[int]]  # for each step, the positions of their rows


def passes_in(rows: list[Row]) -> Iterator[RingPass]:
    """The passes of one iteration that ran to their end."""
    children: dict[int | None, list[int]] = collections.defaultdict(list)
    for position, row in enumerate(rows):
        children[row.parent].append(position)
    for position, row in enumerate(rows):
        if row.kind != RING or row.host_ns is None:
            continue
        steps = [step for step in children[position] if rows[step].kind == STEP]
        inside = [[rows[child] for child in children[step]] for step in steps]
        # A step with no computation computed for no time, unless the loop marks none at all.
        marked = any(child.kind == COMPUTE for step_rows in inside for child in step_rows)
        computations = [child for step_rows in inside for child in step_rows if child.kind == COMPUTE]
        times = [
            StepTimes(
                comm_ns=_covered(step_rows, TRANSFER),
                compute_ns=_covered(step_rows, COMPUTE) if marked else None,
                wait_ns=_waited_ns(step_rows, row, computations, rows),
                total_ns=rows[step].device_ns,
            )
            for step, step_rows in zip(steps, inside)
        ]
        if times:
            transfers = [[child for child in children[step] if rows[child].kind == TRANSFER] for step in steps]
            yield RingPass(row.name, row.recomputed, row.schedule, times, row.method, transfers)


def _covered(rows: list[Row], kind: str) -> int | None:
    return covered_ns(row for row in rows if row.kind == kind)


def _waited_ns(step_rows: list[Row], ring: Row, computations: list[Row], rows: list[Row]) -> int | None:
    """A stream waits at no cost to the job if it only carries transfers, or while another stream computes."""
    streams = {ring.stream, *(each.stream for each in computations)}
    waits = [each for each in step_rows if each.kind == WAIT and each.stream in streams]
    if len(streams) == 1:
        return covered_ns(waits)
    # A second stream may be far ahead of the first, and reach its wait before the transfer has been issued.
    clipped = [not_before(each, ring if each.transfer is None else rows[each.transfer]) for each in waits]
    waiting = {each.stream for each in waits}
    return covered_apart_from_ns(clipped, [each for each in computations if waiting != {each.stream}])


@functools.lru_cache(maxsize=64)
def _schedule(text: bytes) -> tuple[StepPlan, ...]:
    """Most ranks have the same one."""
    return tuple(map(step_plan, orjson.loads(text)))


class RingMean:
    """The mean of one rank's passes with one schedule."""

    def __init__(self, rank: int, phase: str, first: RingPass) -> None:
        self.rank, self.phase = rank, phase
        self.direction, self.recomputed, self.schedule = first.direction, first.recomputed, first.schedule or ()
        self.method = first.method
        self.passes = 0.0  # weighted
        self._sums: list[list[float | None]] = [[0] * len(StepTimes._fields) for _ in first.steps]

    def add(self, steps: Sequence[Sequence[float | None]], passes: float = 1) -> None:
        """A time that any pass lacks has no mean. Those that show it are no fair sample: they are the slow ones."""
        self.passes += passes
        self._sums = [
            [None if total is None or ns is None else total + ns * passes for total, ns in zip(sums, times)]
            for sums, times in zip(self._sums, steps)
        ]

    def as_list(self) -> list[Any]:
        kind = self.rank, self.phase, self.direction, self.recomputed, self.schedule, self.method
        return [*kind, self.passes, self._sums]

    @classmethod
    def from_list(cls, values: list[Any]) -> RingMean:
        rank, phase, direction, recomputed, schedule, method, passes, sums = values
        mean = cls(rank, phase, RingPass(direction, recomputed, _schedule(orjson.dumps(schedule)), [], method, []))
        mean.passes, mean._sums = passes, sums
        return mean

    @property
    def steps(self) -> list[StepTimes]:
        return [StepTimes(*(None if total is None else total / self.passes for total in sums)) for sums in self._sums]

    @property
    def whole_pass(self) -> StepTimes:
        """Sums over the steps. Transfers of different steps can overlap, so comm may exceed the total."""
        return StepTimes(*(None if None in times else sum(times) for times in zip(*self.steps)))

    @property
    def spent_ns(self) -> float:
        return sum(total_ns or 0 for *_, total_ns in self._sums)


Means = dict[tuple[object, ...], RingMean]  # of one rank, by all that sets a kind of pass apart


def add_passes(means: Means, rank: int, phase: str, rows: list[Row], weight: float = 1) -> list[RingPass]:
    """Adds one iteration's passes to one rank's means, and returns them. Those with no schedule are in no mean."""
    passes = list(passes_in(rows))
    for each in passes:
        if each.schedule is not None:
            key = phase, each.direction, each.recomputed, each.method, each.schedule, len(each.steps)
            if key not in means:
                means[key] = RingMean(rank, phase, each)
            means[key].add(each.steps, weight)
    return passes


class RingSample:
    """One rank's means over one phase, in which each sampled iteration counts for those that it stands for."""

    def __init__(self) -> None:
        self.weights = Weights()
        self._settled: Means = {}
        self._latest: Means = {}  # of the latest sample, whose weight can still grow

    def add(self, time_ns: int, means: Means) -> None:
        self._settled, self._latest = self._with_latest(self.weights.sample(time_ns)), means

    def means(self) -> list[RingMean]:
        return list(self._with_latest(self.weights.latest).values())

    def _with_latest(self, weight: float) -> Means:
        means = dict(self._settled)
        for key, latest in self._latest.items():
            if key in means:
                means[key] = copy.copy(means[key])
                means[key].add(latest.steps, latest.passes * weight)
            elif len(means) < _MOST_KINDS:
                means[key] = copy.copy(latest)
                means[key].add(latest.steps, latest.passes * (weight - 1))
        return means


class RingProfile(NamedTuple):
    """At most one mean for each rank and direction."""

    recomputed: bool
    place: int  # 0 for the schedules that took most time; a ring comes before the all-to-alls round it
    means: list[RingMean]


def profiles(means: list[RingMean]) -> list[RingProfile]:
    taken: collections.Counter[tuple[int, str, bool]] = collections.Counter()
    grouped: dict[tuple[bool, int], list[RingMean]] = collections.defaultdict(list)
    for mean in sorted(means, key=lambda mean: (mean.method != RING, -mean.spent_ns)):
        key = mean.rank, mean.direction, mean.recomputed
        grouped[mean.recomputed, taken[key]].append(mean)
        taken[key] += 1
    return [RingProfile(recomputed, place, group) for (recomputed, place), group in sorted(grouped.items())]
