"""Finds the steps of a pass in the order of its transfers and waits.

An exchange is a send with its receive. Exchanges of keys and values on one route, with no wait for that route between
them, are a round. A step ends when a round has arrived and, in backward, the step's gradient has been sent on.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

from rankprof.hooks.comms.work import PendingWork
from rankprof.hooks.timing.marks import Interval, Mark


class CommEvent(NamedTuple):
    """A call that issues transfers or waits for them, or a library's own sign that a step has ended."""

    start: Mark
    end: Mark
    rows: list[Interval]
    issue: PendingWork | None
    site: Hashable = None  # where in the code it was issued; None for a wait


class Round:
    def __init__(self, payload: str, route: Hashable, position: int) -> None:
        self.payload, self.route = payload, route
        self.issues: list[PendingWork] = []
        self.first = self.last_issue = position
        self.last_wait: int | None = None


class Exchange(NamedTuple):
    positions: list[int]
    site: Hashable
    route: frozenset[object]  # the group and peer of each send


def _directed(issue: PendingWork, way: str) -> list[Interval]:
    return [row for row in issue.rows if row.name in (way, f"permute_{way}")]


def exchanges(comm_events: list[CommEvent]) -> list[Exchange]:
    """Pairs sends with receives. A pipeline's lone sends and receives make no exchange."""
    found: list[Exchange] = []
    positions: list[int] = []
    sends: list[Interval] = []
    receives: list[Interval] = []
    for position, comm_event in enumerate(comm_events):
        if comm_event.issue is None or comm_event.site is None:
            continue
        out, back = _directed(comm_event.issue, "send"), _directed(comm_event.issue, "recv")
        if out or back:
            positions.append(position)
            sends += out
            receives += back
        if sends and len(sends) == len(receives):
            route = frozenset((row.extra["group"], row.extra["peer"]) for row in sends if row.extra)
            found.append(Exchange(positions, comm_events[positions[0]].site, route))
            positions, sends, receives = [], [], []
    return found


def gathers(comm_events: list[CommEvent]) -> list[Exchange]:
    return _collectives(comm_events, "all_gather")


def scatters(comm_events: list[CommEvent]) -> list[Exchange]:
    return _collectives(comm_events, "reduce_scatter")


def swaps(comm_events: list[CommEvent]) -> list[int]:
    """The positions of the all-to-alls."""
    return [each.positions[0] for each in _collectives(comm_events, "all_to_all")]


def _collectives(comm_events: list[CommEvent], name: str) -> list[Exchange]:
    return [
        Exchange([position], comm_event.site, frozenset([name]))
        for position, comm_event in enumerate(comm_events)
        if comm_event.issue is not None and comm_event.site is not None and comm_event.issue.rows[0].name == name
    ]


def rounds(comm_events: list[CommEvent], found: list[Exchange], payload: str) -> list[Round]:
    first_waits: dict[int, int] = {}
    for position, comm_event in enumerate(comm_events):
        if comm_event.issue is not None and comm_event.site is None:
            first_waits.setdefault(id(comm_event.issue), position)
    result: list[Round] = []
    latest: dict[Hashable, Round] = {}
    for positions, _, route in found:
        issues = [issue for position in positions if (issue := comm_events[position].issue) is not None]
        joined = latest.get(route)
        if joined is None or _is_over(joined, comm_events, first_waits, positions[0]):
            joined = latest[route] = Round(payload, route, positions[0])
            result.append(joined)
        joined.issues += issues
        joined.last_issue = positions[-1]
        waits = [first_waits[id(issue)] for issue in joined.issues if id(issue) in first_waits]
        joined.last_wait = max(waits, default=None)
    return result


def ring_rounds(comm_events: list[CommEvent], found: list[Exchange], payload: str) -> list[Round]:
    """A loop may send its keys and wait, and then its values. Such lines take turns, and together make one round."""
    separate = rounds(comm_events, found, payload)
    sites = [comm_events[each.first].site for each in separate]
    period, group = len(set(sites)), separate[0].issues[0].group if separate else None
    size = 0 if group is None else len(group.group.ranks)
    take_turns = period > 1 and sites == sites[:period] * (len(sites) // period)
    too_many = size == 2 or (len(sites) > period and len(sites) not in (size - 1, size))
    if not (take_turns and too_many and len({each.route for each in separate}) == 1):
        return separate
    for number, each in enumerate(separate):
        if joined := number % period and separate[number - number % period]:
            joined.issues += each.issues
            joined.last_issue, joined.last_wait = each.last_issue, each.last_wait
    return separate[::period]


def _is_over(earlier: Round, comm_events: list[CommEvent], first_waits: dict[int, int], position: int) -> bool:
    if earlier.issues[0].synchronous:  # each has a wait of its own, so they are one round until a site comes again
        return any(
            comm_event.site == comm_events[position].site for comm_event in comm_events[earlier.first : position]
        )
    return any(first_waits.get(id(issue), position) < position for issue in earlier.issues)


def ring_boundaries(kv: list[Round], gradients: list[Round], least: int) -> list[int]:
    """The positions of the events that end steps. A backward that kept its keys still has `least` of them."""
    arrivals = sorted(each.last_issue if each.last_wait is None else each.last_wait for each in kv)
    sent = [each.last_issue for each in gradients]
    count = max(len(arrivals), min(least, len(sent)))
    return sorted({max(arrivals[number : number + 1] + sent[number : number + 1]) for number in range(count)})


def gather_boundaries(comm_events: list[CommEvent], kv: list[Round]) -> list[int]:
    """Each gather feeds one computation, so a step begins where the job turns to wait for the next."""
    starts = [
        next(
            (
                at
                for at, comm_event in enumerate(comm_events)
                if comm_event.issue in each.issues and comm_event.site is None
            ),
            None,
        )
        for each in kv[1:]
    ]
    return [start for start in starts if start is not None]
