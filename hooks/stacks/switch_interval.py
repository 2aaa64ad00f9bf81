"""Lets the sampling thread have Python's lock at the moment that it asks.

A thread gets the lock when the holder lets go, or else after the switch interval of 5 ms. A training thread lets go at
each call of torch, so samples would all fall on those calls, and none on the Python between them. While we sample, the
interval is therefore far shorter. That would change the speed of a job whose own threads compete for the lock, so in
such a job it is left alone.
"""

from __future__ import annotations

import contextlib
import sys
import threading
import time

from rankprof.hooks.core.patches import Patches

_SHORT_S = 31e-6
_UNHURRIED_S = 531e-6  # a sample is described in less time than this
_LOOK_EVERY_NS = 100_000_000
_BUSY_SHARE = 0.15  # of a core
_get, _set = sys.getswitchinterval, sys.setswitchinterval


def _is_short() -> bool:
    return abs(_get() - _SHORT_S) < 2e-6 or abs(_get() - _UNHURRIED_S) < 2e-6


def _may_compete(thread: threading.Thread) -> bool:
    """Autograd's threads take turns with the training thread, and pinning memory does not hold the lock."""
    is_pinning = getattr(getattr(thread, "_target", None), "__name__", None) == "_pin_memory_loop"
    return not (is_pinning or thread.name.startswith("rankprof") or type(thread).__name__ == "_DummyThread")


def _cpu_ns(thread: threading.Thread) -> int:
    """Linux makes a clock's id from the thread's. Asking pthreads for it could crash if the thread had just ended."""
    with contextlib.suppress(OSError):
        return time.clock_gettime_ns(~(thread.native_id or 0) << 3 | 6) if sys.platform == "linux" else 0
    return 0


class SwitchInterval:
    def __init__(self, patches: Patches) -> None:
        self.busy_threads: list[str] = []  # the names of the job's other threads, if together they are busy
        self.other_threads: set[int | None] = set()  # the ids of all those, busy or not
        self._jobs_s = _get()
        self._looked_ns = 0
        self._cpu_ns: dict[threading.Thread, int] = {}
        # A job that saves the interval, to put it back later, must not be given ours.
        patches.wrap(sys, "getswitchinterval", lambda original: lambda: self._jobs_s if _is_short() else original())
        patches.on_undo(self.restore)

    def shorten(self) -> None:
        if self.busy_threads:
            self.restore()
        elif (current_s := _get()) > 2 * _SHORT_S:
            self._jobs_s = self._jobs_s if _is_short() else current_s
            _set(_SHORT_S)

    def relax(self) -> None:
        """Lets us keep the lock between two samples. With the job's own interval, we might not get it back in time."""
        if _is_short():
            _set(_UNHURRIED_S)

    def restore(self) -> None:
        if _is_short():
            _set(self._jobs_s)

    def look_at_threads(self, training_thread: int) -> None:
        now_ns = time.perf_counter_ns()
        if now_ns - self._looked_ns < _LOOK_EVERY_NS:
            return
        threads = (each for each in threading.enumerate() if each.ident != training_thread and _may_compete(each))
        before, self._cpu_ns = self._cpu_ns, {thread: _cpu_ns(thread) for thread in threads}
        self.other_threads = {thread.ident for thread in self._cpu_ns}
        since_ns, self._looked_ns = now_ns - self._looked_ns, now_ns
        shares = {thread.name[:100]: (ns - before.get(thread, ns)) / since_ns for thread, ns in self._cpu_ns.items()}
        is_busy = sum(shares.values()) > (_BUSY_SHARE / 3 if self.busy_threads else _BUSY_SHARE)
        self.busy_threads = sorted(name for name, share in shares.items() if is_busy and share > _BUSY_SHARE / 10)[:8]
