"""Intervals that nest within a thread: the user's spans, and the calls of watched modules."""

from __future__ import annotations

from rankprof.hooks.guard import guarded
from rankprof.hooks.loop import Loop
from rankprof.hooks.ranges import start_range
from rankprof.hooks.threads import Scope
from rankprof.schema import SPAN

# Far above any real nesting. It bounds what a job costs that opens spans and never closes them.
MAX_DEPTH = 1000


class Spans:
    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._markers = loop.recorder.settings.markers

    @guarded
    def open(self, owner: object, name: str) -> None:
        self._loop.settle()
        if self._loop.timeline is None:
            self._loop.outside += 1
        self.push(owner, SPAN, name)

    def push(self, owner: object, kind: str, name: str) -> None:
        thread, timeline = self._loop.threads.mine(), self._loop.detail
        if len(thread.scopes) >= MAX_DEPTH:
            return
        label = name if kind == SPAN else f"{name} {kind}"
        vendor_range = start_range(self._loop.recorder.device, label) if self._markers else None
        allocated_bytes = None if kind == SPAN else self._loop.peaks.at_module_edge()
        interval = None if timeline is None else timeline.open(kind, name, thread.parent_in(timeline))
        thread.scopes.append(Scope(owner, kind, name, timeline, interval, vendor_range, allocated_bytes))

    def pop(self, owner: object) -> None:
        """Closes the owner's innermost scope, and abandons any that were left open inside it."""
        thread = self._loop.threads.mine()
        for depth in range(len(thread.scopes) - 1, -1, -1):
            scope = thread.scopes[depth]
            if scope.owner is owner:
                if scope.timeline is not None and scope.interval is not None:
                    scope.timeline.close(scope.interval)
                allocated_bytes = None if scope.kind == SPAN else self._loop.peaks.at_module_edge()
                if scope.interval is not None and allocated_bytes is not None and scope.allocated_bytes is not None:
                    scope.interval.extra = {"size_bytes": allocated_bytes - scope.allocated_bytes}
                thread.abandon_above(depth)
                return

    close = guarded(pop)
