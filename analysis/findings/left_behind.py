"""Common ways for a rank to leave its peers waiting: it never trains, stops early, or skips their last collective."""

from __future__ import annotations

from rankprof.analysis.runs.blocked import blocked_ranks
from rankprof.analysis.runs.rank_status import CUT_OFF, TERMINATED, RankStatus
from rankprof.analysis.runs.run import Run
from rankprof.analysis.tables.frames import frames_from
from rankprof.schema import (
    BACKWARD,
    CHECKPOINT,
    CRASHED,
    FINISHED,
    FORWARD,
    MAX_STACK_FRAMES,
    OTHER,
    OUT_OF_MEMORY,
    WAITS_FOR_PEERS,
)

# A hang's `cause`.
OUT_OF_DATA, LEFT_LOOP, LATE_START, LONE_CALL = "out_of_data", "left_loop", "late_start", "lone_call"
_LONG_WAIT_NS = 3 * 10**9


def out_of_data(every: list[RankStatus]) -> list[RankStatus]:
    """The ranks whose training data has ended after fewer batches than a peer has been given."""
    positions = [(one, one.position) for one in every if one.position is not None]
    most = max((position.batches or 0 for _, position in positions), default=0)
    return [one for one, position in positions if position.data_ended and (position.batches or 0) < most]


def left_the_loop(every: list[RankStatus]) -> list[RankStatus]:
    """The ranks that have gone on past their training loop, while all the others are in its forward or backward.

    That is all that shows of data which ends early, if no `DataLoader` gives it.
    """
    left = [one for one in every if _is_past_its_loop(one)]
    parts = [one.position and one.position.part for one in every if all(one is not each for each in left)]
    return left if parts and set(parts) <= {FORWARD, BACKWARD} else []


def _waiting(every: list[RankStatus]) -> set[int]:
    """On an accelerator a host goes on past a collective, and stops at any line that reads from its device."""
    in_a_call = {one.rank for one in every if any(map(WAITS_FOR_PEERS.search, one.stack[-1:]))}
    return in_a_call | {each.rank for each in blocked_ranks(every)}


def waiting_after_training(every: list[RankStatus]) -> list[RankStatus]:
    """The ranks that have come to the end of their training and wait for peers, if all the others have finished."""
    rest = [one for one in every if one.kind != FINISHED]
    if len(rest) == len(every):
        return []
    waiting = _waiting(every)

    def waits_at_the_end(one: RankStatus) -> bool:
        has_no_data = one.position is not None and one.position.data_ended and one.position.part in (OTHER, CHECKPOINT)
        return (has_no_data or _is_past_its_loop(one)) and one.rank in waiting

    return rest if all(map(waits_at_the_end, rest)) else []


def _is_past_its_loop(one: RankStatus) -> bool:
    ends, stack = frames_from(one.record.texts("training_loop")), frames_from(one.stack)
    if one.position is None or one.position.part != OTHER or one.position.batches is not None:
        return False
    if len(ends) != 2 or not stack or len(stack) >= MAX_STACK_FRAMES:
        return False
    lines = (frame.line for frame in stack if (frame.file, frame.function) == (ends[0].file, ends[0].function))
    return not any(ends[0].line <= line <= ends[1].line for line in lines)


def waiting_at_start(every: list[RankStatus]) -> list[RankStatus]:
    """The ranks that have waited long for their peers, if none has ended an iteration or failed on its own."""
    if any(
        one.kind in (CRASHED, OUT_OF_MEMORY) or any(table.timed.any() for table in one.record.phases.values())
        for one in every
    ):
        return []
    if any(one.kind == CUT_OFF for one in every) and not any(one.timed_out for one in every):
        return []  # a peer has died
    waiting = _waiting(every)
    return [
        one
        for one in every
        if one.kind == CUT_OFF or (one.position and one.position.idle_ns >= _LONG_WAIT_NS and one.rank in waiting)
    ]


def wait_for_missing_ranks(every: list[RankStatus], run: Run) -> bool:
    """Whether all the ranks that have a record wait at the start for others that have none."""
    are_waiting = bool(every) and len(waiting_at_start(every)) == len(every)
    return bool(run.missing_ranks and are_waiting and every[0].record.fact("starting", bool))


def late_for_the_start(every: list[RankStatus]) -> list[RankStatus]:
    waiting = {one.rank for one in waiting_at_start(every)}
    late = [one for one in every if waiting and one.rank not in waiting and one.record.fact("starting", bool)]
    # A launcher stops the rest once a rank has been killed. If that was a late one, its peers' waiting ended nothing.
    were_stopped = any(one.kind == TERMINATED for one in every if one.rank in waiting)
    has_died = were_stopped and any(one.was_killed for one in late) and not any(one.timed_out for one in every)
    return [] if has_died else late
