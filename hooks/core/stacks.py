"""The job's Python stacks. As text they have the outermost frame first, and none of our own."""

from __future__ import annotations

import sys
import threading
import traceback
import weakref
from collections.abc import Iterable, Iterator
from types import FrameType, TracebackType
from typing import Callable

_MAX_FRAMES = 48


def _lines(frames: Iterable[tuple[FrameType, int]]) -> tuple[str, ...]:
    lines = [
        f"{frame.f_code.co_filename[-200:]}:{line} in {frame.f_code.co_name[:100]}"
        for frame, line in frames
        if not str(frame.f_globals.get("__name__")).startswith("rankprof.")
    ]
    return tuple(lines[-_MAX_FRAMES:])


def calling_frames() -> Iterator[FrameType]:
    """The calling thread's frames, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


class _FrameTag:
    """It is stored as a frame's trace function, so it is freed with the frame. Only a debugger would call it."""

    def __call__(self, *args: object) -> None:
        pass


def on_return(frame: FrameType, action: Callable[[object], None]) -> weakref.ref[object] | None:
    """Runs `action` when the frame's call returns, if the result is still held then. None if a tracer has the frame.

    Holding the frame itself would keep the job's tensors alive.
    """
    if frame.f_trace is None:
        frame.f_trace = _FrameTag()
    return weakref.ref(frame.f_trace, action) if isinstance(frame.f_trace, _FrameTag) else None


def hide_our_frames(error: BaseException, most: int) -> None:
    """Takes our wrappers out of the newest entries of a traceback. Before Python 3.11, the outermost may come back."""
    entries: list[TracebackType] = []
    entry = error.__traceback__
    while entry is not None and len(entries) < most:
        entries += [entry] * (not str(entry.tb_frame.f_globals.get("__name__")).startswith("rankprof.hooks."))
        entry = entry.tb_next
    for kept, following in zip(entries, [*entries[1:], entry]):
        kept.tb_next = following
    error.__traceback__ = entries[0] if entries else None


def stack_of_error(error: BaseException) -> tuple[str, ...]:
    return _lines(traceback.walk_tb(error.__traceback__))


def stack_of_thread(ident: int | None) -> tuple[str, ...]:
    """On an accelerator backward runs on a thread that Python did not start, whose frames then follow."""
    innermost = sys._current_frames()
    ours = {thread.ident for thread in threading.enumerate() if type(thread).__name__ != "_DummyThread"}
    threads = [each for each in innermost if each == ident] + [each for each in innermost if each not in ours | {ident}]
    return _lines(pair for thread in threads for pair in reversed(list(traceback.walk_stack(innermost[thread]))))
