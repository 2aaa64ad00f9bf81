"""Notes when a hypervisor takes a virtual machine's cores away. The job's own code is not to blame for such a pause."""

from __future__ import annotations

import contextlib
import threading

import psutil

from rankprof.hooks.record.recorder import Recorder
from rankprof.schema import Steal

_LEAST_S = 0.015  # Linux counts in hundredths of a second


class StealMonitor:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._reading = recorder, threading.Lock()
        self._read_ns, self._total_s = 0, 0.0
        self._by_core_s: list[float] = []  # it stays empty on a machine that has never lost a core
        recorder.on_open.append(self._start)

    def _start(self) -> None:
        with contextlib.suppress(OSError, AttributeError):  # only Linux counts it
            self._read_ns, self._total_s = self._recorder.now_ns(), psutil.cpu_times().steal
            self._by_core_s = [each.steal for each in psutil.cpu_times(percpu=True)] if self._total_s else []

    def read(self) -> Steal | None:
        """What was stolen since the last call, if that was much. Any thread may call this."""
        if not self._by_core_s or not self._reading.acquire(blocking=False):
            return None
        try:
            began_ns, self._read_ns = self._read_ns, self._recorder.now_ns()
            before_s, self._total_s = self._total_s, psutil.cpu_times().steal
            if (total_s := self._total_s - before_s) < _LEAST_S:
                return None
            before, self._by_core_s = self._by_core_s, [each.steal for each in psutil.cpu_times(percpu=True)]
        except OSError:
            return None
        finally:
            self._reading.release()
        # A little from each of many cores pauses nothing.
        much_s = sum(now_s - then_s for now_s, then_s in zip(self._by_core_s, before) if now_s - then_s >= _LEAST_S)
        return Steal(began_ns, self._read_ns - began_ns, round(1e9 * min(much_s, total_s))) if much_s else None
