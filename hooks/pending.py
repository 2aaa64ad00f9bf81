"""Iterations that have ended on the host. Each is written once the device has finished it too."""

from __future__ import annotations

import collections
import time

from rankprof.hooks.recorder import Recorder
from rankprof.hooks.turns import Turn
from rankprof.schema import RING, UNFINISHED, Detail, SpanLog

# How far the host may run ahead. Past this, the oldest iteration is written without its device times.
MAX_PENDING = 1024


class Pending:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.turns: collections.deque[Turn] = collections.deque()
        self._last_device_ns = 0

    def collect(self) -> None:
        turns = self.turns
        if not self._recorder.device.capturing():
            while turns and (turns[0].timeline.read() or len(turns) > MAX_PENDING):
                self._write(turns.popleft())

    def drain(self, patience_s: float) -> None:
        """Waits for the device for as long as it keeps finishing iterations. It may never finish another."""
        progress_at = time.monotonic()
        while self.turns and time.monotonic() - progress_at < patience_s + 2 * self._last_device_ns / 1e9:
            waiting = len(self.turns)
            self.collect()
            if len(self.turns) < waiting:
                progress_at = time.monotonic()
            else:
                time.sleep(0.001)
        while self.turns:
            self._write(self.turns.popleft())

    def _write(self, turn: Turn) -> None:
        recorder, timeline, phase = self._recorder, turn.timeline, turn.phase
        timeline.release()
        host_ns, turn.device_ns = timeline.durations()
        if turn.on_wrong_device:
            turn.device_ns, timeline.detailed = None, False
        self._last_device_ns = turn.device_ns or self._last_device_ns
        parts_ns = None if turn.device_ns is None or len(timeline.device.indices) > 1 else timeline.parts.totals_ns()
        line = turn.summary(timeline.start.host_ns - recorder.origin_ns, host_ns, parts_ns)
        recorder.write(line)
        if not turn.flags & UNFINISHED and turn.device_ns is not None:
            phase.latest = line
            phase.sampler.watch(turn.device_ns, phase.count)
        if timeline.detailed:
            rows, start = timeline.rows(), timeline.start
            spans = SpanLog(start.host_ns, timeline.span_log) if timeline.span_log else None
            phase.latest_detail = Detail(phase.name, turn.number, rows, timeline.dropped, start.stream, spans)
            recorder.write(phase.latest_detail)
            phase.sampler.has_ring |= any(row.kind == RING for row in rows)
            phase.sampler.learn(phase.latest_detail.size, turn.device_ns or host_ns, timeline.device.asynchronous)
