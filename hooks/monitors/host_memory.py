"""Follows the host memory of a rank and of its child processes, such as a DataLoader's workers."""

from __future__ import annotations

import contextlib
import time

import psutil

from rankprof.hooks.core.upstream import loaded
from rankprof.schema import HostMemory

_SOONEST_S, _LATEST_S = 0.25, 10.0
_RISE_BYTES = 16 << 20
# The share of a core that readings may take: while the job is young or its memory is rising, and otherwise.
_ALERT_SHARE, _USUAL_SHARE = 0.02, 0.001
_YOUNG_NS = 2 * 10**9


def _workers_bytes() -> int:
    """A forked worker copies each page that it writes to. That leaves its resident size as it was, so we add up
    the pages that only it has. Asking `multiprocessing` for its children would reap those that have ended.
    """
    total = 0
    for child in list(loaded("multiprocessing.process", "_children") or ()):
        with contextlib.suppress(psutil.Error, OSError, ValueError):
            total += 0 if child.pid is None else psutil.Process(child.pid).memory_full_info().uss
    return total


class HostMemoryReader:
    def __init__(self, now_ns: int) -> None:
        self.wait_s = _SOONEST_S  # until the next reading
        self._began_ns, self._highest_bytes = now_ns, 0

    def read(self, now_ns: int) -> HostMemory:
        began_s = time.thread_time()
        reading = HostMemory(now_ns, psutil.Process().memory_info().rss, _workers_bytes())
        taken_s, size_bytes = time.thread_time() - began_s, reading.own_bytes + reading.workers_bytes
        if size_bytes > self._highest_bytes + _RISE_BYTES or now_ns - self._began_ns < _YOUNG_NS:
            self.wait_s = max(_SOONEST_S, self.wait_s / 2, taken_s / _ALERT_SHARE)
        else:
            self.wait_s = min(2 * self.wait_s, max(_LATEST_S, taken_s / _USUAL_SHARE))
        self._highest_bytes = max(self._highest_bytes, size_bytes)
        return reading
