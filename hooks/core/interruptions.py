"""Gives the job an exception that a signal handler has raised inside a callback of ours.

Python runs a handler at the next Python code, which after a long garbage collection is our callback. It drops whatever
such a callback raises, so the job would miss a Ctrl-C, a timeout, or its own exit on SIGTERM.
"""

from __future__ import annotations

import sys
from types import FrameType
from typing import Any, Callable

from rankprof.hooks.core.patches import Function, Patches
from rankprof.hooks.core.stacks import is_interruption, is_ours


def pass_on_interruptions(patches: Patches, on_interruption: Callable[[], object]) -> None:
    def make(original: Function) -> Function:
        def hook(dropped: Any) -> None:
            error, entry = dropped.exc_value, dropped.exc_traceback
            if entry is None or not is_ours(entry.tb_frame.f_globals) or not is_interruption(error):
                original(dropped)
                return
            on_interruption()
            _raise_at_next_call(error)

        return hook

    patches.wrap(sys, "unraisablehook", make)


def _raise_at_next_call(error: BaseException) -> None:
    """Python passes on what a profile function raises, and then removes that function."""

    def deliver(frame: FrameType, event: str, _: object) -> None:
        if not event.endswith(("return", "exception")) and not is_ours(frame.f_globals):
            raise error

    sys.setprofile(deliver)
