"""How a run stands, and which ranks were the first to fail."""

from __future__ import annotations

import re
from typing import NamedTuple

import numpy as np

from rankprof.analysis.readers.record import Record
from rankprof.analysis.runs.blocked import blocked_ranks
from rankprof.analysis.runs.rank_status import ALIVE, CUT_OFF, SILENT_NS, TERMINATED, VANISHED, RankStatus, statuses_of
from rankprof.schema import (
    CHECKPOINT,
    CRASHED,
    FINISHED,
    HUNG,
    INCOMPLETE,
    INFERENCE,
    OUT_OF_MEMORY,
    PROFILER_ERROR,
    RUNNING,
    STOPPED,
    WARMUP,
)

_LEAST_HANG_NS = 20 * 10**9
_HANG_ITERATIONS = 10
_RECENT_ITERATIONS = 100
# For a first iteration, a compile or a checkpoint.
_LONG_TASK_NS = 30 * 60 * 10**9
_LONG_TASK_FRAME = re.compile(
    r"_dynamo/convert_frame|/triton/compiler/|torch(_npu)?/profiler/| in (compile_fx|bw_compiler|autotune|\w*save)"
)
_LONG_TASK_SPAN = re.compile(r"checkpoint|ckpt|save|saving|compil", re.IGNORECASE)
_BY_RAY = {VANISHED, TERMINATED, STOPPED, FINISHED}  # it kills its actors at the end of a job that went well, too
_LAST_BEAT_NS = 3 * 10**9  # how much a stalled rank's last heartbeat can understate its stall
# A launcher signals all its ranks within this. It takes longer to notice that one has died.
_TOGETHER_NS = 14_000_000
_TOGETHER_ACROSS_HOSTS_NS = 10**9


class Outcome(NamedTuple):
    status: str
    ranks: list[RankStatus]
    first: list[RankStatus]  # the ranks whose failure is no echo of another's
    stalled_ns: int | None = None  # if no rank has advanced for longer than the threshold, or had before the end
    threshold_ns: int | None = None


def outcome_of(records: list[Record]) -> Outcome:
    """A rank whose record is incomplete says nothing of how the job ended, so the others are judged without it."""
    ranks = _unless_stopped_unseen(_unless_cut_short(statuses_of(records)))
    known = _after_watchdogs([one for one in ranks if one.kind != INCOMPLETE])
    cut = [one for one in ranks if one.kind == INCOMPLETE]
    if all(one.kind == FINISHED for one in known):
        return Outcome(INCOMPLETE if cut else FINISHED, ranks, [])
    return _outcome(known)._replace(ranks=sorted([*known, *cut], key=lambda one: one.rank))


def _unless_cut_short(ranks: list[RankStatus]) -> list[RankStatus]:
    """A record with no end was cut, or its rank was killed. A kill leaves the empty SIGTERM file, and fails peers."""
    kinds = {one.kind for one in ranks}
    if not kinds <= {FINISHED, VANISHED, INCOMPLETE}:
        return ranks

    def is_cut(one: RankStatus) -> bool:
        in_doubt = one.kind == VANISHED and (FINISHED in kinds or one.record.torn)
        return in_doubt and not one.was_killed

    return [one._replace(kind=INCOMPLETE) if is_cut(one) else one for one in ranks]


def _unless_stopped_unseen(ranks: list[RankStatus]) -> list[RankStatus]:
    """A rank that has yet to train may have kept no note of SIGTERM, which a launcher sends once any has died."""
    if not any(one.kind == CUT_OFF and not one.timed_out for one in ranks):
        return ranks

    def is_in_doubt(one: RankStatus) -> bool:
        return one.kind == VANISHED and not one.was_killed and bool(one.record.fact("starting", bool))

    return [one._replace(kind=INCOMPLETE) if is_in_doubt(one) else one for one in ranks]


def _outcome(ranks: list[RankStatus]) -> Outcome:
    kinds, stall = {one.kind for one in ranks}, _stall(ranks)
    if all(one.record.fact("ray_job", str) for one in ranks) and kinds & {VANISHED, TERMINATED} and kinds <= _BY_RAY:
        return Outcome(STOPPED, ranks, [], *stall)
    if kinds <= {ALIVE, FINISHED}:
        return Outcome(HUNG if stall else RUNNING, ranks, [], *stall)
    for kind, status in ((OUT_OF_MEMORY, OUT_OF_MEMORY), (CRASHED, CRASHED), (VANISHED, CRASHED)):
        if first := [one for one in ranks if one.kind == kind] or _gone_elsewhere(ranks, kind):
            # Those that a watchdog or a scheduler killed after a hang are not its cause.
            others_lived = kind == VANISHED and _outlived(first, ranks)
            return Outcome(status, ranks, first, *(stall if kind == VANISHED and not others_lived else ()))
    if not stall and (first := _terminated_alone(ranks)):
        return Outcome(CRASHED, ranks, first)
    # A launcher stops the rest once a rank has timed out, and a job that handles the signal records it as a stop.
    stopped = STOPPED in kinds and not any(one.timed_out for one in ranks)
    signalled = stopped or (TERMINATED in kinds and not _failed_before_the_signal(ranks))
    return Outcome(STOPPED if signalled else CRASHED, ranks, [], *stall)


def _after_watchdogs(ranks: list[RankStatus]) -> list[RankStatus]:
    """NCCL's and HCCL's watchdogs abort a rank that has waited for its group's timeout, and it leaves no last word."""
    vanished = {one.rank: one for one in ranks if one.kind == VANISHED}
    timed_out = {}
    for blocked in blocked_ranks(ranks) if vanished else ():
        if (one := vanished.get(blocked.rank)) is not None:
            timeout_s = (one.record.fact("timeouts_s", dict) or {}).get(blocked.group)
            if isinstance(timeout_s, (int, float)) and _idle_ns(one) > max(0.9e9 * timeout_s - _LAST_BEAT_NS, 1e9):
                error = f"Timed out after {timeout_s:g} s in {blocked.operation}, and was aborted by the watchdog"
                timed_out[one.rank] = one._replace(kind=CUT_OFF, error=error)
    return [timed_out.get(one.rank, one) for one in ranks]


def _gone_elsewhere(ranks: list[RankStatus], kind: str) -> list[RankStatus]:
    """Another host's process cannot be looked at. One that fell silent before the others ended is taken for dead."""
    ended = [one.silent_ns for one in ranks if one.kind in (CUT_OFF, TERMINATED)]
    if kind != VANISHED or not ended:
        return []
    return [one._replace(kind=VANISHED) for one in ranks if one.kind == ALIVE and one.silent_ns > max(*ended, 4e9)]


def _outlived(gone: list[RankStatus], ranks: list[RankStatus]) -> bool:
    """Whether they fell silent before the others' stall had come far."""
    return min(one.silent_ns for one in gone) - min(one.silent_ns for one in ranks) > _LEAST_HANG_NS / 2


def _terminated_alone(ranks: list[RankStatus]) -> list[RankStatus]:
    ended = sorted((one for one in ranks if one.kind != FINISHED), key=lambda one: -one.silent_ns)
    terminated = [one for one in ended if one.kind == TERMINATED]
    if len(ended) < 2 or not terminated or _failed_before_the_signal(ranks):
        return []
    next_ns = terminated[1].silent_ns if len(terminated) > 1 else 0
    has_neighbour = sum(one.record.header.host == terminated[0].record.header.host for one in ended) > 1
    together_ns = _TOGETHER_NS if has_neighbour else _TOGETHER_ACROSS_HOSTS_NS
    return terminated[:1] if terminated[0].silent_ns - next_ns > together_ns else []


def _failed_before_the_signal(ranks: list[RankStatus]) -> bool:
    signal_ns = max(one.silent_ns for one in ranks if one.kind == TERMINATED)
    return any(one.kind == CUT_OFF and one.silent_ns > signal_ns for one in ranks)


def _stall(ranks: list[RankStatus]) -> tuple[int, int] | tuple[()]:
    """For how long no rank had advanced when the last of them wrote, and the threshold, if it was past that."""
    unfinished = [one for one in ranks if one.kind != FINISHED]
    latest_ns = min(one.unheard_ns for one in unfinished)
    idle_ns = min(one.unheard_ns - latest_ns + _idle_ns(one) for one in unfinished)
    all_frozen_ns = min(one.silent_ns if one.kind == ALIVE else one.frozen_ns for one in unfinished)
    idle_ns += all_frozen_ns if all_frozen_ns > SILENT_NS else 0
    # A rank whose recording has stopped may be training on.
    if idle_ns <= _LEAST_HANG_NS or any(each.kind == PROFILER_ERROR for one in ranks for each in one.record.incidents):
        return ()
    if all(map(_awaits_a_request, unfinished)):
        return ()
    threshold_ns = max(_threshold_ns(one) for one in unfinished)
    return (idle_ns, threshold_ns) if idle_ns > threshold_ns else ()


def _awaits_a_request(one: RankStatus) -> bool:
    """A server may rest between calls for any length of time."""
    return list(one.record.phases) == [INFERENCE] and (one.position is None or one.position.phase is None)


def _idle_ns(one: RankStatus) -> int:
    return 0 if one.position is None else one.position.idle_ns


def _threshold_ns(one: RankStatus) -> int:
    typical_ns = 0.0
    for table in one.record.phases.values():
        recent = table.take(slice(-_RECENT_ITERATIONS, None))
        # A host that runs ahead has short iterations, and waits for the device only now and then.
        times_ns = np.fmax(recent["host_ns"], recent["device_ns"])
        warm_ns = times_ns[recent.flags & WARMUP == 0]
        typical_ns = max(typical_ns, float(np.median(warm_ns) if len(warm_ns) else times_ns.min()))
    return max(round(_HANG_ITERATIONS * typical_ns), _LONG_TASK_NS if _in_a_long_task(one) else _LEAST_HANG_NS)


def _in_a_long_task(one: RankStatus) -> bool:
    position = one.position
    if position is None:
        return not one.record.phases
    return (
        position.number == 0
        or (position.number is None and not one.record.phases)
        or position.part == CHECKPOINT
        or any(map(_LONG_TASK_SPAN.search, position.open))
        or any(map(_LONG_TASK_FRAME.search, position.stack))
    )
