"""Where each rank of a failed job was last seen, and in which operation it was waiting."""

from __future__ import annotations

import collections
import re
from typing import NamedTuple

from rankprof.analysis.runs.blocked import Blocked, blocked_ranks
from rankprof.analysis.runs.rank_status import RankStatus
from rankprof.schema import (
    BACKWARD,
    COLLECTIVE,
    OTHER,
    UNFINISHED,
)

_CALL = re.compile(r"torch/distributed/distributed_c10d\.py:\w+ in ([a-z]\w*)$")
STORE_ERROR = re.compile(r"DistStoreError|RuntimeError: (Socket|Wait) [Tt]imeout")


class Place(NamedTuple):
    phase: str | None
    iteration: int | None
    exact: bool  # otherwise it is where the rank was last seen
    part: str | None
    spans: list[str]


class Waiters(NamedTuple):
    ranks: list[int]
    operation: str | None
    group: str | None
    sequence: int | None


def seen_in(one: RankStatus) -> tuple[str, int] | None:
    position, last = one.position, one.record.last
    if position is not None and position.phase is not None and position.number is not None:
        return position.phase, position.number
    return None if last is None else (last.phase, last.number + (not last.flags & UNFINISHED))


def place_of(one: RankStatus, others: list[RankStatus], exact: bool) -> Place | None:
    seen, position, last = seen_in(one), one.position, one.record.last
    if seen is None:
        return None
    if exact and position is not None:
        between = position.number is None and (last is None or not last.flags & UNFINISHED)
        between |= position.data_ended and position.part == OTHER and position.batches == position.number != 0
        return Place(seen[0], seen[1] - between, True, None if between else position.part, position.open)
    # A killed rank loses its last lines, but those that waited for it got no further than it did.
    waiting = [each for other in others if other.position and (each := seen_in(other)) and each[0] == seen[0]]
    if waiting and min(waiting) > seen:
        return Place(*min(waiting), False, None, [])
    return Place(*seen, False, None if position is None else position.part, [] if position is None else position.open)


def last_collective(one: RankStatus) -> str | None:
    """Known only if the rank has one group, since groups keep no order between them."""
    operations = () if one.position is None else one.position.operations
    names = {each.latest[-1] for each in operations if each.kind == COLLECTIVE and each.latest}
    return names.pop() if len(names) == 1 else None


def _operation_seen(one: RankStatus, waiting: bool) -> str | None:
    if STORE_ERROR.match(one.error or ""):
        return "the job's store"
    call = next((found[1] for frame in one.stack if (found := _CALL.search(frame))), None)
    if call is not None or not waiting:
        return call
    return last_collective(one) or (BACKWARD if any(frame.endswith(" in backward") for frame in one.stack) else None)


def all_in(every: list[RankStatus], waiting: bool) -> list[Waiters]:
    grouped = collections.defaultdict(list)
    for one in every:
        grouped[_operation_seen(one, waiting)].append(one.rank)
    return [Waiters(ranks, operation, None, None) for operation, ranks in grouped.items()]


def waiters_among(every: list[RankStatus], others: list[RankStatus], counts_are_fresh: bool) -> list[Waiters]:
    waiting = {one.rank for one in others}
    first: dict[int, Blocked] = {}
    for each in blocked_ranks(every) if counts_are_fresh else ():
        if each.rank in waiting and (each.rank not in first or each.on[0] not in waiting):
            first[each.rank] = each
    grouped = collections.defaultdict(list)
    for rank, each in sorted(first.items(), key=lambda pair: (pair[1].on[0] in waiting, pair[0])):
        grouped[each.operation, each.group, each.sequence].append(rank)
    known = [Waiters(ranks, *operation) for operation, ranks in grouped.items()]
    return known + all_in([one for one in others if one.rank not in first], True)
