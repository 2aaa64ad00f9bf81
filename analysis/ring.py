"""The comm, compute, wait and total time of ring steps."""

from __future__ import annotations

import collections
from collections.abc import Iterator
from typing import NamedTuple

from rankprof.analysis.intervals import covered_ns
from rankprof.schema import COMPUTE, RING, STEP, TRANSFER, WAIT, Row, StepPlan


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
        # A stream that only carries transfers also waits for them, at no cost to the job.
        computing = {child.stream for step_rows in inside for child in step_rows if child.kind == COMPUTE}
        computing.add(row.stream)
        times = [
            StepTimes(
                comm_ns=_covered(step_rows, TRANSFER),
                compute_ns=_covered(step_rows, COMPUTE) if marked else None,
                wait_ns=_covered([child for child in step_rows if child.stream in computing], WAIT),
                total_ns=rows[step].device_ns,
            )
            for step, step_rows in zip(steps, inside)
        ]
        if times:
            transfers = [[child for child in children[step] if rows[child].kind == TRANSFER] for step in steps]
            yield RingPass(row.name, row.recomputed, row.schedule, times, row.method, transfers)


def _covered(rows: list[Row], kind: str) -> int | None:
    return covered_ns(row for row in rows if row.kind == kind)


class RingMean:
    """The mean of one rank's passes with one schedule."""

    def __init__(self, rank: int, phase: str, first: RingPass) -> None:
        self.rank, self.phase = rank, phase
        self.direction, self.recomputed, self.schedule = first.direction, first.recomputed, first.schedule or ()
        self.method = first.method
        self.passes = 0
        self._sums: list[list[float | None]] = [[0] * len(StepTimes._fields) for _ in first.steps]

    def add(self, ring_pass: RingPass) -> None:
        """A time that any pass lacks has no mean. Those that show it are no fair sample: they are the slow ones."""
        self.passes += 1
        for sums, times in zip(self._sums, ring_pass.steps):
            sums[:] = [None if total is None or ns is None else total + ns for total, ns in zip(sums, times)]

    @property
    def steps(self) -> list[StepTimes]:
        return [StepTimes(*(None if total is None else total / self.passes for total in sums)) for sums in self._sums]

    @property
    def whole_pass(self) -> StepTimes:
        """Sums over the steps. Transfers of different steps can overlap, so comm may exceed the total."""
        return StepTimes(*(None if None in times else sum(times) for times in zip(*self.steps)))

    @property
    def spent_ns(self) -> float:
        return sum(step.total_ns or 0 for step in self.steps) * self.passes


def add_passes(means: dict[tuple[object, ...], RingMean], rank: int, phase: str, rows: list[Row]) -> list[RingPass]:
    """Adds one iteration's passes to one rank's means, and returns them. Those with no schedule are in no mean."""
    passes = list(passes_in(rows))
    for each in passes:
        if each.schedule is not None:
            key = phase, each.direction, each.recomputed, each.method, each.schedule, len(each.steps)
            if key not in means:
                means[key] = RingMean(rank, phase, each)
            means[key].add(each)
    return passes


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
