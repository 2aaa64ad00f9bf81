"""Turns a thread's frames into a stack without our own, and says what the host is doing there."""

from __future__ import annotations

import re
from types import CodeType
from typing import Any, NamedTuple

from rankprof.hooks.core import bytecode
from rankprof.hooks.core.guard import GUARD_CODE
from rankprof.hooks.core.models import Models
from rankprof.hooks.core.stacks import FRAME_FIELDS, is_our_module, shared_depth
from rankprof.hooks.stacks.lock_holder import earlier_step, has_just_begun
from rankprof.hooks.timing.stack_samples import MAY_READ
from rankprof.schema import (
    ALLOCATOR,
    COMPILATION,
    DATA,
    GC,
    IN_PLACE,
    IO,
    LOCK,
    OTHER,
    PROFILER,
    PYTHON,
    READ,
    TRANSFER,
    Frame,
)

_MAX_DEPTH = 256
_MAX_KNOWN = 5000
_COMPILERS = re.compile(r"torch\._dynamo\.convert_frame|torch\._inductor\.compile_fx|triton\.compiler")
_TRANSFERS = re.compile(r"rankprof\.hooks\.comms|torch\.distributed\.distributed_c10d")
_HOST_ONLY = re.compile(r"(numpy|scipy|sklearn|pandas|PIL)\b")  # packages whose arrays are never on a device
_LOCKS = {"threading", "queue", "multiprocessing.synchronize", "multiprocessing.queues", "multiprocessing.connection"}
# Calls that may wait for the device. The analysis counts one only as far as the device was busy during it.
_READS = {
    *("item", "tolist", "cpu", "numpy", "float", "int", "bool", "to", "cuda", "npu", "copy_"),
    *("nonzero", "argwhere", "unique", "_unique2", "masked_select", "equal", "allclose", "repeat_interleave"),
    *("bincount", "synchronize", "_cuda_synchronize", "_npu_synchronize", "_accelerator_synchronizeDevice"),
    *("new_tensor", "unique_consecutive", "is_nonzero", "nms", "inverse", "cholesky", "eigh", "svd"),
    *("where", "one_hot", "arange", "ctc_loss", "histc", "inv", "solve", "lstsq", "eigvalsh"),
}
# Functions of plain numbers, which read a tensor if they are given one instead. Only counting the reads can tell.
_MAY_READ = {
    *("max", "min", "sorted", "any", "all", "range", "round", "isnan", "isinf", "isfinite", "exp", "log", "sqrt"),
    *("math", "tensor", "as_tensor"),
}
_EMPTYING = {"_cuda_emptyCache", "_npu_emptyCache", "_accelerator_emptyCache"}
_WAITS = {"wait", "barrier", "monitored_barrier"}
_BY_NAME = {ALLOCATOR: _EMPTYING, IO: {"sleep"}, READ: _READS, LOCK: {"acquire", "wait"}, MAY_READ: _MAY_READ}
_KNOWN_NAMES = set[str]().union(*_BY_NAME.values())


class _Raw(NamedTuple):
    code: CodeType
    line: int
    offset: int
    module: str


class Described(NamedTuple):
    stack: tuple[Frame, ...]
    cause: str
    codes: tuple[CodeType, ...]  # they are held so that their ids stay their own


class Causes:
    def __init__(self, models: Models) -> None:
        self._models = models
        self._stacks: dict[object, Described] = {}
        self._frames: dict[tuple[int, int], tuple[Frame | None, bool, CodeType]] = {}  # and whether it is a compiler's

    def describe(self, fields: tuple[Any, ...], part: str, is_late: bool) -> Described:
        """`fields` are from `frames_of_thread`. A late sample had to wait long for Python's lock."""
        codes, offsets = fields[0 :: len(FRAME_FIELDS)], fields[2 :: len(FRAME_FIELDS)]
        key = part, is_late, tuple(map(id, codes)), offsets
        if key not in self._stacks:
            if len(self._stacks) + len(self._frames) > _MAX_KNOWN:
                self._stacks, self._frames = {}, {}
            frames = list(map(_Raw._make, zip(*[iter(fields)] * len(FRAME_FIELDS))))[::-1]
            frames = [
                each if each.line else each._replace(line=bytecode.line_before(each.code, each.offset))
                for each in frames
            ]
            self._stacks[key] = Described(*self._describe(frames, part, is_late), codes)
        return self._stacks[key]

    def _describe(self, frames: list[_Raw], part: str, is_late: bool) -> tuple[tuple[Frame, ...], str]:
        """What happens inside a compiler or a hook of ours is of no use to the reader, so the stack ends there."""
        holder = _at_earlier_step(frames, is_late) if frames and not is_our_module(frames[-1].module) else None
        frames, stack, cause = holder or frames, [], None
        for raw in frames:
            frame, compiles, _ = self._frames.get((id(raw.code), raw.line)) or self._frame(raw)
            if frame is not None:
                stack.append(frame)
            if compiles or raw.code is GUARD_CODE or raw.code.co_name == "_on_collection":
                cause = COMPILATION if compiles else PROFILER if raw.code is GUARD_CODE else GC
                break
        if cause is None:
            # A wrapper of ours may stand between the job's line and the C function that it calls.
            innermost = next((each for each in reversed(frames) if not _is_a_wrapper(each)), None)
            cause = PYTHON if innermost is None or holder else _by_innermost(innermost, innermost is not frames[-1])
            if part == OTHER and cause != TRANSFER and self._feeds_the_model(frames):
                cause = DATA
        return tuple(stack[-_MAX_DEPTH:]), cause

    def _frame(self, raw: _Raw) -> tuple[Frame | None, bool, CodeType]:
        code = raw.code
        frame = None if is_our_module(raw.module) else Frame(code.co_filename, raw.line, code.co_name)
        known = self._frames[id(code), raw.line] = frame, bool(_COMPILERS.match(raw.module)), code
        return known

    def _feeds_the_model(self, frames: list[_Raw]) -> bool:
        """Finds the function in which this stack parts from the forward's, and follows its result there."""
        callers = self._models.forward_callers
        if not (depth := shared_depth([(each.code, each.line) for each in frames], [each[:2] for each in callers])):
            return False
        # The job may call its step from several lines. Only a wrapper calls different functions from the same line.
        deepest = shared_depth([(each.code, 0) for each in frames], [(each[0], 0) for each in callers])
        depth = depth if frames[deepest - 1].line == callers[deepest - 1][1] else deepest
        raw, (_, line, offset) = frames[depth - 1], callers[depth - 1]
        callee = frames[depth].code if depth < len(frames) else None
        is_an_argument = raw.offset < offset and raw.line >= line
        return is_an_argument or (raw.line != line and bytecode.flows(raw.code, raw.line, callee, line, offset))


def _at_earlier_step(frames: list[_Raw], is_late: bool) -> list[_Raw] | None:
    """The stack of the step that took the time, if the thread has gone on since."""
    *callers, last = frames
    callee = None
    if callers and has_just_begun(last.code, last.offset) and not is_our_module(callers[-1].module):
        callee, last = last.code, callers.pop()
    line = earlier_step(last.code, last.line, last.offset, callee, is_late)
    return [*callers, last._replace(line=line or last.line)] if line or (callee and is_late) else None


def _is_a_wrapper(frame: _Raw) -> bool:
    return is_our_module(frame.module) and not _TRANSFERS.match(frame.module)


def _by_innermost(frame: _Raw, is_in_a_wrapper: bool) -> str:
    code, module = frame.code, frame.module
    if module in _LOCKS or (not is_in_a_wrapper and bytecode.enters_a_block(code, frame.offset)):
        return LOCK
    if _TRANSFERS.match(module):
        is_issuing = is_our_module(frame.module) or _WAITS & bytecode.names_before(code, frame.line, frame.offset)
        return TRANSFER if is_issuing else PYTHON
    if _HOST_ONLY.match(module):
        return PYTHON
    if bytecode.tests_or_indexes(code, frame.offset):
        return READ
    if bytecode.formats_or_searches(code, frame.offset):
        return MAY_READ
    if not _KNOWN_NAMES.isdisjoint(code.co_names):
        names = bytecode.names_before(code, frame.line, frame.offset)
        if cause := next((cause for cause, known in _BY_NAME.items() if names & known), None):
            return cause
    return IN_PLACE if bytecode.works_in_place(code, frame.line, frame.offset) else PYTHON
