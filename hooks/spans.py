"""Intervals that nest within a thread: the user's spans, and the calls of watched modules."""

from __future__ import annotations

from threading import get_ident
from time import perf_counter_ns

from rankprof.hooks.guard import guard, guarded, hidden, tracing
from rankprof.hooks.loop import Loop
from rankprof.hooks.marks import MAX_INTERVALS
from rankprof.hooks.ranges import start_range
from rankprof.hooks.threads import QUICK_ITEMS, Scope
from rankprof.schema import ABANDONED, CLOSED, SPAN

# Far above any real nesting. It bounds what a job costs that opens spans and never closes them.
MAX_DEPTH = 1000
_MAX_QUICK_ITEMS = QUICK_ITEMS * MAX_DEPTH
_MAX_LOG_ITEMS = 4 * MAX_INTERVALS


class Spans:
    """Most spans need no event: their iteration has no detail, or runs on the CPU. Those are quick.

    A quick span goes on a flat list and, with detail, in a flat log. `open` and `close` call nothing written in Python
    on the way, so they can do without the guard, which would cost more than they do.
    """

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._markers = loop.recorder.settings.markers

    @hidden
    def open(self, owner: object, name: str) -> None:
        if tracing():
            return
        loop = self._loop
        try:
            quick, log = loop.quick_spans, loop.span_log
            if loop.quick_thread == get_ident() and loop.cut is None and len(quick) < _MAX_QUICK_ITEMS:
                if log is None:
                    quick += name, None, owner
                    return
                if len(log) < _MAX_LOG_ITEMS:
                    quick += name, log, owner
                    log.append(name)
                    log.append(perf_counter_ns())
                    return
        except Exception as error:  # noqa: BLE001
            guard.fail(error)
        self._open(owner, name)

    @hidden
    def close(self, owner: object) -> None:
        if tracing():
            return
        try:
            quick = self._loop.quick_spans
            if quick and quick[-1] is owner and self._loop.quick_thread == get_ident():
                quick.pop()
                log = quick.pop()
                quick.pop()
                if log is not None:
                    log.append(CLOSED)
                    log.append(perf_counter_ns())
                return
        except Exception as error:  # noqa: BLE001
            guard.fail(error)
        self._close(owner)

    @guarded
    def _open(self, owner: object, name: str) -> None:
        loop, had_cut = self._loop, self._loop.cut is not None
        loop.settle()
        if had_cut and loop.cut is None:
            self.open(owner, name)
        elif loop.span_log is not None and loop.detail is not None and len(loop.span_log) >= _MAX_LOG_ITEMS:
            loop.detail.dropped += 1
        else:
            loop.outside += loop.timeline is None
            self.push(owner, SPAN, name)

    @guarded
    def _close(self, owner: object) -> None:
        """Abandons any that were left open inside it."""
        quick = self._loop.threads.mine().quick_spans
        if not any(each is owner for each in quick[QUICK_ITEMS - 1 :: QUICK_ITEMS]):
            self.pop(owner)
            return
        found = False
        while not found:
            log, found = quick[-2], quick[-1] is owner
            del quick[-QUICK_ITEMS:]
            if log is not None:
                log += CLOSED if found else ABANDONED, perf_counter_ns()

    def push(self, owner: object, kind: str, name: str) -> None:
        thread, timeline = self._loop.threads.mine(), self._loop.detail
        if len(thread.scopes) >= MAX_DEPTH:
            return
        vendor_range = None
        if self._markers:
            vendor_range = start_range(self._loop.recorder.device, name if kind == SPAN else f"{name} {kind}")
        allocated_bytes = None if kind == SPAN else self._loop.peaks.at_module_edge()
        interval = None if timeline is None else timeline.open(kind, name, thread.parent_in(timeline))
        depth = len(thread.quick_spans)
        thread.scopes.append(Scope(owner, kind, name, timeline, interval, vendor_range, allocated_bytes, depth))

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
