"""Says where a rank is while no iteration ends, and where it was when it failed. It makes no device call."""

from __future__ import annotations

import threading
from typing import Callable

from rankprof.hooks.core.errors import JobErrors, identity
from rankprof.hooks.core.guard import guarded
from rankprof.hooks.core.stacks import stack_of_error, stack_of_thread
from rankprof.hooks.iterations.batches import Batches
from rankprof.hooks.iterations.tracker import IterationTracker
from rankprof.schema import OTHER, Heartbeat, Issued

EVERY_NS = 2_000_000_000
_AFTER_A_CHANGE_NS = 300_000_000
_YOUNG_NS = 100_000_000  # while an iteration is this young, the line of the one before says enough
_STACK_EVERY_NS = 6_000_000_000
_MAX_OPEN = 32
_ALL_NAMES = 1000


class HeartbeatMonitor:
    def __init__(self, tracker: IterationTracker, errors: JobErrors, batches: Batches) -> None:
        self.issued: Callable[[int], tuple[Issued, ...]] = lambda names: ()
        self._tracker, self._batches = tracker, batches
        self._ended, self._progress = -1, 0
        self._operations: tuple[Issued, ...] = ()
        self._moved_ns = self._beat_ns = self._stack_ns = 0
        self._written: Heartbeat | None = None  # since the last iteration
        self._stack: tuple[str, ...] = ()  # the last stack that was written in this stall
        self._at_error: tuple[object, int, Heartbeat] | None = None  # its identity, and how many iterations had begun
        errors.observers.append(self._note_error)

    def _position(self, names: int) -> Heartbeat:
        tracker = self._tracker
        iterations, threads = list(tracker.open), list(tracker.threads.states.values())
        scopes = [name[:200] for thread in threads for name in thread.open_names()]
        parts = [part for thread in threads for _, part in list(thread.parts)]
        phase, number = (iterations[-1].phase.name[:200], tracker.current_number) if iterations else (None, None)
        part = parts[-1] if parts else OTHER
        now_ns = tracker.recorder.now_ns()
        place = scopes[:_MAX_OPEN], phase, number, part
        return Heartbeat(now_ns, now_ns - self._moved_ns, *place, self.issued(names), (), *self._batches.progress)

    def beat(self) -> Heartbeat | None:
        """Returns a heartbeat if one is due. It runs on the writer's thread."""
        tracker, now_ns = self._tracker, self._tracker.recorder.now_ns()
        if tracker.ended != self._ended:
            self._ended, self._written, self._stack = tracker.ended, None, ()
            self._moved_ns, self._beat_ns = now_ns, now_ns - _AFTER_A_CHANGE_NS
            iterations = tracker.open[-1:]
            if not iterations or now_ns + tracker.recorder.origin_ns - iterations[0].timeline.start.host_ns < _YOUNG_NS:
                return None
        position = self._position(names=1)
        if (position.operations, tracker.progress) != (self._operations, self._progress):
            self._operations, self._progress = position.operations, tracker.progress
            self._moved_ns, self._stack = now_ns, ()
        changed = self._written is None or position[2:] != self._written[2:]
        if now_ns - self._beat_ns < (_AFTER_A_CHANGE_NS if changed else EVERY_NS):
            return None
        self._beat_ns, self._written = now_ns, position
        idle_ns = now_ns - self._moved_ns
        if idle_ns < EVERY_NS:
            return position._replace(idle_ns=idle_ns)
        operations, stack = self.issued(_ALL_NAMES), self._new_stack(now_ns)
        return position._replace(idle_ns=idle_ns, operations=operations, stack=stack, device_idle=self._is_idle())

    def _is_idle(self) -> bool:
        """The stack sampler follows an overdue iteration, and asks the device."""
        timeline, moved_ns = self._tracker.newest, self._tracker.recorder.origin_ns + self._moved_ns
        return timeline is not None and any(each.is_idle and each.at_ns > moved_ns for each in timeline.samples[-1:])

    def _new_stack(self, now_ns: int) -> tuple[str, ...]:
        if self._stack and now_ns - self._stack_ns < _STACK_EVERY_NS:
            return ()
        iterations = list(self._tracker.open)
        stack = stack_of_thread(iterations[-1].timeline.thread if iterations else threading.main_thread().ident)
        if stack == self._stack:
            return ()
        self._stack, self._stack_ns = stack, now_ns
        return stack

    def _note_error(self, error: BaseException) -> None:
        """Notes where the rank is when we first see an error, which is nearest to where it was raised."""
        begun = self._tracker.ended + len(self._tracker.open)
        known = self._at_error is not None and self._at_error[1] >= begun
        if self._at_error is None or not known or self._at_error[0] not in map(identity, (error, error.__context__)):
            self._at_error = identity(error), begun, self._position(_ALL_NAMES)

    @guarded
    def last_beat(self, error: BaseException | None) -> Heartbeat | None:
        """A rank that ends well still says what it issued, as others may be waiting for more."""
        if error is None or self._at_error is None:
            position = self._position(names=1)
            return position if position.operations else None
        return self._at_error[2]._replace(stack=stack_of_error(error))
