"""The comm, compute, wait and total time of ring steps."""

from __future__ import annotations

import collections
from collections.abc import Iterator
from typing import NamedTuple

from rankprof.analysis.report import StepTimes
from rankprof.analysis.tables.intervals import covered_apart_from_ns, covered_ns, not_before
from rankprof.schema import COMPUTE, RING, STEP, TRANSFER, WAIT, Row, StepPlan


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
