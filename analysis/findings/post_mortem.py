"""Finds which rank of a failed job stopped first, and why."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterator

import numpy as np

from rankprof.analysis.findings.candidate import Candidate
from rankprof.analysis.findings.collective_mismatch import CollectiveMismatch, mismatch_among
from rankprof.analysis.findings.failure import LAUNCH_BLOCKING, Failure, error_suffix
from rankprof.analysis.findings.held_memory import HOST_MEMORY, host_growth, lines_holding
from rankprof.analysis.findings.last_seen import STORE_ERROR, all_in, last_collective, place_of, seen_in, waiters_among
from rankprof.analysis.findings.left_behind import (
    LATE_START,
    LEFT_LOOP,
    LONE_CALL,
    OUT_OF_DATA,
    late_for_the_start,
    left_the_loop,
    out_of_data,
    wait_for_missing_ranks,
    waiting_after_training,
)
from rankprof.analysis.findings.stray_memory import stray_in
from rankprof.analysis.predicting.smallest_change import smallest_change
from rankprof.analysis.readers.facts import DebugSwitch
from rankprof.analysis.runs.blocked import blocked_ranks, holding_up, wait_for_each_other
from rankprof.analysis.runs.rank_status import ALIVE, CUT_OFF, TERMINATED, VANISHED, RankStatus
from rankprof.analysis.runs.run import Run
from rankprof.analysis.tables.frames import location_in
from rankprof.analysis.wording import (
    ranks,
    sentence,
    size_text,
)
from rankprof.schema import (
    CRASHED,
    FINISHED,
    INCOMPLETE,
    OUT_OF_MEMORY,
    STOPPED,
    TRAIN,
    UNFINISHED,
    WAITS_FOR_PEERS,
)

_SILENT_NS = 10 * 10**9  # longer than the others
_WORKER_KILLED = re.compile(r"DataLoader worker .*(signal: Killed|exited unexpectedly$)", re.MULTILINE)
_KERNEL_FAILED = re.compile(
    r"CUDA error: (device-side assert|an illegal|misaligned address|unspecified launch failure|invalid program counter)"
)


def find(run: Run) -> Iterator[Candidate]:
    outcome, every = run.outcome, [one for one in run.outcome.ranks if one.kind != INCOMPLETE]
    gave_up_waiting = outcome.status == STOPPED and (late_for_the_start(every) or wait_for_missing_ranks(every, run))
    if outcome.stalled_ns is None and outcome.status not in (CRASHED, OUT_OF_MEMORY) and not gave_up_waiting:
        return
    # A rank's own error comes first. Whatever the others then issue or wait for follows from it.
    own_errors = [one for one in every if one.kind in (CRASHED, OUT_OF_MEMORY) and "mismatch" not in (one.error or "")]
    if not own_errors and (particular := _particular(run, every)) is not None:
        yield _with_handled_error(particular, every)
        return
    if outcome.first and outcome.stalled_ns is None:
        is_hang, culprits = False, sorted(outcome.first, key=lambda one: -one.silent_ns)
        if len(culprits) == len(every) > 1 and culprits[0].kind == VANISHED:
            culprits = []
    else:
        # A rank also falls silent if it waits for room in a full queue while it holds Python's lock, as on Ascend.
        silent = _fallen_silent(every)
        culprits = (_stuck_on_their_hosts(every) or silent) if silent else holding_up(every, blocked_ranks(every))
        culprits = culprits or _away_from_the_store(every)
        culprits = culprits or every[: int(run.world_size == 1)]
        is_hang = outcome.stalled_ns is not None or any(one.timed_out for one in every)
    yield _with_handled_error(_with_memory(run, _failure(run, every, culprits, is_hang), culprits), every)


def _fallen_silent(every: list[RankStatus]) -> list[RankStatus]:
    """A rank that ended with another's error, such as a timeout, was waiting."""
    latest_ns = min(one.unheard_ns for one in every)
    return [
        one
        for one in every
        if one.kind not in (FINISHED, CUT_OFF) and one.unheard_ns > latest_ns + _SILENT_NS
        if not one.position or one.position.idle_ns < _SILENT_NS
    ]


def _stuck_on_their_hosts(every: list[RankStatus]) -> list[RankStatus]:
    """The ranks that wait for no peer, neither on their devices nor in a call."""
    idle = (one for one in every if one.position and one.position.device_idle and one.kind != CUT_OFF)
    return [one for one in idle if not any(map(WAITS_FOR_PEERS.search, one.stack[-1:]))]


def _away_from_the_store(every: list[RankStatus]) -> list[RankStatus]:
    """Waiting for a key is no collective, so no count shows who did not set it."""
    lines = {location_in(one.stack) for one in every if one.timed_out and STORE_ERROR.match(one.error or "")}
    return [one for one in every if lines and one.stack and not one.timed_out and location_in(one.stack) not in lines]


def _with_handled_error(found: Failure | CollectiveMismatch, every: list[RankStatus]) -> Candidate:
    """A collective in a `finally` block makes a rank wait, and hides the error that brought it there."""
    handling = [one for one in every if one.rank in found.ranks and one.handling][:1]
    notes = [
        sentence(f"rank {one.rank} was handling an error of its own{error_suffix(one.handling)}") for one in handling
    ]
    return dataclasses.replace(found, notes=[*notes, *found.notes])


def _particular(run: Run, every: list[RankStatus]) -> Failure | CollectiveMismatch | None:
    has_waited = run.outcome.stalled_ns is not None or any(one.timed_out for one in every)
    is_killed = any(one.kind == VANISHED for one in every) and not has_waited
    if (short := out_of_data(every)) and not (is_killed and mismatch_among(every) is None):
        batches = short[0].position and short[0].position.batches
        return dataclasses.replace(_failure(run, every, short, True), cause=OUT_OF_DATA, batches=batches)
    if not is_killed and (left := left_the_loop(every)):
        return dataclasses.replace(_failure(run, every, left, True), cause=LEFT_LOOP, iterations=_trained(left[0]))
    if (waiting := waiting_after_training(every)) and len(set(map(_trained, every))) == 1:
        alone, finished = _failure(run, every, waiting, True), [one.rank for one in every if one.kind == FINISHED]
        fewer = min(alone.ranks, finished, key=len)
        return dataclasses.replace(alone, ranks=fewer, cause=LONE_CALL, callers=alone.ranks, finished=finished)
    if late := late_for_the_start(every):
        return dataclasses.replace(_failure(run, every, late, True), cause=LATE_START)
    if wait_for_missing_ranks(every, run):
        absent = dataclasses.replace(_failure(run, every, [], True), cause=LATE_START, stack=[])
        return dataclasses.replace(
            absent, ranks=run.missing_ranks, notes=[f"There is no record of {ranks(run.missing_ranks)}."]
        )
    return mismatch_among(every)


def _trained(one: RankStatus) -> int:
    """A rank that is still running has yet to write its last iteration."""
    table, seen = one.record.phases.get(TRAIN), seen_in(one)
    written = 0 if table is None else int(np.sum(table.flags & UNFINISHED == 0))
    return max(written, seen[1] if seen is not None and seen[0] == TRAIN and one.record.end is None else 0)


def _with_memory(run: Run, failure: Failure, culprits: list[RankStatus]) -> Failure:
    """Adds what held the memory, if the job ran out of it or was killed while it grew."""
    first = next(one for one in (*culprits, *run.outcome.ranks) if one.rank == failure.first)
    if failure.kind == OUT_OF_MEMORY and first.record.device != "cpu":
        lines = lines_holding(first.record, "memory_lines") or lines_holding(first.record, "leak_lines")
        notes = [] if lines else ["Run with RANKPROF_MEMORY_HISTORY=1 to see which lines hold the memory."]
        notes += [] if (stray := stray_in(run)) is None else [stray.words().problem]
        return dataclasses.replace(failure, memory_lines=lines, notes=notes, change=smallest_change(run))
    was_killed = first.kind == VANISHED or _WORKER_KILLED.search(first.error or "")
    if failure.kind == "crash" and was_killed and (growth := host_growth(first.record)) is not None:
        percent = first.record.health[-1].host_memory_percent if first.record.health else None
        notes = [] if percent is None else [f"Its host's memory was last seen {percent:.0f}% full."]
        return dataclasses.replace(
            failure, ranks=failure.ranks or [first.rank], cause=HOST_MEMORY, host_growth=growth, notes=notes
        )
    if failure.kind == "crash" and was_killed and first.record.fact("starting", bool):
        held = (size_text(each.own_bytes) for each in first.record.host_memory[-1:])
        notes = [f"Rank {first.rank} was last seen to hold {size} of its host's memory." for size in held]
        return dataclasses.replace(failure, notes=notes)
    return failure


def _failure(run: Run, every: list[RankStatus], culprits: list[RankStatus], is_hang: bool) -> Failure:
    named, hosts = {one.rank for one in culprits}, {one.record.header.host for one in culprits}
    first = (culprits or [one for one in every if one.kind != FINISHED])[0]
    others = [one for one in every if one.rank not in named and one.kind != FINISHED]
    whole_host = (
        len(culprits) > 1 == len(hosts) and others and all(one.record.header.host not in hosts for one in others)
    )
    silent = first.kind in (ALIVE, TERMINATED) and first.unheard_ns > min(one.unheard_ns for one in every) + _SILENT_NS
    is_fresh = first.position is not None and (first.record.end is not None or first.position.idle_ns > 10**9)
    exact = is_fresh and not silent and first.kind != VANISHED
    return Failure(
        sorted(named),
        None,
        is_hang,
        how="silent" if silent else first.kind,
        first=first.rank,
        place=place_of(first, others, exact),
        last_collective=last_collective(first),
        waiters=waiters_among(every, others, exact) if culprits else all_in(others, False),
        stack=list(first.stack),
        error=first.error,
        host=min(hosts) if whole_host else None,
        stalled_ns=run.outcome.stalled_ns,
        threshold_ns=run.outcome.threshold_ns,
        memory=first.record.snapshot(OUT_OF_MEMORY) if first.kind == OUT_OF_MEMORY else None,
        unheard=sorted(set(range(run.world_size)) - {one.rank for one in every}),
        was_waited_for=any(one.timed_out for one in others),
        is_deadlock=is_hang and wait_for_each_other(named, blocked_ranks(every)),
        is_raised_late=_is_raised_late(first),
    )


def _is_raised_late(one: RankStatus) -> bool:
    switches = one.record.fact_as("debug_switches", list[DebugSwitch]) or ()
    waits_for_each = any(each.name.startswith(LAUNCH_BLOCKING) for each in switches)
    return _KERNEL_FAILED.search(one.error or "") is not None and not waits_for_each
