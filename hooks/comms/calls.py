"""Describes each collective as it is issued, so that after a hang or a crash the ranks' calls can be compared."""

from __future__ import annotations

import sys
from types import FrameType
from typing import Any, Callable

import torch

from rankprof.hooks.core.guard import guarded, skip_dynamo
from rankprof.hooks.core.stacks import HOOKS_FOLDER, frame_text
from rankprof.schema import Call

_MAX_KNOWN = 1024
_PLAIN = (torch.Tensor, torch.nn.Parameter)
# In these, all ranks give a first tensor of one size. For the rest that holds only if it is not in a list.
_SAME_IN_A_LIST = ("all_reduce", "broadcast", "reduce")
_INNER_FOLDERS = f"{torch.__path__[0]}/", f"{torch.__path__[0]}_npu/", HOOKS_FOLDER
_is_inner: dict[str, bool] = {}  # by file: whether it is torch's or ours


class Calls:
    """One group's. A job makes the same few calls again and again, so each is described once."""

    def __init__(self, on_first: Callable[[Call], None]) -> None:
        self._known: dict[object, Call] = {}
        self._on_first = on_first

    def forget(self) -> None:
        self._known.clear()

    @skip_dynamo
    def describe(self, name: str, data: Any, sequence: int) -> Call:
        """This runs for every collective and outside the guard, so nothing in it can fail."""
        if type(data) is list and data and name in _SAME_IN_A_LIST:
            data = data[0]
        elements, dtype = (data.numel(), data.dtype) if type(data) in _PLAIN and name != "all_to_all" else (None, None)
        frame: FrameType | None = sys._getframe(1)
        while frame is not None:
            is_inner = _is_inner.get(file := frame.f_code.co_filename)
            if is_inner is None:
                is_inner = _is_inner[file] = file.startswith(_INNER_FOLDERS)
            if not is_inner:
                break
            frame = frame.f_back
        key = name, elements, dtype, frame and file, frame and frame.f_lineno
        return self._known.get(key) or self._first(key, frame, sequence) or Call(name)

    @guarded
    def _first(self, key: tuple[Any, ...], frame: FrameType | None, sequence: int) -> Call:
        if len(self._known) >= _MAX_KNOWN:
            self.forget()
        name, elements, dtype, file, line = key
        site = None if frame is None else frame_text(file, line, frame.f_code.co_name)
        call = self._known[key] = Call(name, elements, dtype and str(dtype).removeprefix("torch."), site, sequence)
        self._on_first(call)
        return call
