"""Who is waiting for whom, from the operations that each rank has issued."""

from __future__ import annotations

import collections
from collections.abc import Hashable
from typing import NamedTuple

from rankprof.analysis.runs.rank_status import RankStatus
from rankprof.schema import COLLECTIVE, RECV, SEND, Issued


class Blocked(NamedTuple):
    """A rank has issued an operation that others have not."""

    rank: int
    operation: str
    group: str
    sequence: int
    on: tuple[int, ...]


def blocked_ranks(ranks: list[RankStatus]) -> list[Blocked]:
    """Ranks differ in how much they issue, so counts are compared in each group, and for each pair of ends."""
    known = {one.rank: one.position.operations for one in ranks if one.position is not None}
    counts: dict[Hashable, dict[int, Issued]] = collections.defaultdict(dict)
    for rank, operations in known.items():
        for each in operations:
            ends = None if each.kind == COLLECTIVE else (rank, each.peer) if each.kind == SEND else (each.peer, rank)
            if ends is None or each.peer is not None:
                counts[each.group.name, each.group.ranks[:1], ends][rank] = each
    blocked = []
    for issued in counts.values():
        rank, one = next(iter(issued.items()))
        members = one.group.ranks if one.peer is None else (rank, one.peer)
        totals = {member: issued[member].total if member in issued else 0 for member in members if member in known}
        least = min(totals.values(), default=0)
        behind = tuple(member for member, total in totals.items() if total == least)
        blocked += [
            Blocked(member, _name(each, least), each.group.name, least, behind)
            for member, each in issued.items()
            if each.total > least
        ]
    return blocked


def _name(issued: Issued, sequence: int) -> str:
    if issued.kind in (SEND, RECV):
        return issued.kind
    back = issued.total - sequence
    return issued.latest[-back] if back <= len(issued.latest) else "a collective"


def _awaited(blocked: list[Blocked]) -> set[int]:
    """Thousands of ranks may share one tuple, so each tuple is read once."""
    return {rank for behind in {id(each.on): each.on for each in blocked}.values() for rank in behind}


def holding_up(ranks: list[RankStatus], blocked: list[Blocked]) -> list[RankStatus]:
    """Those that are waited for and wait for nobody. If all wait for each other, those that have issued least."""
    awaited = _awaited(blocked)
    waiting = {each.rank for each in blocked}
    free = [one for one in ranks if one.rank in awaited and one.rank not in waiting]
    totals = {one.rank: sum(each.total for each in one.position.operations) for one in ranks if one.position}
    least = min((totals[rank] for rank in awaited), default=None)
    behind = [one for one in ranks if one.rank in awaited and totals[one.rank] == least]
    # If they have issued as many, the job's own work is in the group that has had most operations.
    most = max((each.sequence for each in blocked), default=0)
    busiest = _awaited([each for each in blocked if each.sequence == most])
    return free or [one for one in behind if one.rank in busiest] or behind


def wait_for_each_other(named: set[int], blocked: list[Blocked]) -> bool:
    own = [each for each in blocked if each.rank in named]
    return len(named) > 1 and named == {each.rank for each in own} and named <= _awaited(own)
