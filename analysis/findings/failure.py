"""The finding for a hang, a crash or a lack of memory, and its words. `post_mortem.py` finds it."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from rankprof.analysis.findings.candidate import Candidate, Words
from rankprof.analysis.findings.held_memory import HOST_MEMORY, HostGrowth, lines_text
from rankprof.analysis.findings.last_seen import Place, Waiters
from rankprof.analysis.findings.left_behind import (
    LATE_START,
    LEFT_LOOP,
    LONE_CALL,
    OUT_OF_DATA,
)
from rankprof.analysis.predicting.smallest_change import Change
from rankprof.analysis.report import Site
from rankprof.analysis.runs.rank_status import TERMINATED, VANISHED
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
    FINISHED,
    OTHER,
    OUT_OF_MEMORY,
    MemorySnapshot,
)

LAUNCH_BLOCKING = "CUDA_LAUNCH_BLOCKING"
_FIND_THE_KERNEL = (
    f"Run again with {LAUNCH_BLOCKING}=1 to find the line. "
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
        error = error_suffix(self.error)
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


def error_suffix(error: str | None) -> str:
    lines = (error or "").strip().splitlines()[:1]
    return "".join(f": {line[:_MOST_ERROR_CHARACTERS]}{'...' * (len(line) > _MOST_ERROR_CHARACTERS)}" for line in lines)
