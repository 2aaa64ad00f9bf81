"""How fast a host can queue its work. A device cannot go faster than that, however much of its waiting is removed.

A host also stops in a launch while its device's queue is full, and that looks like work. So its pace is taken only from
stretches in which its lead over the device keeps growing, since the queue cannot have been full in those.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rankprof.analysis.arrays import Array
from rankprof.analysis.tables.iterations import Iterations
from rankprof.schema import Iteration

_IN_STEP = 0.05  # of an iteration. A host whose lead changes by less has waited for its device in it
_LEAST_LEAD = 0.05  # of an iteration
_SMALL_LEAD = 0.25  # of the stretch's largest. A lead that falls to this ends the stretch
_FEWEST_CHUNKS, _MOST_CHUNKS = 6, 12  # into which a stretch's waits are cut
_LEAST_GROWTH = 1 / 3  # each chunk must add this much of its even share to the lead
_NEARLY_FULL = 0.9  # of the largest lead, which may be all that the queue holds
_SHORTEST_QUEUE_NS = 8e6  # in less time, no host launches the thousand kernels that fill a queue
_EARLY_SHARE = 0.25
_MOST_BOUNDS = 8  # in a stretch
_LEAST_GAIN = 0.25  # iterations, that a host must gain on its device while its queue has room
_WINDOW = 3  # iterations, over which the growth of a lead is judged
_ITERATIONS_READ = 1000  # a queue that fills up does so early


class Mark(NamedTuple):
    """When the device reached an event, and when the host queued it. Each counts from its own start."""

    device_ns: int
    host_ns: int
    is_wait: bool


class Bound(NamedTuple):
    """The device cannot reach one moment sooner than `ns` after an earlier one, at which its queue was empty."""

    empty_at_ns: int
    at_ns: int
    ns: int


def bounds_of(marks: list[Mark], iteration: Iteration) -> Iterator[Bound]:
    """For an iteration in which the host waits for its device. The marks are in the device's order."""
    length_ns = iteration.device_ns or 0
    if len(marks) < _FEWEST_CHUNKS:
        return
    leads_ns = np.array([mark.device_ns - mark.host_ns for mark in marks])
    leads_ns -= leads_ns.min()
    if abs(length_ns - iteration.host_ns) > max(_IN_STEP * length_ns, _SMALL_LEAD * leads_ns.max()):
        return
    # A wait for the device takes the whole lead at once. Without one, even the least lead may be a full queue.
    if (leads_ns - np.roll(leads_ns, -1)).max() < (1 - _SMALL_LEAD) * leads_ns.max():
        return
    for first, last in _stretches(leads_ns, _LEAST_LEAD * length_ns):
        start = marks[first]
        if (end := _end_of_growth(marks, leads_ns, first, last)) is not None:
            for at in range(end, first, -(1 + (end - first) // _MOST_BOUNDS)):
                yield Bound(start.device_ns, marks[at].device_ns, marks[at].host_ns - start.host_ns - leads_ns[first])


def _end_of_growth(marks: list[Mark], leads_ns: Array, first: int, last: int) -> int | None:
    """The lead is counted in waits, since a queue holds so many launches, however long each of them runs."""
    waits = [at for at in range(first, last + 1) if marks[at].is_wait]
    if len(waits) < _FEWEST_CHUNKS:
        return None
    passed_ns, counts = np.array([marks[at].device_ns for at in (first, *waits)]), np.arange(len(waits) + 1)
    queued = counts[1:] - np.interp(passed_ns[1:] - leads_ns[waits], passed_ns, counts)
    if _keeps_growing(queued):
        return last
    count = int(np.argmax(queued > _NEARLY_FULL * queued.max()))
    return waits[count - 1] if _keeps_growing(queued[:count]) else None


def may_fill_its_queue(marks: list[Mark]) -> bool:
    """Whether the host gains much on its device early on, and little after that."""
    leads_ns = np.array([mark.device_ns - mark.host_ns for mark in marks if mark.is_wait][1:])
    if len(leads_ns) < _FEWEST_CHUNKS or (gain_ns := leads_ns.max() - leads_ns[0]) < _SHORTEST_QUEUE_NS:
        return False
    return bool(np.argmax(leads_ns - leads_ns[0] > gain_ns / 2) < _EARLY_SHARE * len(leads_ns))


def _stretches(leads_ns: Array, least_ns: float) -> Iterator[tuple[int, int]]:
    """Each goes from the last mark with next to no lead to the last one before the host loses its lead again."""
    first, most_ns = None, 0
    for at, lead_ns in enumerate([*leads_ns.tolist(), 0]):
        if first is not None and most_ns > least_ns and lead_ns < _SMALL_LEAD * most_ns:
            yield first, at - 1
            first, most_ns = None, 0
        if most_ns <= least_ns and lead_ns < _SMALL_LEAD * least_ns:
            first, most_ns = at, 0
        most_ns = max(most_ns, lead_ns) if first is not None else 0


def _keeps_growing(leads: Array) -> bool:
    """With a full queue, the lead stays level."""
    if len(leads) < _FEWEST_CHUNKS:
        return False
    chunks = np.array_split(leads, min(max(len(leads) // 2, _FEWEST_CHUNKS), _MOST_CHUNKS))
    levels = np.array([chunk.mean() for chunk in chunks])
    grows = np.diff(levels) > _LEAST_GROWTH * levels[-1] / len(chunks)
    return bool((grows | (levels[1:] < _SMALL_LEAD * levels[-1])).all())


def free_pace_ns(table: Iterations, numbers: Array) -> float | None:
    """The host's mean time for those of these iterations in which it draws whole iterations ahead of its device."""
    first, last = table.numbers.searchsorted(numbers[[0, -1]]).tolist()
    table = table.take(slice(max(0, first - _ITERATIONS_READ), min(last + 1, first + _ITERATIONS_READ)))
    begun_ns, places = table["at_us"] * 1000, np.arange(len(table) + 1)
    ended_ns = _in_a_row(begun_ns, table["host_ns"])
    done_ns = _in_a_row(begun_ns, np.nan_to_num(table["device_ns"]))
    leads = places[1:] - np.interp(ended_ns, np.append(begun_ns[0], done_ns), places)  # in iterations
    if not leads.max() >= 1:
        return None
    is_free = _is_drawing_ahead(leads.tolist()) & np.isin(table.numbers, numbers)
    # The lead may also stay level for a while on its way up: DDP waits for the device in its first ten iterations.
    steps = np.diff(leads, prepend=leads[0]) * is_free
    growth = np.convolve(steps, np.ones(_WINDOW))[_WINDOW // 2 :][: len(leads)] * is_free
    if steps.sum() < _LEAST_GAIN:
        return None
    # The first and the last of them may hold a wait, which counts for much among a few.
    times_ns = table["host_ns"][growth > growth.max() / 2]
    return float(times_ns.mean() if len(times_ns) > 2 * _WINDOW else times_ns.min())


def _in_a_row(earliest_ns: Array, lengths_ns: Array) -> Array:
    """When each of these ends, if it begins at its earliest, or else once the one before it has ended."""
    sums_ns = lengths_ns.cumsum()
    ends_ns: Array = sums_ns + np.maximum.accumulate(earliest_ns + lengths_ns - sums_ns)
    return ends_ns


def _is_drawing_ahead(leads: list[float]) -> Array:
    """The lead must rise by an iteration before it falls by half of one. Near its top, the queue may be full."""
    is_free, first, most = np.zeros(len(leads), bool), 0, leads[0]
    for at, lead in enumerate([*leads, -np.inf]):
        if lead < most - 0.5:
            if most - leads[first] >= 1:
                end = next(each for each in range(first, at) if leads[each] > most - 0.5)
                is_free[first + 1 : end] = True
            first, most = at, lead
        elif lead <= leads[first] and most - leads[first] < 1:
            first, most = at, lead
        most = max(most, lead)
    return is_free
