"""Intervals that nest within a thread: the user's spans, and the calls of watched modules."""

from __future__ import annotations

import sys
from threading import get_ident
from time import perf_counter_ns
from typing import Any

from rankprof.hooks.core.errors import JobErrors
from rankprof.hooks.core.guard import guarded, skip_dynamo, tracing
from rankprof.hooks.core.patches import Patches
from rankprof.hooks.devices.ranges import capture_ranges, start_scope
from rankprof.hooks.iterations.peaks import Peaks
from rankprof.hooks.iterations.tracker import IterationTracker
from rankprof.hooks.timing.marks import MAX_INTERVALS
from rankprof.hooks.timing.threads import Scope
from rankprof.schema import ABANDONED, CLOSED, SPAN

# Far above any real nesting. It bounds what a job costs that opens spans and never closes them.
MAX_DEPTH = 1000
_MAX_LOG_ITEMS = 4 * MAX_INTERVALS


class Spans:
    """Most spans need no event: their iteration has no detail, or runs on the CPU. We call those quick.

    A quick span goes on a list and, with detail, in a flat log. Nothing in that can fail, so it runs without the
    guard, which would cost more than the span itself.
    """

    def __init__(self, tracker: IterationTracker, peaks: Peaks, errors: JobErrors) -> None:
        self.tracker, self._peaks, self.errors = tracker, peaks, errors
        self._markers = tracker.recorder.settings.markers

    def take_over(self, span: type, patches: Patches) -> None:
        """Gives the class of the API's spans its two methods, which outside a profile do nothing."""
        patches.replace(sys.modules[__name__], "_running", self)
        patches.replace(span, "__enter__", _enter)
        patches.replace(span, "__exit__", _leave)

    @guarded
    def open(self, owner: Any) -> None:
        tracker, thread = self.tracker, self.tracker.threads.mine()
        if tracker.closed or thread.background:
            return
        tracker.confirm_boundary()
        tracker.recorder.outside_iterations += tracker.timeline is None
        if len(thread.quick_spans) + len(thread.scopes) >= MAX_DEPTH:
            thread.too_deep += 1
        elif tracker.quick_thread != get_ident() or capture_ranges.on:
            self.push(owner, SPAN, owner._name)
        elif tracker.detail is not None and len(tracker.detail.span_log) >= _MAX_LOG_ITEMS:
            tracker.detail.dropped += 1
            thread.quick_spans.append((owner, None))
        else:
            log = None if tracker.detail is None else tracker.detail.span_log
            thread.quick_spans.append((owner, log))
            if log is not None:
                log += owner._name, perf_counter_ns()

    @guarded
    def close(self, owner: object) -> None:
        """Closes a span, and abandons any that were left open inside it."""
        thread = self.tracker.threads.mine()
        quick = thread.quick_spans
        if thread.too_deep and len(quick) + len(thread.scopes) >= MAX_DEPTH:
            thread.too_deep -= 1
            return
        if (thread.scopes and thread.scopes[-1].owner is owner) or all(
            each is not owner for each, _ in reversed(quick)
        ):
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
        if self._markers or capture_ranges.on:
            title = name if kind == SPAN else f"{name} {kind}"
            vendor_range = start_scope(self.tracker.recorder.device, title, self._markers)
        allocated_bytes = None if kind == SPAN else self._peaks.at_module_edge()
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
                allocated_bytes = None if scope.kind == SPAN else self._peaks.at_module_edge()
                if scope.interval is not None and allocated_bytes is not None and scope.allocated_bytes is not None:
                    scope.interval.extra = {"size_bytes": allocated_bytes - scope.allocated_bytes}
                thread.abandon_above(depth)
                return


# The span's two methods read this global. As closures they would have cells, which Dynamo would have to follow.
_running: Spans | None = None


@skip_dynamo
def _enter(owner: Any) -> None:
    if tracing() or (spans := _running) is None:
        return
    tracker = spans.tracker
    quick, detail = tracker.quick_spans, tracker.detail
    if (
        tracker.quick_thread != get_ident()
        or len(quick) >= MAX_DEPTH
        or tracker.boundary is not None
        or capture_ranges.on
    ):
        spans.open(owner)
    elif detail is None:
        quick.append((owner, None))
    elif len(log := detail.span_log) < _MAX_LOG_ITEMS:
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
        spans.errors.saw(error)
    quick = tracker.quick_spans
    if tracker.quick_thread == get_ident() and 0 < len(quick) < MAX_DEPTH and quick[-1][0] is owner:
        log = quick.pop()[1]
        if log is not None:
            log += CLOSED, perf_counter_ns()
    else:
        spans.close(owner)
