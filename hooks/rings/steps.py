"""Finds the steps of a pass in the order of its transfers and waits.

An exchange is a send with its receive. Exchanges of keys and values on one route, with no wait for that route between
them, are a round. A step ends when a round has arrived and, in backward, the step's gradient has been sent on.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

from rankprof.hooks.comms.issue import Issue
from rankprof.hooks.marks import Interval, Mark


class Moment(NamedTuple):
    """A call that issues or waits, or with no issue, a library's own sign that a step has ended."""

    start: Mark
    end: Mark
    rows: list[Interval]
    issue: Issue | None
    site: Hashable = None  # where in the code it was issued; None for a wait


class Round:
    def __init__(self, payload: str, route: Hashable, position: int) -> None:
        self.payload, self.route = payload, route
        self.issues: list[Issue] = []
        self.first = self.last_issue = position
        self.last_wait: int | None = None


class Exchange(NamedTuple):
    positions: list[int]
    site: Hashable
    route: frozenset[object]  # the group and peer of each send


def _directed(issue: Issue, way: str) -> list[Interval]:
    return [row for row in issue.rows if row.name in (way, f"permute_{way}")]


def exchanges(moments: list[Moment]) -> list[Exchange]:
    """A pipeline's lone sends and receives make none."""
    found: list[Exchange] = []
    positions: list[int] = []
    sends: list[Interval] = []
    receives: list[Interval] = []
    for position, moment in enumerate(moments):
        if moment.issue is None or moment.site is None:
            continue
        out, back = _directed(moment.issue, "send"), _directed(moment.issue, "recv")
        if out or back:
            positions.append(position)
            sends += out
            receives += back
        if sends and len(sends) == len(receives):
            route = frozenset((row.extra["group"], row.extra["peer"]) for row in sends if row.extra)
            found.append(Exchange(positions, moments[positions[0]].site, route))
            positions, sends, receives = [], [], []
    return found


def gathers(moments: list[Moment]) -> list[Exchange]:
    return _collectives(moments, "all_gather")


def scatters(moments: list[Moment]) -> list[Exchange]:
    return _collectives(moments, "reduce_scatter")


def swaps(moments: list[Moment]) -> list[int]:
    """The positions of the all-to-alls."""
    return [each.positions[0] for each in _collectives(moments, "all_to_all")]


def _collectives(moments: list[Moment], name: str) -> list[Exchange]:
    return [
        Exchange([position], moment.site, frozenset([name]))
        for position, moment in enumerate(moments)
        if moment.issue is not None and moment.site is not None and moment.issue.rows[0].name == name
    ]


def rounds(moments: list[Moment], found: list[Exchange], payload: str) -> list[Round]:
    first_waits: dict[int, int] = {}
    for position, moment in enumerate(moments):
        if moment.issue is not None and moment.site is None:
            first_waits.setdefault(id(moment.issue), position)
    result: list[Round] = []
    latest: dict[Hashable, Round] = {}
    for positions, _, route in found:
        issues = [issue for position in positions if (issue := moments[position].issue) is not None]
        joined = latest.get(route)
        if joined is None or _is_over(joined, moments, first_waits, positions[0]):
            joined = latest[route] = Round(payload, route, positions[0])
            result.append(joined)
        joined.issues += issues
        joined.last_issue = positions[-1]
        waits = [first_waits[id(issue)] for issue in joined.issues if id(issue) in first_waits]
        joined.last_wait = max(waits, default=None)
    return result


def _is_over(earlier: Round, moments: list[Moment], first_waits: dict[int, int], position: int) -> bool:
    if earlier.issues[0].synchronous:  # each has a wait of its own, so they are one round until a site comes again
        return any(moment.site == moments[position].site for moment in moments[earlier.first : position])
    return any(first_waits.get(id(issue), position) < position for issue in earlier.issues)


def ring_boundaries(kv: list[Round], gradients: list[Round], least: int) -> list[int]:
    """The positions of the moments that end steps. A backward that kept its keys still has `least` of them."""
    arrivals = sorted(each.last_issue if each.last_wait is None else each.last_wait for each in kv)
    sent = [each.last_issue for each in gradients]
    count = max(len(arrivals), min(least, len(sent)))
    return sorted({max(arrivals[number : number + 1] + sent[number : number + 1]) for number in range(count)})


def gather_boundaries(moments: list[Moment], kv: list[Round]) -> list[int]:
    """Each gather feeds one computation, so a step begins where the job turns to wait for the next."""
    starts = [
        next((at for at, moment in enumerate(moments) if moment.issue in each.issues and moment.site is None), None)
        for each in kv[1:]
    ]
    return [start for start in starts if start is not None]
