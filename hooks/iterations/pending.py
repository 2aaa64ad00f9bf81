"""Iterations that have ended on the host. Each is written once the device has finished it too."""

from __future__ import annotations

import collections
import time

from rankprof.hooks.record.recorder import Recorder
from rankprof.hooks.timing.iteration import OpenIteration
from rankprof.schema import RING, UNFINISHED, Detail, SpanLog

# How far the host may run ahead. Past this, the oldest iteration is written without its device times.
MAX_PENDING = 1024


class Pending:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.iterations: collections.deque[OpenIteration] = collections.deque()
        self._last_device_ns = 0

    def collect(self) -> None:
        iterations = self.iterations
        if not self._recorder.device.capturing():
            while iterations and (iterations[0].timeline.read() or len(iterations) > MAX_PENDING):
                self._write(iterations.popleft())

    def drain(self, patience_s: float) -> None:
        """Waits for the device for as long as it keeps finishing iterations. It may never finish another."""
        progress_at = time.monotonic()
        while self.iterations and time.monotonic() - progress_at < patience_s + 2 * self._last_device_ns / 1e9:
            waiting = len(self.iterations)
            self.collect()
            if len(self.iterations) < waiting:
                progress_at = time.monotonic()
            else:
                time.sleep(0.001)
        while self.iterations:
            self._write(self.iterations.popleft())

    def _write(self, iteration: OpenIteration) -> None:
        recorder, timeline, phase = self._recorder, iteration.timeline, iteration.phase
        timeline.release()
        host_ns, iteration.device_ns = timeline.durations()
        if iteration.on_wrong_device:
            iteration.device_ns, timeline.detailed = None, False
        self._last_device_ns = iteration.device_ns or self._last_device_ns
        parts_ns = None if iteration.device_ns is None or len(timeline.device.indices) > 1 else timeline.parts.totals_ns()
        line = iteration.summary(timeline.start.host_ns - recorder.origin_ns, host_ns, parts_ns)
        recorder.write(line)
        if not iteration.flags & UNFINISHED and iteration.device_ns is not None:
            phase.latest = line
            phase.sampler.watch(iteration.device_ns, phase.count)
        if timeline.detailed:
            rows, start = timeline.rows(), timeline.start
            spans = SpanLog(start.host_ns, timeline.span_log) if timeline.span_log else None
            phase.latest_detail = Detail(phase.name, iteration.number, rows, timeline.dropped, start.stream, spans)
            recorder.write(phase.latest_detail)
            phase.sampler.has_ring |= any(row.kind == RING for row in rows)
            phase.sampler.learn(phase.latest_detail.size, iteration.device_ns or host_ns, timeline.device.asynchronous)
