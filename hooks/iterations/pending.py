"""Iterations that have ended on the host. Each is written once the device has finished it too."""

from __future__ import annotations

import collections
import threading
import time

from rankprof.hooks.iterations.phases import Phases
from rankprof.hooks.record.recorder import Recorder
from rankprof.hooks.timing.iteration import OpenIteration
from rankprof.hooks.timing.stack_samples import finished
from rankprof.schema import RING, UNFINISHED, Detail, SpanLog, Stacks

# How far the host may run ahead. Past this, the oldest iteration is written without its device times.
MAX_PENDING = 1024
_QUICK_TO_READ = 32  # intervals


class Pending:
    def __init__(self, recorder: Recorder, phases: Phases) -> None:
        self._recorder, self._phases = recorder, phases
        self._iterations: collections.deque[OpenIteration] = collections.deque()
        self._collecting = threading.Lock()
        self._last_device_ns = 0

    def add(self, iteration: OpenIteration) -> None:
        if iteration.detailed:  # the sampler must decide on the next iteration before the device has finished this one
            timeline, sampler = iteration.timeline, iteration.phase.sampler
            sampler.has_ring |= any(interval.kind == RING for interval in timeline.intervals)
            sampler.count_samples(len(timeline.samples), sum(each.starved_at is not None for each in timeline.samples))
            is_behind = any(each.timeline.is_running for each in list(self._iterations)[-1:])
            rows = len(timeline.intervals)
            sampler.estimate_distortion(rows, timeline.host_ns, timeline.device.asynchronous, is_behind)
        self._iterations.append(iteration)

    def copy(self) -> list[OpenIteration]:
        """The oldest comes first. Any thread may ask."""
        return list(self._iterations)

    def collect(self, only_quick: bool = False) -> None:
        """Writes what the device has finished. While an iteration's clock runs, pass `only_quick`."""
        iterations = self._iterations
        if not iterations or not self._collecting.acquire(blocking=False):
            return
        try:
            while iterations and not (timeline := iterations[0].timeline).device.capturing():
                if only_quick and len(timeline.intervals) > _QUICK_TO_READ:
                    break
                if not timeline.read() and len(iterations) <= MAX_PENDING:
                    break
                self._write(iterations.popleft())
        finally:
            self._collecting.release()

    def drain(self, patience_s: float) -> None:
        """Waits for the device for as long as it keeps finishing iterations. It may never finish another."""
        progress_at = time.monotonic()
        while self._iterations and time.monotonic() - progress_at < patience_s + 2 * self._last_device_ns / 1e9:
            waiting = len(self._iterations)
            self.collect()
            if len(self._iterations) < waiting:
                progress_at = time.monotonic()
            else:
                time.sleep(0.001)
        while self._iterations:
            self._write(self._iterations.popleft())

    def _write(self, iteration: OpenIteration) -> None:
        recorder, timeline, phase = self._recorder, iteration.timeline, iteration.phase
        timeline.release()
        if phase.is_discarded:
            return
        host_ns, device_ns = timeline.durations()
        if iteration.on_wrong_device:
            device_ns, timeline.detailed = None, False
        iteration.device_ns, self._last_device_ns = device_ns, device_ns or self._last_device_ns
        has_parts = device_ns is not None and not timeline.device.companions and not phase.in_background
        parts_ns = timeline.parts.totals_ns() if has_parts else None
        if timeline.parts.has_data and not phase.loads_data:
            phase.loads_data = True
            self._phases.set_fact(phase.name, "loads_data", True)
        line = iteration.summary(timeline.start.host_ns - recorder.origin_ns, host_ns, parts_ns)
        recorder.write(line)
        if not iteration.flags & UNFINISHED and device_ns is not None:
            phase.latest = line
            phase.sampler.watch(device_ns, iteration.number, phase.count)
        if timeline.sampled or timeline.samples:
            samples = finished(timeline.samples, timeline.parts.least_lag_ns)
            recorder.write(Stacks(phase.name, iteration.number, timeline.sampled, samples, timeline.parts.host_ns))
        if timeline.detailed:
            spans = SpanLog(timeline.start.host_ns, timeline.span_log) if timeline.span_log else None
            rows, stream = timeline.rows(), timeline.start.stream
            detail = Detail(phase.name, iteration.number, rows, timeline.dropped, stream, spans, timeline.own_ns)
            phase.latest_detail = detail
            recorder.write(detail)
            own_ns = timeline.own_ns if iteration.number else 0  # the first iteration also sets everything up
            phase.sampler.learn(
                detail.size, device_ns or host_ns, timeline.device.asynchronous, timeline.exposed_share, own_ns
            )
