"""What the way in which a rank leaves says about its status."""

from __future__ import annotations

import signal
import sys
import threading
from typing import Any

from rankprof.hooks.iterations.tracker import IterationTracker
from rankprof.hooks.core.patches import Function, Patches
from rankprof.hooks.iterations.peaks import is_out_of_memory
from rankprof.schema import CRASHED, FINISHED, OUT_OF_MEMORY, STOPPED

# What a job's own handler exits with, by the shell's convention.
_SIGNAL_CODES = (128 + signal.SIGINT, 128 + signal.SIGTERM)


def status_after(error: BaseException | None) -> str:
    if error is None or isinstance(error, GeneratorExit) or (isinstance(error, SystemExit) and not error.code):
        return FINISHED
    if isinstance(error, KeyboardInterrupt) or (isinstance(error, SystemExit) and error.code in _SIGNAL_CODES):
        return STOPPED
    return OUT_OF_MEMORY if is_out_of_memory(error) else CRASHED


class Exits:
    """Python tells exit handlers nothing of the code that it is leaving with, so calls of `sys.exit` are noted."""

    def __init__(self, tracker: IterationTracker, patches: Patches) -> None:
        self._tracker = tracker
        self._last: tuple[int, Any] | None = None  # how many iterations had ended, and the code
        patches.wrap(sys, "exit", self._wrapper)

    def _wrapper(self, original: Function) -> Function:
        def exit(code: Any = None, /) -> Any:
            if threading.current_thread() is threading.main_thread():
                self._last = self._tracker.ended + len(self._tracker.open), code
            return original(code)

        return exit

    def pending(self) -> SystemExit | None:
        """The last call's, unless the job caught it and trained on."""
        if self._last is None or self._tracker.ended + len(self._tracker.open) > self._last[0]:
            return None
        return SystemExit(self._last[1])
