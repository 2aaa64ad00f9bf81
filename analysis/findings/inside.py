"""Looks inside a slow rank: which span, module or line holds its excess, and whether its host sets the pace."""

from __future__ import annotations

import collections
import math
from typing import NamedTuple

import numpy as np

from rankprof.analysis.arrays import Array
from rankprof.analysis.figures.host_time import HostTime, differences_ns, line_that_adds
from rankprof.analysis.replay.tracks import RING_KINDS
from rankprof.analysis.report import Function
from rankprof.analysis.runs.series import Series
from rankprof.analysis.tables.intervals import Coverage
from rankprof.analysis.tables.transfers import waits_of
from rankprof.schema import BACKWARD, FORWARD, PART, SPAN, Detail, Iteration

_MOST_ITERATIONS = 9
_NO_WORK = np.zeros(3)


class Inside(NamedTuple):
    name: str | None = None
    held_up_by: str | None = None  # `host` or `device`


def look_inside(series: Series, position: int, peer: int, numbers: list[int], excess_ns: float) -> Inside:
    numbers = numbers[:: len(numbers) // _MOST_ITERATIONS + 1]
    details = [list(series.records[each].details(series.phase, numbers)) for each in (position, peer)]
    own, theirs = (_medians([_work_by_name(detail) for _, detail in each]) for each in details)
    holding = (name for name, ns in own.items() if ns - theirs.get(name, 0) > 0.6 * excess_ns)
    own_pace, their_pace = (_medians([_pace(*pair) for pair in each]) for each in details)
    can_tell = own_pace and their_pace and series.records[position].device != "cpu"
    narrowest = min(holding, key=lambda name: float(own[name]), default=None)
    return Inside(narrowest, _held_up_by(own_pace, their_pace, excess_ns) if can_tell else None)


def line_of_excess(own: HostTime, peer: HostTime, parts: list[str], excess_ns: float) -> Function | None:
    """The line at which a rank's host holds up the job for longer than a peer's, if that is much of the excess."""
    parts = [*parts, *(part for part, kind in zip((FORWARD, BACKWARD), RING_KINDS.values()) if kind in parts)]
    more, less = ([each for each in host if each.part in parts] for host in (own, peer))
    return line_that_adds(more, less, excess_ns / 2)


def most_saved_ns(slow: HostTime, peer: HostTime, excess_ns: float) -> float:
    """As far as a slow rank's excess is idle time, a fix saves no more than its host's extra work."""
    more_idle_ns = slow.idle_ns - peer.idle_ns
    if slow.on_cpu or not peer.count or more_idle_ns < excess_ns / 2:
        return math.inf
    return extra_work_ns(slow, peer) + max(0, excess_ns - more_idle_ns)


def extra_work_ns(slow: HostTime, peer: HostTime) -> float:
    """A line at which the peer spends clearly longer is not set against the rest, as it may be blocked there."""
    clear_ns, elsewhere_ns = differences_ns(slow, peer)
    return max(0, sum(ns for ns in clear_ns.values() if ns > 0) + elsewhere_ns)


def _medians(every: list[dict[str, Array]]) -> dict[str, Array]:
    names = {name: values for each in every for name, values in each.items()}
    return {name: np.median([each.get(name, 0 * values) for each in every], axis=0) for name, values in names.items()}


def _waited(detail: Detail) -> Coverage:
    return Coverage(row for row in waits_of(detail) if row.device_ns is not None)


def _work_by_name(detail: Detail) -> dict[str, Array]:
    waited, totals_ns = _waited(detail), collections.Counter[str]()
    for row in detail.rows:
        if row.kind in (SPAN, FORWARD, BACKWARD) and row.device_start_ns is not None and row.device_ns is not None:
            name = f"span {row.name}" if row.kind == SPAN else f"the {row.kind} of module {row.name}"
            totals_ns[name] += row.device_ns - waited.within_ns(
                row.device_start_ns, row.device_start_ns + row.device_ns
            )
    return {name: np.array(ns) for name, ns in totals_ns.items()}


def _pace(iteration: Iteration, detail: Detail) -> dict[str, Array]:
    """For the work between each two marks: how much ran before the host reached the second, and how much after.

    A third value is the host's own time between them.
    """
    marks = [(0, 0, "start"), (iteration.host_ns, iteration.device_ns or 0, "end")]
    for row in detail.rows:
        if row.kind == PART or (row.kind in (SPAN, FORWARD, BACKWARD) and row.stream == detail.stream):
            if row.host_ns is None or row.device_start_ns is None or row.device_ns is None:
                return {}
            marks.append((row.host_start_ns, row.device_start_ns, f"start of {row.kind} {row.name}"))
            marks.append(
                (row.host_start_ns + row.host_ns, row.device_start_ns + row.device_ns, f"end of {row.kind} {row.name}")
            )
    marks.sort()
    least_lag_ns, waited = min(device_ns - host_ns for host_ns, device_ns, _ in marks), _waited(detail)
    pace: dict[str, Array] = {}
    for (host_start_ns, start_ns, _), (host_ns, end_ns, name) in zip(marks, marks[1:]):
        left_ns = min(max(host_ns + least_lag_ns, start_ns), end_ns)  # where the device was as the host made the mark
        work_ns = [
            last - first - waited.within_ns(first, last) for first, last in ((start_ns, left_ns), (left_ns, end_ns))
        ]
        pace[name] = pace.get(name, _NO_WORK) + np.array([*work_ns, host_ns - host_start_ns])
    return pace


def _held_up_by(own: dict[str, Array], theirs: dict[str, Array], excess_ns: float) -> str | None:
    more = {name: ns - theirs.get(name, _NO_WORK) for name, ns in own.items()}
    (more_before_ns, more_after_ns, _), usual_ns = (np.sum(list(each.values()), axis=0) for each in (more, theirs))
    # A full launch queue holds the host back too. But then a slow device also takes longer over what is queued.
    expected_ns = usual_ns[1] * excess_ns / max(usual_ns[:2].sum(), 1)
    if more_before_ns <= excess_ns / 2 or more_after_ns > max(expected_ns / 2, excess_ns / 50):
        return "device"
    # A host that reads a result back, as with `.item()`, waits for a slow device and looks slow itself. That is ruled
    # out where a peer's host passes the same code at once, or leaves most of its work queued.
    worst = max(more, key=lambda name: more[name][0])
    before_ns, after_ns, _ = theirs.get(worst, _NO_WORK)
    # Where hosts barely keep ahead, a slow device also works while its host is still queueing.
    on_host_ns = sum(max(0, min(each[:2].sum(), each[2])) for each in more.values())
    return "host" if before_ns < max(more[worst][0] / 10, after_ns) and on_host_ns > 0.75 * excess_ns else None
