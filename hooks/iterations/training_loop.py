"""Finds the lines of the job's training loop, so that after a hang a rank can be seen to have left it."""

from __future__ import annotations

from types import CodeType

from rankprof.hooks.core.bytecode import loop_around
from rankprof.hooks.core.stacks import calling_frames, frame_text


def training_loop(forward_callers: list[tuple[CodeType, int, int]]) -> list[str] | None:
    """Call this in an optimizer's step. It gives the two ends of the outermost loop round the forward and the step.

    A rank that has left only an inner loop may just be between two epochs.
    """
    for frame, (code, _, offset) in zip(reversed(list(calling_frames())), forward_callers):
        if frame.f_code is not code:
            break
        if lines := loop_around(code, *sorted((offset, frame.f_lasti))):
            return [frame_text(code.co_filename, line, code.co_name) for line in lines]
        if frame.f_lasti != offset:
            break
    return None
