"""A shorter way through marked iterations on the CPU that take under 10 ms.

The loop's chores at a boundary (reading memory, looking for a device or a newly imported framework) would be much of
such an iteration. So they are done every 10 ms, and in between one iteration's objects serve the next.
"""

from __future__ import annotations

from threading import get_ident
from time import perf_counter_ns

from rankprof.hooks.counts import Counts
from rankprof.hooks.guard import guarded
from rankprof.hooks.loop import Loop
from rankprof.hooks.turns import Turn

_CHORES_EVERY_NS = 10_000_000


class Express:
    """It takes the place of the loop's `begin`, `end` and `advance`, and falls back on them."""

    def __init__(self, loop: Loop) -> None:
        self._loop, self._recorder = loop, loop.recorder
        self._spare: Turn | None = None
        self._chores_due_ns = 0

    @guarded
    def begin(self, owner: object, phase_name: str) -> None:
        if not self._begin(owner, phase_name):
            self._loop.begin(owner, phase_name)

    @guarded
    def end(self, owner: object, finished: bool) -> None:
        if not (finished and self._end(owner)):
            self._loop.end(owner, finished)
            self._chores_due_ns = perf_counter_ns() + _CHORES_EVERY_NS

    @guarded
    def advance(self, owner: object) -> None:
        if self._end(owner) and self._spare is not None:
            self.begin(owner, self._spare.phase.name)
        else:
            self._loop.advance(owner)
            self._chores_due_ns = perf_counter_ns() + _CHORES_EVERY_NS

    def _begin(self, owner: object, phase_name: str) -> bool:
        loop, turn, self._spare = self._loop, self._spare, None
        if turn is None or loop.open or loop.closed or loop.captures.requests:
            return False
        phase, timeline, thread = turn.phase, turn.timeline, turn.thread
        if phase.name != phase_name or timeline.thread != get_ident() or phase.sampler.wants(phase.count):
            return False
        if thread.parts or (now_ns := perf_counter_ns()) > self._chores_due_ns:
            return False
        turn.owner, turn.number, turn.counts = owner, phase.count, Counts()
        turn.depth, turn.quick_depth = len(thread.scopes), len(thread.quick_spans)
        turn.worked = turn.updated = False
        phase.count += 1
        timeline.restart(now_ns)
        loop.open.append(turn)
        loop.point_at(timeline)
        return True

    def _end(self, owner: object) -> bool:
        loop, now_ns = self._loop, perf_counter_ns()
        if now_ns > self._chores_due_ns or len(loop.open) != 1 or loop.detail is not None or loop.peaks.following:
            return False
        turn = loop.open[0]
        timeline, thread = turn.timeline, turn.thread
        if turn.owner is not owner or turn.flags or turn.gating or turn.vendor_range or timeline.device.asynchronous:
            return False
        parts_ns = timeline.parts.on_the_host(timeline.start, now_ns)
        if parts_ns is None or len(thread.scopes) != turn.depth or len(thread.quick_spans) != turn.quick_depth:
            return False
        loop.open.pop()
        loop.point_at(None)
        loop.ended += 1
        start_ns, recorder = timeline.start.host_ns, self._recorder
        turn.memory, turn.device_ns = loop.last_memory, now_ns - start_ns
        summary = turn.phase.latest = turn.summary(start_ns - recorder.origin_ns, now_ns - start_ns, parts_ns)
        recorder.write(summary)
        self._spare = turn
        return True
