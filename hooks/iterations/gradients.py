"""Reads parameters' gradients, unless another thread may be changing them.

A backward sets `.grad`, and `zero_grad` frees it, without Python's lock. To read it then can crash the process.
"""

from __future__ import annotations

import threading
from typing import Any

from rankprof.hooks.core.locks import BoundedLock
from rankprof.hooks.iterations.tracker import IterationTracker
from rankprof.hooks.timing.timeline import in_backward


class Gradients:
    def __init__(self, tracker: IterationTracker) -> None:
        self.were_unreadable = False
        self._writers: dict[int | None, threading.Thread] = {}  # those that have run a backward, by their ids
        self._lock = BoundedLock()
        tracker.on_move.append(self._writers.clear)

    def backward_begins(self) -> None:
        """A thread's first backward waits for a reading that has begun."""
        if self._writers.get(threading.get_ident()) is not (thread := threading.current_thread()):
            self._lock.run(self._writers.__setitem__, thread.ident, thread)

    def of(self, parameters: list[Any]) -> list[Any]:
        """It is empty if they cannot be read."""
        return self._lock.run(self._read, parameters)

    def _read(self, parameters: list[Any]) -> list[Any]:
        alive = {ident for ident, thread in list(self._writers.items()) if thread.is_alive()}
        # On an accelerator, autograd's own thread runs the backward of a thread that waits for it.
        if len(alive) > (in_backward() or threading.get_ident() in alive):
            self.were_unreadable = True
            return []
        return [each.grad for each in parameters if each.is_leaf]
