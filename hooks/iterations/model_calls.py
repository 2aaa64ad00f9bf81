"""Finds the call that a forward is part of, such as `model.generate`, `vae.decode` or a diffusers pipeline.

It goes by the code of the frames on the stack. Reading a frame's variables would keep the job's tensors alive.
"""

from __future__ import annotations

import contextlib
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple

from torch import nn

from rankprof.hooks.core.patches import subclasses
from rankprof.hooks.core.stacks import calling_frames, is_ours
from rankprof.hooks.core.upstream import loaded
from rankprof.schema import DECODE, DENOISING, FORWARD

_METHOD, _PIPELINE, _NEITHER, _INTERLEAVED = range(4)
_MOST_KNOWN = 5000
_MOST_DECORATORS = 4


class Calls(NamedTuple):
    """It holds frames, so it must not outlive the hook that asked for it."""

    outermost: FrameType | None  # of a method of a model or of a pipeline, or else `generate`
    generate: FrameType | None  # the innermost function of that name
    part: str  # that the forward is, in inference
    in_pipeline: bool  # in any method of a pipeline, such as `encode_prompt`
    sampling: FrameType | None  # the outermost call of a whole pipeline


class ModelCalls:
    def __init__(self) -> None:
        self._kinds: dict[int, int] = {}  # by the id of the code, which is slow to hash
        self._codes: list[CodeType] = []  # they are held so that their ids stay their own

    def on_the_stack(self) -> Calls:
        outermost = generate = sampling = None
        part, in_pipeline = None, False
        for frame in calling_frames():
            code = frame.f_code
            kind = self._kinds.get(id(code))
            if kind is None:
                kind = self._learn(code, frame.f_globals)
            if kind == _INTERLEAVED:
                continue
            if generate is None and code.co_name == "generate":
                outermost = generate = frame
            if kind != _NEITHER:
                outermost, in_pipeline = frame, in_pipeline or kind == _PIPELINE
                if kind == _PIPELINE and code.co_name == "__call__":
                    sampling = frame
                if part is None and code.co_name != "__call__" and in_pipeline:
                    part = FORWARD
                part = DECODE if "decode" in code.co_name else part or (FORWARD if "encode" in code.co_name else None)
        return Calls(outermost, generate, part or (DENOISING if in_pipeline else FORWARD), in_pipeline, sampling)

    def is_a_method(self, code: CodeType) -> bool:
        return self._kinds.get(id(code), _NEITHER) != _NEITHER

    def is_a_loop(self, code: CodeType) -> None:
        """A method that fetches batches is the job's loop, and no single call."""
        self._remember(code, _NEITHER)

    def is_interleaved(self, code: CodeType) -> None:
        """Calls of a generator or a coroutine that take turns, or move between threads, have no time of their own."""
        self._remember(code, _INTERLEAVED)

    def _learn(self, code: CodeType, scope: dict[str, Any]) -> int:
        kind = _NEITHER
        if code.co_varnames[:1] == ("self",) and code.co_name != "__init__" and not is_ours(scope):
            pipeline = loaded("diffusers.pipelines.pipeline_utils", "DiffusionPipeline")
            kind = _PIPELINE if _is_method(code, pipeline) else _METHOD if _is_method(code, nn.Module) else _NEITHER
        self._remember(code, kind)
        return kind

    def _remember(self, code: CodeType, kind: int) -> None:
        if len(self._codes) > _MOST_KNOWN:
            self._kinds, self._codes = {}, []
        self._kinds[id(code)] = kind
        self._codes.append(code)


def _is_method(code: CodeType, base: type | None) -> bool:
    classes = {each for subclass in subclasses(base) for each in subclass.__mro__ if each is not nn.Module}
    return any(_is_or_wraps(vars(each).get(code.co_name), code, _MOST_DECORATORS) for each in classes)


def _is_or_wraps(function: object, code: CodeType, depth: int) -> bool:
    """Not every decorator sets `__wrapped__`, but each holds its function in a cell."""
    if type(function) is not FunctionType or not depth:
        return False
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # the cell is empty
            if _is_or_wraps(cell.cell_contents, code, depth - 1):
                return True
    return function.__code__ is code
