"""What each of the job's threads has open. On accelerators, backward runs on a thread of its own."""

from __future__ import annotations

import threading
from typing import Any, NamedTuple

from rankprof.hooks.core.stacks import threads_in_python
from rankprof.hooks.devices.ranges import Range
from rankprof.hooks.timing.iteration import OpenIteration
from rankprof.hooks.timing.marks import Interval
from rankprof.hooks.timing.timeline import Timeline, in_backward
from rankprof.schema import BACKWARD, OTHER

_MANY_THREADS = 1000


class Scope(NamedTuple):
    """An open span or module call."""

    owner: object
    kind: str
    name: str
    timeline: Timeline | None
    interval: Interval | None  # None unless the scope is being timed
    vendor_range: Range | None
    allocated_bytes: int | None  # when a module's call began
    quick_depth: int  # the length of the thread's `quick_spans` then


class ThreadState:
    def __init__(self) -> None:
        self.scopes: list[Scope] = []
        self.quick_spans: list[tuple[Any, list[Any] | None]] = []  # each span with the log that holds it, if any
        self.too_deep = 0  # open spans that were not recorded, as too many were open already
        self.parts: list[tuple[object, str]] = []  # each with its owner
        self.background: list[OpenIteration] = []  # its own iterations, if another thread is the training thread
        self.left_out_call: object = None  # stands for its latest inference call that found another one running

    @property
    def part(self) -> str:
        return self.parts[-1][1] if self.parts else BACKWARD if in_backward() else OTHER

    def parent_in(self, timeline: Timeline) -> Interval | None:
        return self.scopes[-1].interval if self.scopes and self.scopes[-1].timeline is timeline else None

    def open_names(self) -> list[str]:
        """The open spans and modules, outermost first. Any thread may call this."""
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
            if len(self.states) >= _MANY_THREADS:  # a job may start threads without end
                for ended in self.states.keys() - set(threads_in_python()):
                    self.states.pop(ended, None)
            return self.states.setdefault(threading.get_ident(), ThreadState())
