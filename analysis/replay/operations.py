"""Joins the ranks' ends of each transfer in one iteration, and finds how long it was on the wire."""

from __future__ import annotations

import collections
from collections.abc import Hashable
from typing import NamedTuple

from rankprof.analysis.replay.alignment import Clocks, End, align
from rankprof.analysis.replay.tracks import Track
from rankprof.analysis.tables.transfers import match_key
from rankprof.schema import RECV, SEND

# At these, one end can be over before another has begun.
_ONE_WAY = (SEND, "broadcast", "reduce", "gather", "scatter")
_EAGER_NS = 2_000_000
_BUFFERED_NS = 500_000


class Operation(NamedTuple):
    name: str
    ends: list[End]  # it starts when all these have posted it
    wire_ns: int  # an upper bound, unless it is `seen`
    seen: bool  # some end saw it finish, or its length follows from one that did
    size_bytes: int | None
    payload: str | None
    link: tuple[int, int] | None  # sender and receiver
    blurred: bool  # it has its batch's time, since no aligned clocks tell it from the other members


def matched(tracks: list[Track]) -> list[list[End]]:
    found: dict[Hashable, list[End]] = collections.defaultdict(list)
    for track in tracks:
        for post in track.posts:
            found[match_key(track.rank, post.row)].append(End(track.rank, post))
    return list(found.values())


def operations_of(tracks: list[Track], clock_of: dict[int, tuple[str, int]]) -> list[Operation]:
    """Also tells each post the position of the operation that ends it."""
    matches = matched(tracks)
    clocks = align(tracks, matches, clock_of)
    operations: list[Operation] = []
    for ends in matches:
        early = _eager(ends, clocks)
        rest = [end for end in ends if end not in early] if early else ends
        buffered = _buffered(rest, clocks)
        rest = [end for end in rest if end not in buffered] if buffered else rest
        for own, needed in (*(([end], [end]) for end in early), *(([end], ends) for end in buffered), (rest, ends)):
            for end in own:
                end.post.operation = len(operations)
            operations.append(_operation(own, needed, clocks))
    return [_unless_held_up(each, operations, clocks) for each in operations]


def _unless_held_up(operation: Operation, operations: list[Operation], clocks: Clocks) -> Operation:
    """If at both ends a quicker member of the batch was the last to finish, this one's own time did not show."""
    if operation.link is None or any(len(end.post.batch) == 1 for end in operation.ends):
        return operation
    last: list[Operation] = []
    for rank, post in operation.ends:
        for other in (operations[each.operation] for each in post.batch):
            if other.wire_ns < operation.wire_ns and clocks.joined(end.rank for end in (*other.ends, *operation.ends)):
                over_ns = _start_ns(other.ends, clocks) + other.wire_ns - clocks.offset_ns(rank)
                if over_ns > (post.latest_ns or 0) - operation.wire_ns / 20:
                    last.append(other)
                    break
        else:
            return operation
    alike = (each.wire_ns * max(1, (operation.size_bytes or 1) / (each.size_bytes or 1)) for each in last)
    return operation._replace(wire_ns=min(operation.wire_ns, round(max(alike))))


def _start_ns(ends: list[End], clocks: Clocks) -> int:
    return max(end.post.front_ns + clocks.offset_ns(end.rank) for end in ends)


def _buffered(ends: list[End], clocks: Clocks) -> list[End]:
    """A lone send that was over, its data in a buffer, well before that arrived."""
    if len(ends) != 2 or any(len(end.post.batch) > 1 for end in ends) or not clocks.joined(end.rank for end in ends):
        return []
    over = {end.post.row.name: (end.post.end_ns or 0) + clocks.offset_ns(end.rank) for end in ends if end.post.end_ns}
    early = SEND in over and RECV in over and over[RECV] - over[SEND] > _BUFFERED_NS
    return [end for end in ends if early and end.post.row.name == SEND]


def _eager(ends: list[End], clocks: Clocks) -> list[End]:
    if ends[0].post.row.name not in (*_ONE_WAY, RECV) or not clocks.joined(end.rank for end in ends):
        return []
    last_ns = max(end.post.start_ns + clocks.offset_ns(end.rank) for end in ends)
    return [
        end
        for end in ends
        if end.post.row.name != RECV
        and end.post.end_ns is not None
        and last_ns - end.post.end_ns - clocks.offset_ns(end.rank) > max(_EAGER_NS, end.post.end_ns - end.post.start_ns)
    ]


def _operation(own: list[End], needed: list[End], clocks: Clocks) -> Operation:
    """The end at which it took least time came last, and saw the wire alone.

    That fails if every end is part of a batch, which lasts as long as its slowest member, or if the last saw no end.
    It then runs from the last start to the first end, on aligned clocks.
    """
    over = [(end, end.post.latest_ns) for end in own if end.post.latest_ns is not None]
    wire_ns = min((at_ns - end.post.front_ns for end, at_ns in over), default=0)
    unsure = len(own) < len(needed) or any(len(end.post.batch) > 1 or end.post.end_ns is None for end in own)
    if over and unsure and clocks.joined(end.rank for end in needed):
        start_ns = _start_ns(needed, clocks)
        wire_ns = min(wire_ns, min(at_ns + clocks.offset_ns(end.rank) for end, at_ns in over) - start_ns)
    rank, row, link = own[0].rank, own[0].post.row, None
    if row.peer is not None and len(needed) == 2 and (len(own) == 2 or row.name == RECV):
        link = (rank, row.peer) if row.name.endswith(SEND) else (row.peer, rank)
    seen = any(end.post.end_ns is not None for end in own)
    name = row.name.replace(RECV, SEND)
    blurred = all(len(end.post.batch) > 1 for end in own) and not clocks.joined(end.rank for end in needed)
    return Operation(name, needed, max(0, wire_ns), seen, row.size_bytes, row.payload, link, blurred)
