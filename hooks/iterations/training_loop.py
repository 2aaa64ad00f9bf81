"""Finds the lines of the job's training loop, so that after a hang a rank can be seen to have left it."""

from __future__ import annotations

from types import CodeType

from rankprof.hooks.core.bytecode import loop_around
from rankprof.hooks.core.stacks import calling_frames, frame_text, shared_depth


def training_loop(forward_callers: list[tuple[CodeType, int, int]]) -> list[str] | None:
    """Call this in an optimizer's step. It gives the two ends of the outermost loop round the forward and the step.

    A rank that has left only an inner loop may just be between two epochs.
    """
    stepping = [(frame.f_code, frame.f_lasti) for frame in calling_frames()][::-1]
    forwarding = [(code, offset) for code, _, offset in forward_callers]
    for (code, at_step), (_, at_forward) in zip(stepping[: shared_depth(stepping, forwarding)], forwarding):
        if lines := loop_around(code, *sorted((at_step, at_forward))):
            return [frame_text(code.co_filename, line, code.co_name) for line in lines]
    return None
