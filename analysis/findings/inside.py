"""Looks inside a slow rank: which span or module holds its excess, and whether its host or its device sets the pace."""

from __future__ import annotations

import collections
import statistics
from typing import NamedTuple

from rankprof.analysis.communication import waits_of
from rankprof.analysis.intervals import Coverage
from rankprof.analysis.record import Record
from rankprof.analysis.series import Series
from rankprof.schema import BACKWARD, FORWARD, PART, SPAN, Iteration, Row

_MOST_ITERATIONS = 9
_QUEUEING, _QUEUED = ("", "queueing"), ("", "queued")


class Inside(NamedTuple):
    name: str | None
    held_up_by: str | None


def look_inside(series: Series, position: int, peer: int, numbers: list[int], excess_ns: float) -> Inside:
    numbers = numbers[:: len(numbers) // _MOST_ITERATIONS + 1]
    record = series.records[position]
    own, theirs = (_medians(series.records[each], series.phase, numbers) for each in (position, peer))
    more = {key: ns - theirs.get(key, 0) for key, ns in own.items()}
    narrowest = min((key for key in more if key[0] and more[key] > 0.6 * excess_ns), key=own.__getitem__, default=None)
    held_up_by = None
    if _QUEUED in own and _QUEUED in theirs and record.device != "cpu":
        # A full launch queue holds the host back too. But then a slow device also takes longer over what is queued.
        slower = excess_ns / max(theirs[_QUEUEING] + theirs[_QUEUED], 1)
        queue_is_slow = more[_QUEUED] > max(theirs[_QUEUED] * slower / 2, excess_ns / 50)
        held_up_by = "host" if more[_QUEUEING] > excess_ns / 2 and not queue_is_slow else "device"
    return Inside(None if narrowest is None else " ".join(narrowest), held_up_by)


def _medians(record: Record, phase: str, numbers: list[int]) -> dict[tuple[str, str], float]:
    every = []
    for iteration, detail in record.details(phase, numbers):
        waited = Coverage(row for row in waits_of(detail) if row.device_ns is not None)
        totals: collections.Counter[tuple[str, str]] = collections.Counter()
        for row in detail.rows:
            if row.kind in (SPAN, FORWARD, BACKWARD) and row.device_start_ns is not None and row.device_ns is not None:
                waited_ns = waited.within_ns(row.device_start_ns, row.device_start_ns + row.device_ns)
                key = ("span", row.name) if row.kind == SPAN else (f"the {row.kind} of module", row.name)
                totals[key] += row.device_ns - waited_ns
        if (edges := _edges(iteration, detail.rows)) is not None:
            totals[_QUEUEING], totals[_QUEUED] = _pace(edges, waited)
        every.append(totals)
    return {key: statistics.median(totals[key] for totals in every) for key in {key for each in every for key in each}}


def _edges(iteration: Iteration, rows: list[Row]) -> list[tuple[int, int]] | None:
    """Where parts begin and end, on the host and on the device."""
    edges = [(0, 0), (iteration.host_ns, iteration.device_ns or 0)]
    for row in rows:
        if row.kind == PART:
            if row.host_ns is None or row.device_start_ns is None or row.device_ns is None:
                return None
            edges.append((row.host_start_ns, row.device_start_ns))
            edges.append((row.host_start_ns + row.host_ns, row.device_start_ns + row.device_ns))
    return sorted(edges)


def _pace(edges: list[tuple[int, int]], waited: Coverage) -> tuple[int, int]:
    """The work during which the host still had more to queue, and the work that was queued at the ends of parts."""
    least_lag_ns = min(device_ns - host_ns for host_ns, device_ns in edges)
    queueing_ns = queued_ns = 0
    for (_, start_ns), (host_ns, end_ns) in zip(edges, edges[1:]):
        left_ns = min(max(host_ns + least_lag_ns, start_ns), end_ns)  # where the device was as the host left the part
        queueing_ns += left_ns - start_ns - waited.within_ns(start_ns, left_ns)
        queued_ns += end_ns - left_ns - waited.within_ns(left_ns, end_ns)
    return queueing_ns, queued_ns
