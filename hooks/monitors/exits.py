"""Works out a rank's status from the way in which its process exits."""

from __future__ import annotations

import ctypes
import dis
import os
import sys
import threading
from pathlib import Path
from types import FrameType
from typing import Any

from rankprof.hooks.core.errors import chain_of
from rankprof.hooks.core.guard import guarded
from rankprof.hooks.core.patches import Function, Patches
from rankprof.hooks.core.stacks import calling_frames
from rankprof.hooks.iterations.peaks import is_out_of_memory
from rankprof.hooks.iterations.tracker import IterationTracker
from rankprof.redaction import error_text
from rankprof.schema import (
    CRASHED,
    EARLIER_EXCEPTION,
    EXCEPTION,
    FINISHED,
    OUT_OF_MEMORY,
    SIGNAL_EXIT_CODES,
    STOPPED,
    Incident,
)


def status_after(error: BaseException | None) -> str:
    if error is None or isinstance(error, GeneratorExit) or (isinstance(error, SystemExit) and not error.code):
        return FINISHED
    if isinstance(error, KeyboardInterrupt) or (isinstance(error, SystemExit) and error.code in SIGNAL_EXIT_CODES):
        return STOPPED
    return OUT_OF_MEMORY if is_out_of_memory(error) else CRASHED


def _is_the_script(frame: FrameType) -> bool:
    return frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") == "__main__"


def write_status_at_exit(path: Path) -> None:
    """Has the C library append the process's exit status to a file, as one byte, after Python has shut down."""
    libc = ctypes.CDLL(None)
    if hasattr(libc, "on_exit"):  # only glibc has it
        libc.fopen.restype = ctypes.c_void_p
        if file := libc.fopen(os.fsencode(path), b"ae"):
            libc.on_exit(libc.fputc, ctypes.c_void_p(file))


class Exits:
    """Python tells exit handlers nothing of the code that it is leaving with, so calls of `sys.exit` are noted."""

    def __init__(self, tracker: IterationTracker, patches: Patches) -> None:
        self._tracker = tracker
        self._last: tuple[int, Any] | None = None  # how many iterations had ended, and the code
        self._handled: list[str] = []  # the exceptions in whose handler that call was
        # A script's outermost frame has only globals, so holding it keeps nothing alive.
        self._script = next((each for each in calling_frames() if _is_the_script(each)), None)
        patches.wrap(sys, "exit", self._wrapper)

    def _wrapper(self, original: Function) -> Function:
        def exit(code: Any = None, /) -> Any:
            if threading.current_thread() is threading.main_thread():
                self._note(code, sys.exc_info()[1])
            return original(code)

        return exit

    @guarded
    def _note(self, code: Any, handled: BaseException | None) -> None:
        self._last = self._tracker.ended + len(self._tracker.open), code
        self._handled = chain_of(handled)

    def incidents(self, error: BaseException | None, at_ns: int) -> list[Incident]:
        """For the exception that ends the run, and before it those that led to it."""
        chain = chain_of(error)
        earlier = chain[:-1] or self._handled * isinstance(error, SystemExit)
        kinds = [EARLIER_EXCEPTION] * len(earlier) + [EXCEPTION]
        return [Incident(at_ns, kind, error_text(text)) for kind, text in zip(kinds, earlier + chain[-1:])]

    @property
    def status_is_unknown(self) -> bool:
        """Whether the script ended in a `SystemExit` that did not come from `sys.exit`. Ask only at exit."""
        script = self._script
        if script is None or self.pending() is not None or script in calling_frames():
            return False
        return not dis.opname[script.f_code.co_code[script.f_lasti]].startswith("RETURN")

    def pending(self) -> SystemExit | None:
        """The exception of the last `sys.exit`, unless the job caught it and trained on."""
        if self._last is None or self._tracker.ended + len(self._tracker.open) > self._last[0]:
            return None
        return SystemExit(self._last[1])
