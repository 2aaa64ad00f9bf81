"""How a run stands, and which ranks were the first to fail."""

from __future__ import annotations

import re
import statistics
from typing import NamedTuple

from rankprof.analysis.findings.waiting import blocked_ranks
from rankprof.analysis.rank_status import ALIVE, CUT_OFF, SILENT_NS, TERMINATED, VANISHED, Fate, fate_of
from rankprof.analysis.record import Record
from rankprof.schema import CHECKPOINT, CRASHED, FINISHED, HUNG, OUT_OF_MEMORY, PROFILER_ERROR, RUNNING, STOPPED, WARMUP

_LEAST_HANG_NS = 20 * 10**9
_HANG_ITERATIONS = 10
_RECENT_ITERATIONS = 100
# For a first iteration, a compile or a checkpoint.
_LONG_TASK_NS = 30 * 60 * 10**9
_LONG_TASK_FRAME = re.compile(
    r"_dynamo/convert_frame|/triton/compiler/|torch(_npu)?/profiler/| in (compile_fx|bw_compiler|autotune|\w*save)"
)
_LONG_TASK_SPAN = re.compile(r"checkpoint|ckpt|save|saving|compil", re.IGNORECASE)
_LAST_BEAT_NS = 3 * 10**9  # how much a stalled rank's last heartbeat can understate its stall
# A launcher signals all its ranks within this. It takes longer to notice that one has died.
_TOGETHER_NS = 14_000_000
_TOGETHER_ACROSS_HOSTS_NS = 10**9


class Outcome(NamedTuple):
    status: str
    fates: list[Fate]
    first: list[Fate]  # the ranks whose failure is no echo of another's
    stalled_ns: int | None = None  # if no rank has advanced for longer than the threshold, or had before the end
    threshold_ns: int | None = None


def outcome_of(records: list[Record]) -> Outcome:
    fates = _after_watchdogs([fate_of(record) for record in records])
    kinds = {fate.kind for fate in fates}
    if kinds == {FINISHED}:
        return Outcome(FINISHED, fates, [])
    stall = _stall(fates)
    if kinds <= {ALIVE, FINISHED}:
        return Outcome(HUNG if stall else RUNNING, fates, [], *stall)
    for kind, status in ((OUT_OF_MEMORY, OUT_OF_MEMORY), (CRASHED, CRASHED), (VANISHED, CRASHED)):
        if first := [fate for fate in fates if fate.kind == kind] or _gone_elsewhere(fates, kind):
            # Those that a watchdog or a scheduler killed after a hang are not its cause.
            others_lived = kind == VANISHED and _outlived(first, fates)
            return Outcome(status, fates, first, *(stall if kind == VANISHED and not others_lived else ()))
    if not stall and (first := _terminated_alone(fates)):
        return Outcome(CRASHED, fates, first)
    signalled = STOPPED in kinds or (TERMINATED in kinds and not _failed_before_the_signal(fates))
    # What is left may have a status that only a later version knows.
    status = STOPPED if signalled else CRASHED if CUT_OFF in kinds else min(kinds - {ALIVE, FINISHED})
    return Outcome(status, fates, [], *stall)


def _after_watchdogs(fates: list[Fate]) -> list[Fate]:
    """NCCL's and HCCL's watchdogs abort a rank that has waited for its group's timeout, and it leaves no last word."""
    vanished = {fate.rank: fate for fate in fates if fate.kind == VANISHED}
    timed_out = {}
    for blocked in blocked_ranks(fates) if vanished else ():
        if (fate := vanished.get(blocked.rank)) is not None:
            timeout_s = (fate.record.fact("timeouts_s", dict) or {}).get(blocked.group)
            if isinstance(timeout_s, (int, float)) and _idle_ns(fate) > max(0.9e9 * timeout_s - _LAST_BEAT_NS, 1e9):
                error = f"Timed out after {timeout_s:g} s in {blocked.operation}, and was aborted by the watchdog"
                timed_out[fate.rank] = fate._replace(kind=CUT_OFF, error=error)
    return [timed_out.get(fate.rank, fate) for fate in fates]


def _gone_elsewhere(fates: list[Fate], kind: str) -> list[Fate]:
    """Another host's process cannot be looked at. One that fell silent before the others ended is taken for dead."""
    ended = [fate.silent_ns for fate in fates if fate.kind in (CUT_OFF, TERMINATED)]
    if kind != VANISHED or not ended:
        return []
    return [fate._replace(kind=VANISHED) for fate in fates if fate.kind == ALIVE and fate.silent_ns > max(*ended, 4e9)]


def _outlived(gone: list[Fate], fates: list[Fate]) -> bool:
    """Whether they fell silent before the others' stall had come far."""
    return min(fate.silent_ns for fate in gone) - min(fate.silent_ns for fate in fates) > _LEAST_HANG_NS / 2


def _terminated_alone(fates: list[Fate]) -> list[Fate]:
    ended = sorted((fate for fate in fates if fate.kind != FINISHED), key=lambda fate: -fate.silent_ns)
    terminated = [fate for fate in ended if fate.kind == TERMINATED]
    if len(ended) < 2 or not terminated or _failed_before_the_signal(fates):
        return []
    next_ns = terminated[1].silent_ns if len(terminated) > 1 else 0
    has_neighbour = sum(fate.record.header.host == terminated[0].record.header.host for fate in ended) > 1
    together_ns = _TOGETHER_NS if has_neighbour else _TOGETHER_ACROSS_HOSTS_NS
    return terminated[:1] if terminated[0].silent_ns - next_ns > together_ns else []


def _failed_before_the_signal(fates: list[Fate]) -> bool:
    signal_ns = max(fate.silent_ns for fate in fates if fate.kind == TERMINATED)
    return any(fate.kind == CUT_OFF and fate.silent_ns > signal_ns for fate in fates)


def _stall(fates: list[Fate]) -> tuple[int, int] | tuple[()]:
    """For how long no rank had advanced when the last of them wrote, and the threshold, if it was past that."""
    unfinished = [fate for fate in fates if fate.kind != FINISHED]
    latest_ns = min(fate.silent_ns for fate in unfinished)
    idle_ns = min(fate.silent_ns - latest_ns + _idle_ns(fate) for fate in unfinished)
    if all(fate.kind == ALIVE for fate in unfinished) and latest_ns > SILENT_NS:
        idle_ns += latest_ns
    # A rank whose recording has stopped may be training on.
    if idle_ns <= _LEAST_HANG_NS or any(
        each.kind == PROFILER_ERROR for fate in fates for each in fate.record.incidents
    ):
        return ()
    threshold_ns = max(_threshold_ns(fate) for fate in unfinished)
    return (idle_ns, threshold_ns) if idle_ns > threshold_ns else ()


def _idle_ns(fate: Fate) -> int:
    return 0 if fate.position is None else fate.position.idle_ns


def _threshold_ns(fate: Fate) -> int:
    typical_ns = 0.0
    for columns in fate.record.summaries.phases.values():
        recent = list(zip(columns["flags"][-_RECENT_ITERATIONS:], columns["host_ns"][-_RECENT_ITERATIONS:]))
        # A host that runs ahead has short iterations, and waits for the device only now and then.
        times = [max(ns, on_device) for (_, ns), on_device in zip(recent, columns["device_ns"][-_RECENT_ITERATIONS:])]
        warm = [ns for ns, (flags, _) in zip(times, recent) if not flags & WARMUP]
        typical_ns = max(typical_ns, statistics.median(warm) if warm else min(times))
    return max(round(_HANG_ITERATIONS * typical_ns), _LONG_TASK_NS if _in_a_long_task(fate) else _LEAST_HANG_NS)


def _in_a_long_task(fate: Fate) -> bool:
    position = fate.position
    if position is None:
        return not fate.record.summaries.phases
    return (
        position.number == 0
        or (position.number is None and not fate.record.summaries.phases)
        or position.part == CHECKPOINT
        or any(map(_LONG_TASK_SPAN.search, position.open))
        or any(map(_LONG_TASK_FRAME.search, position.stack))
    )
