"""One iteration in flight: marks that are placed as the host goes, and read once the device has passed them."""

from __future__ import annotations

from threading import get_ident
from time import perf_counter_ns
from typing import Any, cast

import torch

from rankprof.hooks.devices.accelerator import Accelerator
from rankprof.hooks.devices.base import Device
from rankprof.hooks.timing.marks import MAX_INTERVALS, Interval, Mark, device_ns_between
from rankprof.hooks.timing.part_times import PartTimes
from rankprof.schema import COMPUTE, OTHER, PAUSED, Row

# Detail stops when only this many events are left, so that iterations can still be timed.
RESERVED_EVENTS = 4096
# Two events in a row are never this far apart unless the stream was held between them.
_HELD_NS = 20_000
# A part that starts this soon after a send or receive is taken to be the computation that hides it.
_JUST_NS = 1_000_000
# In an iteration that goes on and on, events are read once there are this many edges.
_MANY_EDGES = 512


_graph_task = getattr(torch._C, "_current_graph_task_id", None)


def in_backward() -> bool:
    return torch._C._current_autograd_node() is not None if _graph_task is None else bool(_graph_task() != -1)


class Timeline:
    def __init__(self, device: Device, detailed: bool, part: str = OTHER) -> None:
        self.device = device
        self.detailed = detailed
        self.intervals: list[Interval] = []
        self.span_log: list[Any] = []  # see `SpanLog`
        self.dropped = 0
        self.full = False
        self.held: list[list[Any]] = []  # lists of tensors, which are emptied once every event has been passed
        self.transfer_streams: set[int | None] = set()  # on which transfers have been issued
        self.end: Mark | None = None
        self.thread = get_ident()
        self._unread: list[Mark] = []
        # With one work queue: the mark before transfers that no computation follows yet, and when the last was issued.
        self._before_issue: Mark | None = None
        self._issued_ns = 0
        self._after_idle: list[Mark] = []  # borrowed marks whose event the device had passed already
        self._least_lag_ns: int | None = None  # of the device's clock against the host's, over the events read
        self.start = self.mark()
        self.start.part = part
        self.parts = PartTimes(self.start)

    def restart(self, now_ns: int) -> None:
        """For one on the CPU that has no detail and has not been finished."""
        self.start.host_ns = self.start.device_ns = now_ns
        self.start.part, self.parts.edges = OTHER, [self.start]

    # Marks

    def on_own_thread(self) -> bool:
        return get_ident() == self.thread

    def reaches_device(self) -> bool:
        """Whether this thread may record an event now. A device call from a new thread would land on device 0."""
        return self.end is None and (get_ident() == self.thread or in_backward()) and not self.device.capturing()

    def mark(self, number: int | None = None) -> Mark:
        """Marks the calling thread's current stream, or the one with that number."""
        now = perf_counter_ns()
        if not self.device.asynchronous:
            return Mark(now, now)
        mark = Mark(now)
        if self.reaches_device():
            device = cast(Accelerator, self.device)
            stream, mark.stream = device.current_stream() if number is None else device.numbered_stream(number)
            mark.event = device.record(stream)
            if mark.event is not None:
                self._unread.append(mark)
        return mark

    def start_mark(self) -> Mark:
        """Marks the start of some work.

        With one work queue, an event between a transfer and the computation that hides it can put them in series.
        The event before the transfer then stands in.
        """
        if self._before_issue is None:
            return self.mark()
        mark = Mark(perf_counter_ns())
        mark.borrowed, mark.stream = self._before_issue, self._before_issue.stream
        event = self._before_issue.event
        if event is not None and self.reaches_device() and event.query():
            self._after_idle.append(mark)
        return mark

    def end_mark(self, start: Mark, computed: bool = False) -> Mark:
        """Marks the end of work that began at `start`. It has no device time if it would come just after an issue."""
        if self._before_issue is not None:
            if not computed and start.host_ns < self._issued_ns:
                return Mark(perf_counter_ns())
            self._before_issue = None
        return self.mark()

    def note_issue(self, before: Mark) -> None:
        """Says that a transfer has joined the device's one work queue."""
        self._before_issue, self._issued_ns = before.borrowed or before, perf_counter_ns()

    def note_wait(self) -> None:
        """Says that the job has stopped to wait, so no overlap is left to lose."""
        self._before_issue = None

    @property
    def just_issued(self) -> bool:
        return self._before_issue is not None

    # Intervals

    def has_room(self) -> bool:
        if not self.full:
            self.full = len(self.intervals) >= MAX_INTERVALS or self.device.events_left() <= RESERVED_EVENTS
        return not self.full

    def open(self, kind: str, name: str, parent: Interval | None, start: Mark | None = None) -> Interval | None:
        """Begins an interval. Once there has been no room for one, the rest are only counted."""
        if not self.has_room():
            self.dropped += 1
            return None
        interval = Interval(kind, name, parent, start or self.start_mark())
        self.intervals.append(interval)
        return interval

    def close(self, interval: Interval) -> None:
        if self.end is None:
            interval.end = self.end_mark(interval.start, computed=interval.kind == COMPUTE)

    # Parts

    @property
    def part(self) -> str:
        return self.parts.edges[-1].part

    def switch(self, part: str, starts_work: bool = False, unsampled_issue_ns: int = 0) -> Mark:
        edges = self.parts.edges
        if len(edges) % _MANY_EDGES == 0 and self.reaches_device():
            self.read()
        edge = self._edge_in_one_queue(starts_work, unsampled_issue_ns) if self.device.one_queue else self.mark()
        edge.part = part
        edges.append(edge)
        return edge

    def _edge_in_one_queue(self, starts_work: bool, unsampled_issue_ns: int) -> Mark:
        now_ns = perf_counter_ns()
        if not starts_work or now_ns - self._issued_ns > _JUST_NS:
            self._before_issue = None
        if starts_work and now_ns - unsampled_issue_ns < _JUST_NS:
            return Mark(now_ns)  # outside detail there is no event before the issue to stand in
        return self.start_mark()

    def pause(self) -> Mark:
        if self.reaches_device():
            self.read()  # or a long inner loop would hold many events
        return self.switch(PAUSED)

    def absorb(self, following: Timeline) -> None:
        """Takes over a timeline that was begun after this one, and holds only edges."""
        self._unread += following._unread
        self.parts.edges += following.parts.edges

    # The iteration itself

    def finish(self, end: Mark | None = None) -> None:
        self.end = end or self.mark()
        if self.span_log:  # a span that outlasts the iteration still holds the list
            self.span_log = self.span_log[:]
        self.parts.edges.append(self.end)

    def read(self) -> bool:
        """Reads the events that the device has passed, without waiting. True if that was all of them."""
        if self._unread:
            self._read_events()
        if self.end is None:
            self.parts.add_up(self.detailed)
        return not self._unread

    def _read_events(self) -> None:
        # On Ascend each reading drains the host's task queue, so an ended iteration is read in one burst.
        if self.end is not None and self.end.event is not None and not self.end.event.query():
            return
        device, anchor, count = cast(Accelerator, self.device), self.start.event, 0
        for mark in self._unread:
            if not mark.event.query():  # `elapsed_time` would raise on CUDA, and block on Ascend
                break
            count += 1
            if anchor is not None:
                mark.device_ns = 0 if mark is self.start else round(anchor.elapsed_time(mark.event) * 1e6)
                lag_ns = mark.device_ns - mark.host_ns
                if self._least_lag_ns is None or lag_ns < self._least_lag_ns:
                    self._least_lag_ns = lag_ns
            if mark is not self.start:
                device.release(mark.event)
                mark.event = None
        del self._unread[:count]

    def _place_after_idle(self) -> None:
        """An idle device starts work when the host queues it. The event that lagged least ties the two clocks."""
        for mark in self._after_idle:
            borrowed_ns = mark.on_device()
            if borrowed_ns is not None and self._least_lag_ns is not None:
                mark.device_ns = max(borrowed_ns, mark.host_ns + self._least_lag_ns)

    def release(self) -> None:
        """Returns the events to the pool. Those that are still unread leave their marks without a device time."""
        if self.device.asynchronous:
            for mark in (self.start, *self._unread):
                if mark.event is not None:
                    cast(Accelerator, self.device).release(mark.event)
                    mark.event = None
            self._unread.clear()
            while self.held:
                self.held.pop().clear()
            self._place_after_idle()
        self.parts.add_up(self.detailed)

    def durations(self) -> tuple[int, int | None]:
        """The iteration's time on the host and on the device."""
        assert self.end is not None
        device_ns = device_ns_between(self.start, self.end)
        paused_ns = self.parts.paused_ns
        return (
            self.end.host_ns - self.start.host_ns - self.parts.paused_host_ns,
            None if device_ns is None or paused_ns is None else max(0, device_ns - paused_ns),
        )

    def rows(self) -> list[Row]:
        rows: list[Row] = []
        positions: dict[Interval | None, int] = {}
        for interval in (*self.intervals, *self.parts.stretches):
            if interval.unless_shorter_than:
                interval.discarded = interval.device_ns() < sum(map(Interval.device_ns, interval.unless_shorter_than))
            if interval.discarded or (interval.parent is not None and interval.parent.discarded):
                interval.discarded = True
                continue
            positions[interval] = len(rows)
            start, end = interval.start, interval.end or _end_seen_by(interval.ended_by)
            row = Row(
                interval.kind,
                interval.name,
                positions.get(interval.parent),
                start.stream,
                start.host_ns - self.start.host_ns,
                None if end is None else end.host_ns - start.host_ns,
                _difference(start.on_device(), self.start.device_ns),
                device_ns_between(start, end),
                positions.get(interval.transfer),
                **interval.extra or {},
            )
            rows.append(row)
        return rows


def _difference(later: int | None, earlier: int | None) -> int | None:
    return None if later is None or earlier is None else later - earlier


def _end_seen_by(wait: Interval | None) -> Mark | None:
    """The end of a wait that held its stream. On an idle device, events are as far apart as the host made them."""
    if wait is None or wait.end is None:
        return None
    waited_ns = device_ns_between(wait.start, wait.end) or 0
    idle_ns = 0 if wait.start.stream is None else wait.end.host_ns - wait.start.host_ns  # the CPU has no stream
    return wait.end if waited_ns > idle_ns + _HELD_NS else None
