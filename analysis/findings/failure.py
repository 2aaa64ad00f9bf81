"""Post-mortems: which rank stopped first, where, and who was waiting for it."""

from __future__ import annotations

import collections
import re
from collections.abc import Iterator
from typing import NamedTuple

from rankprof.analysis.findings.case import Finding
from rankprof.analysis.findings.waiting import Blocked, blocked_ranks, holding_up
from rankprof.analysis.memory import picture_of
from rankprof.analysis.rank_status import ALIVE, CUT_OFF, VANISHED, Fate
from rankprof.analysis.run import Run
from rankprof.schema import BACKWARD, COLLECTIVE, CRASHED, FINISHED, OUT_OF_MEMORY, UNFINISHED, MemorySnapshot

_SILENT_NS = 10 * 10**9  # longer than the others
_CALL = re.compile(r"torch/distributed/distributed_c10d\.py:\w+ in ([a-z]\w*)$")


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


class Failure(NamedTuple):
    how: str  # a kind of fate, or `silent`
    first: int | None  # the rank that the rest describes
    place: Place | None
    last_collective: str | None
    waiters: list[Waiters]
    stack: list[str]
    error: str | None
    host: str | None  # if the ranks are all those of one host
    stalled_ns: int | None
    threshold_ns: int | None
    memory: MemorySnapshot | None
    unheard: list[int]  # ranks with no record


def find(run: Run) -> Iterator[Finding]:
    outcome = run.outcome
    fates = outcome.fates
    if outcome.stalled_ns is None and outcome.status not in (CRASHED, OUT_OF_MEMORY):
        return
    if outcome.first and outcome.stalled_ns is None:
        kind, culprits = OUT_OF_MEMORY if outcome.status == OUT_OF_MEMORY else "crash", outcome.first
        culprits = sorted(culprits, key=lambda fate: -fate.silent_ns)
        if len(culprits) == len(fates) > 1 and culprits[0].kind == VANISHED:
            culprits = []
    else:
        latest_ns = min(fate.silent_ns for fate in fates)
        silent = [fate for fate in fates if fate.kind != FINISHED and fate.silent_ns > latest_ns + _SILENT_NS]
        silent = [fate for fate in silent if fate.position is None or fate.position.idle_ns < _SILENT_NS]
        culprits = silent or holding_up(fates, blocked_ranks(fates)) or fates[: int(run.world_size == 1)]
        timed_out = any(re.search("[Tt]ime(d )?out", fate.error or "") for fate in fates if fate.kind == CUT_OFF)
        kind = "hang" if outcome.stalled_ns is not None or timed_out else "crash"
    yield Finding(kind, sorted(fate.rank for fate in culprits), None, _evidence(run, culprits))


def _evidence(run: Run, culprits: list[Fate]) -> Failure:
    outcome, ranks = run.outcome, {fate.rank for fate in culprits}
    one = (culprits or [fate for fate in outcome.fates if fate.kind != FINISHED])[0]
    others = [fate for fate in outcome.fates if fate.rank not in ranks and fate.kind != FINISHED]
    hosts = {fate.record.header.host for fate in culprits}
    whole_host = (
        len(culprits) > 1
        and len(hosts) == 1
        and others
        and all(fate.record.header.host not in hosts for fate in others)
    )
    silent = one.kind == ALIVE and one.silent_ns > min(fate.silent_ns for fate in outcome.fates) + _SILENT_NS
    exact = one.position is not None and not silent and (one.record.end is not None or one.position.idle_ns > 10**9)
    return Failure(
        how="silent" if silent else one.kind,
        first=one.rank,
        place=_place(one, others, exact and one.kind != VANISHED),
        last_collective=_last_collective(one),
        waiters=_waiters(outcome.fates, others, exact and one.kind != VANISHED) if culprits else _all_in(others, False),
        stack=list(one.stack),
        error=one.error,
        host=min(hosts) if whole_host else None,
        stalled_ns=outcome.stalled_ns,
        threshold_ns=outcome.threshold_ns,
        memory=picture_of(one.record, OUT_OF_MEMORY) if one.kind == OUT_OF_MEMORY else None,
        unheard=run.missing_ranks,
    )


def _seen_in(fate: Fate) -> tuple[str, int] | None:
    position, last = fate.position, fate.record.summaries.last
    if position is not None and position.phase is not None and position.number is not None:
        return position.phase, position.number
    return None if last is None else (last.phase, last.number + (not last.flags & UNFINISHED))


def _place(fate: Fate, others: list[Fate], exact: bool) -> Place | None:
    seen, position, last = _seen_in(fate), fate.position, fate.record.summaries.last
    if seen is None:
        return None
    if exact and position is not None:
        between = position.number is None and (last is None or not last.flags & UNFINISHED)
        return Place(seen[0], seen[1] - between, True, None if between else position.part, position.open)
    # A killed rank loses its last lines, but those that waited for it got no further than it did.
    waiting = [each for other in others if other.position and (each := _seen_in(other)) and each[0] == seen[0]]
    if waiting and min(waiting) > seen:
        return Place(*min(waiting), False, None, [])
    return Place(*seen, False, None if position is None else position.part, [] if position is None else position.open)


def _last_collective(fate: Fate) -> str | None:
    """Known only if the rank has one group, since groups keep no order between them."""
    operations = () if fate.position is None else fate.position.operations
    names = {each.latest[-1] for each in operations if each.kind == COLLECTIVE and each.latest}
    return names.pop() if len(names) == 1 else None


def _operation_seen(fate: Fate, waiting: bool) -> str | None:
    call = next((found[1] for frame in fate.stack if (found := _CALL.search(frame))), None)
    if call is not None or not waiting:
        return call
    return _last_collective(fate) or (BACKWARD if any(frame.endswith(" in backward") for frame in fate.stack) else None)


def _all_in(fates: list[Fate], waiting: bool) -> list[Waiters]:
    grouped = collections.defaultdict(list)
    for fate in fates:
        grouped[_operation_seen(fate, waiting)].append(fate.rank)
    return [Waiters(ranks, operation, None, None) for operation, ranks in grouped.items()]


def _waiters(fates: list[Fate], others: list[Fate], counts_are_fresh: bool) -> list[Waiters]:
    waiting = {fate.rank for fate in others}
    first: dict[int, Blocked] = {}
    for each in blocked_ranks(fates) if counts_are_fresh else ():
        if each.rank in waiting and (each.rank not in first or each.on[0] not in waiting):
            first[each.rank] = each
    grouped = collections.defaultdict(list)
    for rank, each in sorted(first.items(), key=lambda pair: (pair[1].on[0] in waiting, pair[0])):
        grouped[each.operation, each.group, each.sequence].append(rank)
    counted = [Waiters(ranks, *operation) for operation, ranks in grouped.items()]
    return counted + _all_in([fate for fate in others if fate.rank not in first], True)
