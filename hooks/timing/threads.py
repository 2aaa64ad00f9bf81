"""What each of the job's threads has open. On accelerators, backward runs on a thread of its own."""

from __future__ import annotations

import sys
import threading
from typing import TYPE_CHECKING, Any, NamedTuple

from rankprof.hooks.timing.marks import Interval
from rankprof.hooks.devices.ranges import Range
from rankprof.hooks.timing.timeline import Timeline, in_backward
from rankprof.schema import BACKWARD, OTHER

if TYPE_CHECKING:
    from rankprof.hooks.comms.work import PendingWork
    from rankprof.hooks.rings.call import AttentionCall
    from rankprof.hooks.rings.marked import MarkedPass

_MANY_THREADS = 1000


class Scope(NamedTuple):
    """An open span or module call."""

    owner: object
    kind: str
    name: str
    timeline: Timeline | None
    interval: Interval | None  # None unless it is being timed
    vendor_range: Range | None
    allocated_bytes: int | None  # when a module's call began
    quick_depth: int  # the length of the thread's `quick_spans` then


class ThreadState:
    def __init__(self) -> None:
        self.scopes: list[Scope] = []
        self.quick_spans: list[tuple[Any, list[Any] | None]] = []  # each with the log that it is in
        self.parts: list[tuple[object, str]] = []  # each with its owner
        self.ring: MarkedPass | None = None
        self.calls: list[AttentionCall] = []  # that may be passes of attention
        self.batch: PendingWork | None = None
        self.in_wrapper = False  # what the dispatcher sees now has been counted already
        self.has_issued = False  # a collective

    @property
    def part(self) -> str:
        return self.parts[-1][1] if self.parts else BACKWARD if in_backward() else OTHER

    @property
    def found_call(self) -> AttentionCall | None:
        """The innermost, unless a marked pass is open, since markers win."""
        return self.calls[-1] if self.calls and self.ring is None else None

    def parent_in(self, timeline: Timeline) -> Interval | None:
        return self.scopes[-1].interval if self.scopes and self.scopes[-1].timeline is timeline else None

    def open_names(self) -> list[str]:
        """Outermost first. Safe to call from any thread."""
        quick = [(depth, span._name) for depth, (span, _) in enumerate(list(self.quick_spans))]
        scopes = [(scope.quick_depth - 0.5, scope.name) for scope in list(self.scopes)]
        return [name for _, name in sorted([*quick, *scopes], key=lambda pair: pair[0])]

    def abandon_above(self, depth: int) -> None:
        """Forgets scopes that were never closed. Their rows keep no duration."""
        while len(self.scopes) > depth:
            vendor_range = self.scopes.pop().vendor_range
            if vendor_range is not None:
                vendor_range.end()


class Threads:
    def __init__(self) -> None:
        # Not a `threading.local`, because the heartbeat reads every thread's.
        self.states: dict[int, ThreadState] = {}

    def mine(self) -> ThreadState:
        try:
            return self.states[threading.get_ident()]
        except KeyError:
            if len(self.states) >= _MANY_THREADS:
                self._forget_ended()
            return self.states.setdefault(threading.get_ident(), ThreadState())

    def _forget_ended(self) -> None:
        """A job may start threads without end."""
        for ident in self.states.keys() - sys._current_frames().keys():
            self.states.pop(ident, None)
