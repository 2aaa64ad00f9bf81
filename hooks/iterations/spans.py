"""Intervals that nest within a thread: the user's spans, and the calls of watched modules."""

from __future__ import annotations

import sys
from threading import get_ident
from time import perf_counter_ns
from typing import Any

from rankprof.hooks.core.guard import guarded, skip_dynamo, tracing
from rankprof.hooks.iterations.tracker import IterationTracker
from rankprof.hooks.timing.marks import MAX_INTERVALS
from rankprof.hooks.core.patches import Patches
from rankprof.hooks.devices.ranges import start_range
from rankprof.hooks.timing.threads import Scope
from rankprof.schema import ABANDONED, CLOSED, SPAN

# Far above any real nesting. It bounds what a job costs that opens spans and never closes them.
MAX_DEPTH = 1000
_MAX_LOG_ITEMS = 4 * MAX_INTERVALS


class Spans:
    """Most spans need no event: their iteration has no detail, or runs on the CPU. Those are quick.

    A quick span goes on a list and, with detail, in a flat log. Nothing on that way can fail, so it does
    without the guard, which would cost more than it does.
    """

    def __init__(self, tracker: IterationTracker) -> None:
        self.tracker = tracker
        self._markers = tracker.recorder.settings.markers

    def take_over(self, span: type, patches: Patches) -> None:
        """Gives the class of the API's spans its two methods, which outside a profile do nothing."""
        patches.replace(sys.modules[__name__], "_running", self)
        patches.replace(span, "__enter__", _enter)
        patches.replace(span, "__exit__", _leave)

    @guarded
    def open(self, owner: Any) -> None:
        tracker, had_cut = self.tracker, self.tracker.boundary is not None
        if tracker.closed:
            return
        tracker.confirm_boundary()
        if had_cut and tracker.boundary is None:
            _enter(owner)
        elif tracker.span_log is not None and tracker.detail is not None and len(tracker.span_log) >= _MAX_LOG_ITEMS:
            tracker.detail.dropped += 1
        else:
            tracker.outside += tracker.timeline is None
            self.push(owner, SPAN, owner._name)

    @guarded
    def close(self, owner: object) -> None:
        """Abandons any that were left open inside it."""
        quick = self.tracker.threads.mine().quick_spans
        if not any(each is owner for each, _ in quick):
            self.pop(owner)
            return
        found = False
        while not found:
            span, log = quick.pop()
            found = span is owner
            if log is not None:
                log += CLOSED if found else ABANDONED, perf_counter_ns()

    def push(self, owner: object, kind: str, name: str) -> None:
        thread, timeline = self.tracker.threads.mine(), self.tracker.detail
        if len(thread.scopes) >= MAX_DEPTH:
            return
        vendor_range = None
        if self._markers:
            vendor_range = start_range(self.tracker.recorder.device, name if kind == SPAN else f"{name} {kind}")
        allocated_bytes = None if kind == SPAN else self.tracker.peaks.at_module_edge()
        interval = None if timeline is None else timeline.open(kind, name, thread.parent_in(timeline))
        depth = len(thread.quick_spans)
        thread.scopes.append(Scope(owner, kind, name, timeline, interval, vendor_range, allocated_bytes, depth))

    def pop(self, owner: object) -> None:
        """Closes the owner's innermost scope, and abandons any that were left open inside it."""
        thread = self.tracker.threads.mine()
        for depth in range(len(thread.scopes) - 1, -1, -1):
            scope = thread.scopes[depth]
            if scope.owner is owner:
                if scope.timeline is not None and scope.interval is not None:
                    scope.timeline.close(scope.interval)
                allocated_bytes = None if scope.kind == SPAN else self.tracker.peaks.at_module_edge()
                if scope.interval is not None and allocated_bytes is not None and scope.allocated_bytes is not None:
                    scope.interval.extra = {"size_bytes": allocated_bytes - scope.allocated_bytes}
                thread.abandon_above(depth)
                return


# The two methods are no closures, whose cells Dynamo would have to follow.
_running: Spans | None = None


@skip_dynamo
def _enter(owner: Any) -> None:
    if tracing() or (spans := _running) is None:
        return
    tracker = spans.tracker
    quick, log = tracker.quick_spans, tracker.span_log
    if tracker.quick_thread != get_ident() or len(quick) >= MAX_DEPTH or not (tracker.boundary is None or tracker.cruise_settles()):
        spans.open(owner)
    elif log is None:
        quick.append((owner, None))
    elif len(log) < _MAX_LOG_ITEMS:
        quick.append((owner, log))
        log += owner._name, perf_counter_ns()
    else:
        spans.open(owner)


@skip_dynamo
def _leave(owner: object, kind: object, error: BaseException | None, traceback: object) -> None:
    if tracing() or (spans := _running) is None:
        return
    tracker = spans.tracker
    if error is not None:
        tracker.saw_error(error)
    quick = tracker.quick_spans
    if tracker.quick_thread == get_ident() and quick and quick[-1][0] is owner:
        log = quick.pop()[1]
        if log is not None:
            log += CLOSED, perf_counter_ns()
    else:
        spans.close(owner)
