"""Iterations: they are begun, gated and ended here, and written once the device has finished them."""

from __future__ import annotations

import collections
import time

from rankprof.hooks.barrier import AFTER, BEFORE, Barrier
from rankprof.hooks.devices.base import Memory
from rankprof.hooks.guard import guarded
from rankprof.hooks.ranges import Range, start_range
from rankprof.hooks.recorder import Recorder
from rankprof.hooks.sampling import Sampler
from rankprof.hooks.threads import Threads, ThreadState
from rankprof.hooks.timeline import Timeline
from rankprof.schema import GATED, UNFINISHED, WARMUP, Detail, Iteration
from rankprof.text import say_once

MAX_PHASES = 256
OTHER_PHASES = "(other phases)"
# How far the host may run ahead. Past this, the oldest iteration is written without its device times.
MAX_PENDING = 1024


class Phase:
    def __init__(self, name: str) -> None:
        self.name = name
        self.count = 0
        self.sampler = Sampler()


class Turn:
    """One iteration, from its beginning until it is written."""

    def __init__(self, owner: object, phase: Phase, flags: int, timeline: Timeline, thread: ThreadState) -> None:
        self.owner, self.phase, self.flags, self.timeline = owner, phase, flags, timeline
        self.number = phase.count
        self.thread, self.depth = thread, len(thread.scopes)
        self.gating = False
        self.vendor_range: Range | None = None
        self.memory = Memory(None, None, None)
        self.device_ns: int | None = None


class Loop:
    """An iteration may hold iterations of other phases, whose time is not counted in it."""

    def __init__(self, recorder: Recorder, threads: Threads) -> None:
        self.recorder, self.threads = recorder, threads
        self.open: list[Turn] = []
        self.timeline: Timeline | None = None  # the innermost open iteration's
        self.detail: Timeline | None = None  # the same, if it has detail
        self.ended = 0
        self.outside = 0  # spans and ring passes that were in no iteration
        self.closed = False
        self._phases: dict[str, Phase] = {}
        self._pending: collections.deque[Turn] = collections.deque()
        self._barrier: Barrier | None = None
        self._last_device_ns = 0

    @guarded
    def begin(self, owner: object, phase_name: str, flags: int | None = None) -> Turn | None:
        """With `flags`, the caller does its own warm-up and gating, and the iteration has detail."""
        if self.closed:
            return None
        if self.recorder.header is None:
            self._first_iteration()
        phase = self._phases.get(phase_name) or self._new_phase(phase_name)
        for turn in self.open:
            if turn.phase is phase:
                say_once(f"a {phase_name!r} iteration began inside another, which is left out of the timings")
                self.end(turn.owner, finished=False)
                break
        if self.open:
            self.open[-1].timeline.pause()
        return self._begin(owner, phase, flags)

    @guarded
    def end(self, owner: object, finished: bool = True) -> None:
        if self._end(owner, finished) is not None:
            self._return_to_outer()

    @guarded
    def advance(self, owner: object) -> None:
        """Ends an iteration and begins the next, without returning to the iteration around them."""
        turn = self._end(owner, finished=True)
        if turn is not None:
            self._begin(owner, turn.phase, None)

    @guarded
    def cancel(self, owner: object) -> None:
        """Takes back an iteration that found no more data."""
        turn = self._end(owner, finished=False, keep=False)
        if turn is not None:
            turn.phase.count -= 1
            self._return_to_outer()

    def _first_iteration(self) -> None:
        place = self.recorder.open()
        assert self.recorder.header is not None
        if self.recorder.settings.barrier:
            self._barrier = Barrier(place, self.recorder.header.run_id)

    def _new_phase(self, name: str) -> Phase:
        name = name if len(self._phases) < MAX_PHASES else OTHER_PHASES
        return self._phases.setdefault(name, Phase(name))

    def _begin(self, owner: object, phase: Phase, given_flags: int | None) -> Turn:
        recorder = self.recorder
        recorder.find_device()
        gating = given_flags is None and self._barrier is not None and self._barrier.on
        flags = given_flags if given_flags is not None else WARMUP if phase.count < recorder.settings.warmup else 0
        if gating and self._gate(BEFORE):
            flags |= GATED
        vendor_range = None
        if recorder.settings.markers and given_flags is None:
            vendor_range = start_range(recorder.device, f"{phase.name}_iter_{phase.count}")
        detailed = gating or given_flags is not None or phase.sampler.wants(phase.count)
        turn = Turn(owner, phase, flags, Timeline(recorder.device, detailed), self.threads.mine())
        turn.gating, turn.vendor_range = gating, vendor_range
        phase.count += 1
        self.open.append(turn)
        self._point_at(turn.timeline)
        return turn

    def _end(self, owner: object, finished: bool, keep: bool = True) -> Turn | None:
        if not self.open or (self.open[-1].owner is not owner and all(turn.owner is not owner for turn in self.open)):
            return None
        while self.open[-1].owner is not owner:
            self._end(self.open[-1].owner, finished=False)
        turn = self.open.pop()
        turn.timeline.finish()
        self._point_at(None)
        turn.thread.abandon_above(turn.depth)
        if turn.vendor_range is not None:
            turn.vendor_range.end()
        if turn.gating and not self._gate(AFTER, wait=finished):
            turn.flags &= ~GATED
        if not finished:
            turn.flags |= UNFINISHED
        if keep:
            self.recorder.find_device()
            turn.memory = self.recorder.memory.read(self.recorder.device)
            self._pending.append(turn)
            self.ended += 1
        else:
            turn.timeline.release()
        self.collect()
        return turn

    def _point_at(self, timeline: Timeline | None) -> None:
        self.timeline = timeline
        self.detail = timeline if timeline is not None and timeline.detailed else None

    def _return_to_outer(self) -> None:
        if self.open:
            timeline = self.open[-1].timeline
            if not self.recorder.device.capturing():
                timeline.read()  # or a long inner loop would use up the events
            timeline.resume()
            self._point_at(timeline)

    def _gate(self, which: str, wait: bool = True) -> bool:
        assert self._barrier is not None
        wait = wait and not self.recorder.device.capturing()
        if wait and self._barrier.on:
            self.recorder.device.synchronize()
        return self._barrier.meet(which, wait)

    def collect(self) -> None:
        """Writes the iterations that the device has finished."""
        if self.recorder.device.capturing():
            return
        while self._pending and (self._pending[0].timeline.read() or len(self._pending) > MAX_PENDING):
            self._write(self._pending.popleft())

    collect_now = guarded(collect)

    def _write(self, turn: Turn) -> None:
        timeline, phase = turn.timeline, turn.phase
        timeline.release()
        host_ns, turn.device_ns = timeline.durations()
        self._last_device_ns = turn.device_ns or self._last_device_ns
        at_ns = timeline.start.host_ns - self.recorder.origin_ns
        line = Iteration(phase.name, turn.number, at_ns, host_ns, turn.device_ns, turn.flags, *turn.memory)
        self.recorder.write(line)
        if timeline.detailed:
            rows = timeline.rows()
            if rows or timeline.dropped:
                self.recorder.write(Detail(phase.name, turn.number, rows, timeline.dropped))
            phase.sampler.learn(len(rows), turn.device_ns or host_ns, timeline.device.asynchronous)

    def leave_barrier(self) -> None:
        if self._barrier is not None:
            self._barrier.leave()

    @guarded
    def close(self, patience_s: float) -> None:
        """Waits for the device for as long as it keeps finishing iterations. It may never finish another."""
        self.leave_barrier()
        if self.open:
            self._end(self.open[0].owner, finished=False)
        self.closed = True
        progress_at = time.monotonic()
        while self._pending and time.monotonic() - progress_at < patience_s + 2 * self._last_device_ns / 1e9:
            waiting = len(self._pending)
            self.collect()
            if len(self._pending) < waiting:
                progress_at = time.monotonic()
            else:
                time.sleep(0.001)
        while self._pending:
            self._write(self._pending.popleft())
