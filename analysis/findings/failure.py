"""Post-mortems: which rank stopped first, where, and who was waiting for it."""

from __future__ import annotations

import collections
import dataclasses
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from rankprof.analysis.findings.candidate import Candidate, Words
from rankprof.analysis.findings.collective_mismatch import CollectiveMismatch, mismatch_among
from rankprof.analysis.findings.held_memory import HOST_MEMORY, HostGrowth, host_growth, lines_holding, lines_text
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
from rankprof.analysis.predicting.smallest_change import Change, smallest_change
from rankprof.analysis.readers.facts import DebugSwitch
from rankprof.analysis.report import Site
from rankprof.analysis.runs.blocked import Blocked, blocked_ranks, holding_up, wait_for_each_other
from rankprof.analysis.runs.rank_status import ALIVE, CUT_OFF, TERMINATED, VANISHED, RankStatus
from rankprof.analysis.runs.run import Run
from rankprof.analysis.tables.frames import location_in
from rankprof.analysis.wording import (
    counted,
    line_text,
    memory_sentences,
    part_name,
    ranks,
    sentence,
    size_text,
    subject,
    time_text,
)
from rankprof.schema import (
    BACKWARD,
    COLLECTIVE,
    CRASHED,
    FINISHED,
    INCOMPLETE,
    OTHER,
    OUT_OF_MEMORY,
    STOPPED,
    TRAIN,
    UNFINISHED,
    MemorySnapshot,
)

_SILENT_NS = 10 * 10**9  # longer than the others
_CALL = re.compile(r"torch/distributed/distributed_c10d\.py:\w+ in ([a-z]\w*)$")
_WORKER_KILLED = re.compile(r"DataLoader worker .*(signal: Killed|exited unexpectedly$)", re.MULTILINE)
_KERNEL_FAILED = re.compile(
    r"CUDA error: (device-side assert|an illegal|misaligned address|unspecified launch failure|invalid program counter)"
)
_STORE_ERROR = re.compile(r"DistStoreError|RuntimeError: (Socket|Wait) [Tt]imeout")
_LAUNCH_BLOCKING = "CUDA_LAUNCH_BLOCKING"
_FIND_THE_KERNEL = (
    f"Run again with {_LAUNCH_BLOCKING}=1 to find the line. "
    "A kernel's error is raised by some later call, so the stack does not show where the kernel was launched."
)
_MOST_FRAMES, _MOST_FRAME_CHARACTERS = 8, 110
_MOST_WAITERS = 3
_MOST_ERROR_CHARACTERS = 200
_SAME_COUNT = "Give every rank the same number of batches"
_KILLER = (
    "Find the signal in the launcher's log. For SIGKILL, read dmesg and the scheduler's log. For any other, run again "
    "with PYTHONFAULTHANDLER=1."
)
_THEIR_LOGS = "Read the logs of those ranks."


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


@dataclasses.dataclass(frozen=True)
class Failure(Candidate):
    is_hang: bool
    how: str  # a kind of rank's status, or `silent`
    first: int  # the rank that the rest describes
    place: Place | None
    last_collective: str | None
    waiters: list[Waiters]
    stack: list[str]
    error: str | None
    host: str | None  # if the ranks are all those of one host
    stalled_ns: int | None
    threshold_ns: int | None
    memory: MemorySnapshot | None
    unheard: list[int]  # ranks whose records are missing or end early

    cause: str | None = None
    batches: int | None = None  # that its data gave before it ended
    iterations: int = 0  # that it trained for before it left its loop
    callers: Sequence[int] = ()  # of a collective after training
    finished: Sequence[int] = ()  # without calling that
    host_growth: HostGrowth | None = None
    memory_lines: Sequence[tuple[Site, int]] = ()
    notes: Sequence[str] = ()  # further evidence
    change: Change | None = None  # that is predicted to fit, after it ran out of memory
    was_waited_for: bool = False  # until a peer timed out
    is_deadlock: bool = False  # its ranks wait for each other
    is_raised_late: bool = False  # the error is that of a kernel which was launched earlier

    json_keys = "host", "stack", "cause", "batches"

    @property
    def kind(self) -> str:
        return "hang" if self.is_hang else OUT_OF_MEMORY if self.how == OUT_OF_MEMORY else "crash"

    @property
    def users_frame(self) -> str | None:
        """The innermost frame of the user's own code."""
        return None if (frame := location_in(self.stack)) is None else "{}:{} in {}".format(*frame)

    def details(self) -> dict[str, Any]:
        place = {} if self.place is None else {key: getattr(self.place, key) for key in ("iteration", "part", "spans")}
        waiting = sorted(rank for each in self.waiters for rank in each.ranks if self.ranks)
        return {
            **super().details(),
            **{key: each for key, each in place.items() if each is not None},
            "waiting_ranks": waiting,
        }

    def words(self) -> Words:
        problem, advice = (self._hang if self.is_hang else self._crash)(_where(self.place))
        location = self.memory_lines[0][0].location if self.memory_lines else location_in(self.stack)
        is_to_blame = self.ranks and self.cause != HOST_MEMORY and self.how != VANISHED and not self.is_raised_late
        stalled_ns = self.stalled_ns if self.is_hang else None
        return Words(
            sentence(problem),
            list(self._evidence()),
            advice,
            location=location if is_to_blame or self.is_hang else None,
            other_cost="" if stalled_ns is None else f"The job has made no progress for {time_text(stalled_ns)}.",
        )

    def _hang(self, where: str) -> tuple[str, str]:
        who, line = subject(self.ranks, self.host), location_in(self.stack)
        if self.cause == OUT_OF_DATA:
            went_on = "left" if self.how == FINISHED else "went on" + ("" if line is None else f" to {line_text(line)}")
            ran_out = f"{who} ran out of data after {self.batches} batches and {went_on}"
            return f"the job hung: {ran_out}, while others had more", f"{_SAME_COUNT}, or use DDP's join()."
        if self.cause == LEFT_LOOP:
            went_on = "" if line is None else f" and went on to {line_text(line)}"
            left = f"{who} left the training loop after {counted(self.iterations, 'iteration')}{went_on}"
            why = "It may have run out of data, skipped a batch or stopped early"
            advice = f"{_SAME_COUNT}, and let all ranks agree on what to skip and when to stop."
            return f"the job hung: {left}, while others had more. {why}", advice
        if self.cause == LONE_CALL:
            at = "" if line is None else f" at {line_text(line)}"
            waited = (
                f"{ranks(self.callers)} waited{at} for a collective, and {ranks(self.finished)} finished without it"
            )
            return f"the job hung after training: {waited}", "Call that collective on every rank, or on none."
        if self.cause == LATE_START:
            at = "" if line is None else f", and is still at {line_text(line)}"
            advice = "Make that code faster, or set a longer timeout." if line else _THEIR_LOGS
            return (
                f"the job hung before it trained: {who} never reached the collective in which others wait{at}",
                advice,
            )
        if not self.ranks and self.unheard:
            return f"the job hung{where}. There is no whole record of {ranks(self.unheard)}", _THEIR_LOGS
        if not self.ranks:
            cause = "No rank is behind the others, so the fault is in a device, the network or code that all ranks run"
            advice = "Read the stack and the hosts' kernel logs, and then run again with NCCL_DEBUG=INFO."
            return f"the job hung{where}. {cause}", advice
        has = subject(self.ranks, self.host, "has", "have")
        if self.how == FINISHED:
            return f"the job hung: {has} left{where}", f"{_SAME_COUNT}."
        if self.how == "silent":
            advice = f"Check whether rank {self.first}'s process is stopped, or is in a call that holds Python's GIL."
            return f"the job hung: {has} stopped responding{where}", advice
        advice = f"Look at {self.users_frame or f'rank {self.first} with py-spy'}."
        if self.is_deadlock:
            order = "Each needs an operation that another has yet to issue, so check their order and their peers."
            return f"the job hung: {ranks(self.ranks)} wait for each other{where}", f"{advice} {order}"
        return f"the job hung: {subject(self.ranks, self.host, 'is', 'are')} stuck{where}", advice

    def _crash(self, where: str) -> tuple[str, str]:
        error = _first_line(self.error)
        if not self.ranks and self.how == VANISHED:
            return f"all ranks died with no error message{where}", _KILLER
        if not self.ranks:
            unheard = f" There is no whole record of {ranks(self.unheard)}." if self.unheard else ""
            problem = sentence(f"communication failed{where}{error}") + unheard
            return problem, _THEIR_LOGS if self.unheard else "Run again with NCCL_DEBUG=INFO, and test the network."
        who = subject(self.ranks, self.host)
        if self.host_growth is not None and self.cause == HOST_MEMORY:
            killed = f"a DataLoader worker of {who} was killed" if self.error else f"{who} died with no error message"
            return f"{killed}{where}. {self.host_growth.text(self.first)}", self.host_growth.advice
        if self.how == OUT_OF_MEMORY:
            request = None if self.memory is None else self.memory.request_bytes
            asked = "" if request is None else f", asking for {size_text(request)}"
            is_early = self.place is None and self.memory is not None and self.memory.phase is None
            is_early &= not any(frame.endswith("_call_impl") for frame in self.stack)
            where = " before it ran the model" if is_early else where
            return f"{who} ran out of memory{where}{asked}", _for_memory(self.memory, self.change, is_early)
        if self.how == VANISHED and self.was_waited_for:
            return f"{who} died with no error message, or froze{where}", f"Check that its host was up. {_KILLER}"
        if self.is_raised_late:
            return f"{who} crashed{where}{error}", _FIND_THE_KERNEL
        return {
            FINISHED: (f"{who} left{where}, while others went on", f"{_SAME_COUNT}."),
            TERMINATED: (f"{who} got SIGTERM before any other{where}", "Look in the scheduler's log for who sent it."),
            VANISHED: (f"{who} died with no error message, as on SIGKILL or a segmentation fault{where}", _KILLER),
        }.get(self.how, (f"{who} crashed{where}{error}", f"Look at {self.users_frame or 'its log'}."))

    def _evidence(self) -> Iterator[str]:
        for each in self.waiters[:_MOST_WAITERS]:
            operation = "" if each.operation is None else f" in {each.operation}"
            number = "" if each.sequence is None else f" (number {each.sequence} in group {each.group})"
            yield sentence(f"{ranks(each.ranks)} {'waited' if self.ranks else 'stopped'}{operation}{number}")
        if rest := [rank for each in self.waiters[_MOST_WAITERS:] for rank in each.ranks]:
            yield sentence(f"{ranks(rest)} waited in other operations")
        if self.last_collective is not None and all(each.sequence is None for each in self.waiters):
            yield f"The last collective that rank {self.first} was seen to issue is {self.last_collective}."
        if self.memory is not None and (held := memory_sentences(self.memory, f"As it failed, rank {self.first}")):
            yield " ".join(held)
        if self.change is not None:
            peak, least, most = map(size_text, self.change.peak_bytes)
            room = size_text(self.change.capacity_bytes)
            yield f"With {self.change.what}, the predicted peak is {peak} ({least} to {most}), of {room} available."
        yield from (*lines_text(list(self.memory_lines)), *self.notes)
        if self.threshold_ns is not None:
            yield f"This job counts as hung after {time_text(self.threshold_ns)} with no new iteration or operation."
        if self.stack:
            yield f"Rank {self.first}'s stack, innermost last:"
            frames = [*(frame for frame in self.stack[:-1] if not frame.endswith("_call_impl")), self.stack[-1]][
                -_MOST_FRAMES:
            ]
            frames[:2] = frames[:2] if self.users_frame in frames else [str(self.users_frame), "..."]
            yield from (f"  {_shortened(frame.rpartition('-packages/')[2])}" for frame in frames)


def _shortened(frame: str) -> str:
    """Its path loses whole folders."""
    end = frame[-_MOST_FRAME_CHARACTERS:]
    return frame if end == frame else f".../{end.split('/', 1)[-1]}"


def _where(place: Place | None) -> str:
    if place is None:
        return " before the first iteration ended"
    iteration = f"{place.phase} iteration {place.iteration}"
    inside = [] if place.part in (None, OTHER) else [part_name(str(place.part))]
    inside += [" > ".join(name[:40] for name in place.spans[-3:])] if place.spans else []
    within = f" ({', '.join(inside)})" if inside else ""
    if not place.exact:
        return f", in {iteration}{within} or just after"
    return f" {'after' if place.part is None else 'in'} {iteration}{within}"


def _for_memory(held: MemorySnapshot | None, change: Change | None, is_before_the_model: bool) -> str:
    predicted = None if change is None else f"Try {change.what}, which is predicted to fit."
    if held is not None and held.allocated_bytes is not None and held.reserved_bytes is not None:
        if held.reserved_bytes - held.allocated_bytes > (held.request_bytes or held.reserved_bytes):
            pieces = "expandable_segments:True in the allocator's settings, as its cache has room but is fragmented."
            return f"Set {pieces}" if predicted is None else f"{predicted} Or set {pieces}"
        if (held.device_used_bytes or 0) > 2 * held.reserved_bytes + (1 << 30):
            return "Find the other process or library that holds most of the device's memory."
        if (held.optimizer_bytes or 0) + (held.parameter_bytes or 0) > held.allocated_bytes / 2:
            return predicted or "Shard the parameters and the optimizer's state."
    if is_before_the_model:
        return "Keep less on the device: shard the model before it moves there, and load checkpoints on the CPU."
    return predicted or "Use a smaller micro-batch, or recomputation."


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
        latest_ns = min(one.silent_ns for one in every)
        silent = [one for one in every if one.kind != FINISHED and one.silent_ns > latest_ns + _SILENT_NS]
        # A rank that ended with another's error, such as a timeout, was waiting.
        silent = [
            one for one in silent if one.kind != CUT_OFF and (not one.position or one.position.idle_ns < _SILENT_NS)
        ]
        culprits = silent or holding_up(every, blocked_ranks(every)) or _away_from_the_store(every)
        culprits = culprits or every[: int(run.world_size == 1)]
        is_hang = outcome.stalled_ns is not None or any(one.timed_out for one in every)
    yield _with_handled_error(_with_memory(run, _failure(run, every, culprits, is_hang), culprits), every)


def _away_from_the_store(every: list[RankStatus]) -> list[RankStatus]:
    """Waiting for a key is no collective, so no count shows who did not set it."""
    lines = {location_in(one.stack) for one in every if one.timed_out and _STORE_ERROR.match(one.error or "")}
    return [one for one in every if lines and one.stack and not one.timed_out and location_in(one.stack) not in lines]


def _with_handled_error(found: Failure | CollectiveMismatch, every: list[RankStatus]) -> Candidate:
    """A collective in a `finally` block makes a rank wait, and hides the error that brought it there."""
    handling = [one for one in every if one.rank in found.ranks and one.handling][:1]
    notes = [
        sentence(f"rank {one.rank} was handling an error of its own{_first_line(one.handling)}") for one in handling
    ]
    return dataclasses.replace(found, notes=[*notes, *found.notes])


def _first_line(error: str | None) -> str:
    lines = (error or "").strip().splitlines()[:1]
    return "".join(f": {line[:_MOST_ERROR_CHARACTERS]}{'...' * (len(line) > _MOST_ERROR_CHARACTERS)}" for line in lines)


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
    table, seen = one.record.phases.get(TRAIN), _seen_in(one)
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
    silent = first.kind == ALIVE and first.silent_ns > min(one.silent_ns for one in every) + _SILENT_NS
    is_fresh = first.position is not None and (first.record.end is not None or first.position.idle_ns > 10**9)
    exact = is_fresh and not silent and first.kind != VANISHED
    return Failure(
        sorted(named),
        None,
        is_hang,
        how="silent" if silent else first.kind,
        first=first.rank,
        place=_place(first, others, exact),
        last_collective=_last_collective(first),
        waiters=_waiters(every, others, exact) if culprits else _all_in(others, False),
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
    waits_for_each = any(each.name.startswith(_LAUNCH_BLOCKING) for each in switches)
    return _KERNEL_FAILED.search(one.error or "") is not None and not waits_for_each


def _seen_in(one: RankStatus) -> tuple[str, int] | None:
    position, last = one.position, one.record.last
    if position is not None and position.phase is not None and position.number is not None:
        return position.phase, position.number
    return None if last is None else (last.phase, last.number + (not last.flags & UNFINISHED))


def _place(one: RankStatus, others: list[RankStatus], exact: bool) -> Place | None:
    seen, position, last = _seen_in(one), one.position, one.record.last
    if seen is None:
        return None
    if exact and position is not None:
        between = position.number is None and (last is None or not last.flags & UNFINISHED)
        between |= position.data_ended and position.part == OTHER and position.batches == position.number != 0
        return Place(seen[0], seen[1] - between, True, None if between else position.part, position.open)
    # A killed rank loses its last lines, but those that waited for it got no further than it did.
    waiting = [each for other in others if other.position and (each := _seen_in(other)) and each[0] == seen[0]]
    if waiting and min(waiting) > seen:
        return Place(*min(waiting), False, None, [])
    return Place(*seen, False, None if position is None else position.part, [] if position is None else position.open)


def _last_collective(one: RankStatus) -> str | None:
    """Known only if the rank has one group, since groups keep no order between them."""
    operations = () if one.position is None else one.position.operations
    names = {each.latest[-1] for each in operations if each.kind == COLLECTIVE and each.latest}
    return names.pop() if len(names) == 1 else None


def _operation_seen(one: RankStatus, waiting: bool) -> str | None:
    if _STORE_ERROR.match(one.error or ""):
        return "the job's store"
    call = next((found[1] for frame in one.stack if (found := _CALL.search(frame))), None)
    if call is not None or not waiting:
        return call
    return _last_collective(one) or (BACKWARD if any(frame.endswith(" in backward") for frame in one.stack) else None)


def _all_in(every: list[RankStatus], waiting: bool) -> list[Waiters]:
    grouped = collections.defaultdict(list)
    for one in every:
        grouped[_operation_seen(one, waiting)].append(one.rank)
    return [Waiters(ranks, operation, None, None) for operation, ranks in grouped.items()]


def _waiters(every: list[RankStatus], others: list[RankStatus], counts_are_fresh: bool) -> list[Waiters]:
    waiting = {one.rank for one in others}
    first: dict[int, Blocked] = {}
    for each in blocked_ranks(every) if counts_are_fresh else ():
        if each.rank in waiting and (each.rank not in first or each.on[0] not in waiting):
            first[each.rank] = each
    grouped = collections.defaultdict(list)
    for rank, each in sorted(first.items(), key=lambda pair: (pair[1].on[0] in waiting, pair[0])):
        grouped[each.operation, each.group, each.sequence].append(rank)
    known = [Waiters(ranks, *operation) for operation, ranks in grouped.items()]
    return known + _all_in([one for one in others if one.rank not in first], True)
