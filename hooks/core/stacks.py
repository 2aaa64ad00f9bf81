"""Python stacks as text, outermost frame first, without our own frames."""

from __future__ import annotations

import sys
import threading
import traceback
from collections.abc import Iterable
from types import FrameType

_MAX_FRAMES = 48


def _lines(frames: Iterable[tuple[FrameType, int]]) -> tuple[str, ...]:
    lines = [
        f"{frame.f_code.co_filename[-200:]}:{line} in {frame.f_code.co_name[:100]}"
        for frame, line in frames
        if not str(frame.f_globals.get("__name__")).startswith("rankprof.")
    ]
    return tuple(lines[-_MAX_FRAMES:])


def hide_our_frames(error: BaseException) -> None:
    """Takes our wrappers out of the job's traceback. Before Python 3.11, the outermost stays if it raises again."""
    entries = []
    entry = error.__traceback__
    while entry is not None:
        entries += [entry] * (not str(entry.tb_frame.f_globals.get("__name__")).startswith("rankprof.hooks."))
        entry = entry.tb_next
    for entry, following in zip(entries, [*entries[1:], None]):
        entry.tb_next = following
    error.__traceback__ = entries[0] if entries else None


def stack_of_error(error: BaseException) -> tuple[str, ...]:
    return _lines(traceback.walk_tb(error.__traceback__))


def stack_of_thread(ident: int | None) -> tuple[str, ...]:
    """On an accelerator backward runs on a thread that Python did not start, whose frames then follow."""
    innermost = sys._current_frames()
    ours = {thread.ident for thread in threading.enumerate() if type(thread).__name__ != "_DummyThread"}
    threads = [each for each in innermost if each == ident] + [each for each in innermost if each not in ours | {ident}]
    return _lines(pair for thread in threads for pair in reversed(list(traceback.walk_stack(innermost[thread]))))
