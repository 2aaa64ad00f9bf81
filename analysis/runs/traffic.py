"""What one iteration's transfers say about how a job is laid out, where no framework says."""

from __future__ import annotations

import bisect
import collections
import math
from typing import Any, NamedTuple

from rankprof.schema import (
    ALL_GATHER,
    ALL_TO_ALL,
    BACKWARD,
    FORWARD,
    FORWARDS,
    PART,
    RECOMPUTE,
    RING,
    STEP,
    TRANSFER,
    Group,
    Row,
)

# A phase's first iterations all have detail. The last of these shows the job once it has settled.
ITERATIONS_LOOKED_AT = 4
_REDUCTIONS = ("all_reduce", "reduce_scatter")
_MOST_PEERS = 64


class GroupUse(NamedTuple):
    """What a rank did in one process group, apart from attention."""

    size: int
    reduced_in_forward_bytes: int
    reduced_in_backward_bytes: int
    reduced_after_backward_bytes: int
    gathers_in_forward: bool
    swaps_in_forward: bool  # all-to-all


class Traffic(NamedTuple):
    """The fact `traffic` holds one, as an object. Peers are global ranks."""

    attention_peers: list[int]  # in passes of attention; a group's first rank stands for all of it
    peers_in_forward: list[int]  # of other sends and receives, inside a model's call
    peers_elsewhere: list[int]
    trains: bool  # the iteration has a forward and a backward
    groups: list[GroupUse]


def traffic_in(rows: list[Row]) -> Traffic:
    parts = sorted((row.host_start_ns, row.host_ns or 0, row.name) for row in rows if row.kind == PART)
    starts = [start_ns for start_ns, _, _ in parts]
    backward_ns = min((start_ns for start_ns, _, name in parts if name == BACKWARD), default=math.inf)
    attention: set[int] = set()
    peers: dict[bool, set[int]] = {True: set(), False: set()}  # by whether they were met in forward
    uses: dict[str, collections.Counter[tuple[str, str]]] = collections.defaultdict(collections.Counter)
    groups: dict[str, Group] = {}
    for row in rows:
        if row.kind != TRANSFER or row.group is None or len(row.group.ranks) < 2:
            continue
        index = bisect.bisect_right(starts, row.host_start_ns) - 1
        part = parts[index][2] if index >= 0 and row.host_start_ns <= starts[index] + parts[index][1] else ""
        part = FORWARD if part in FORWARDS else part
        in_pass = row.parent is not None and rows[row.parent].kind in (STEP, RING)
        if in_pass and (row.peer is not None or row.name in (ALL_GATHER, ALL_TO_ALL)):
            attention.add(row.group.ranks[0] if row.peer is None else row.peer)
        elif row.peer is not None:
            peers[part == FORWARD].add(row.peer)
        elif part != RECOMPUTE and not in_pass:
            groups[row.group.name] = row.group
            kind = "reduction" if row.name in _REDUCTIONS else row.name
            when = part if part in (FORWARD, BACKWARD) else "after" if row.host_start_ns > backward_ns else "before"
            uses[row.group.name][kind, when] += row.size_bytes or 0
    group_uses = [
        GroupUse(
            len(groups[name].ranks),
            reduced_in_forward_bytes=use["reduction", FORWARD],
            reduced_in_backward_bytes=use["reduction", BACKWARD],
            reduced_after_backward_bytes=use["reduction", "after"],
            gathers_in_forward=(ALL_GATHER, FORWARD) in use,
            swaps_in_forward=(ALL_TO_ALL, FORWARD) in use,
        )
        for name, use in uses.items()
    ]
    listed = (sorted(each)[:_MOST_PEERS] for each in (attention, peers[True] - attention, peers[False] - attention))
    trains = {FORWARD, BACKWARD} <= {name for _, _, name in parts}
    return Traffic._make([*listed, trains, group_uses])


def traffic_from(fact: dict[str, Any]) -> Traffic | None:
    """None if the fact is damaged."""
    try:
        peers = ([int(peer) for peer in fact[name]] for name in Traffic._fields[:3])
        groups = [GroupUse._make(map(int, use[: len(GroupUse._fields)])) for use in fact["groups"]]
        return Traffic._make([*peers, bool(fact["trains"]), groups])
    except (LookupError, TypeError, ValueError):
        return None
