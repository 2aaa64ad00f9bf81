"""One iteration in flight: marks that are placed as the host goes, and read once the device has passed them."""

from __future__ import annotations

from threading import get_ident
from time import perf_counter_ns
from typing import Any

import torch

from rankprof.hooks.core.guard import skip_dynamo
from rankprof.hooks.devices.accelerator import Accelerator
from rankprof.hooks.devices.base import Device
from rankprof.hooks.timing.marks import MAX_INTERVALS, Interval, Mark, device_ns_between
from rankprof.hooks.timing.part_times import PartTimes
from rankprof.hooks.timing.stack_samples import TakenSample
from rankprof.schema import COMPUTE, GC, OTHER, Row

# Detail stops when only this many events are left, so that iterations can still be timed.
RESERVED_EVENTS = 4096
# Two events in a row are never this far apart unless the stream was held between them.
_HELD_NS = 20_000
# A part that starts this soon after a send or receive is taken to be the computation that hides it.
_JUST_NS = 1_000_000
# In an iteration that goes on and on, events are read once there are this many edges.
_MANY_EDGES = 512
_MAX_TENTATIVE_EDGES = 4096
# A device that reaches an event this soon, beyond the least delay of any event, had nothing queued.
_IDLE_LAG_NS = 100_000
# A device that passes so many events in this time keeps up with a host that makes them. Its lag is then a peer's doing.
_CLOSE_EVENTS, _CLOSE_NS = 16, 1_200_000


_graph_task = getattr(torch._C, "_current_graph_task_id", None)


@skip_dynamo
def in_backward() -> bool:
    return torch._C._current_autograd_node() is not None if _graph_task is None else bool(_graph_task() != -1)


class Timeline:
    """With one work queue, an event between a transfer and the computation that hides it can put the two in series.

    No event is recorded there. The mark borrows the event from before the transfer instead.
    """

    detailed = full = False
    sampled = False  # the thread's stack is sampled all through it
    dropped = part_changes = 0
    own_ns = 0  # see `Detail`
    end: Mark | None = None
    exposed_share = 1.0  # of the events, at which the device was waiting for a host
    _before_issue: Mark | None = None  # with one work queue: the mark before transfers that no computation follows yet
    _issued_ns = 0  # when the last of those was issued

    def __init__(self, device: Device, part: str = OTHER, tentative: bool = False) -> None:
        """A `tentative` timeline may yet be absorbed by the one before it, so its events must stay unread."""
        self.device, self.tentative, self.thread = device, tentative, get_ident()
        self._accelerator: Accelerator = device  # type: ignore[assignment]  # it is used only if it is asynchronous
        self.intervals: list[Interval] = []
        self.span_log: list[Any] = []  # see `SpanLog`
        self.samples: list[TakenSample] = []  # the sampling thread appends to this
        self.held: list[list[Any]] = []  # lists of tensors, which are emptied once the device has passed every event
        self.transfer_streams: set[int | None] = set()  # on which transfers have been issued
        self._unread: list[Mark] = []
        self._after_idle: list[Mark] = []  # marks that borrow an event which the device had passed already
        self._passed: list[Mark] = []  # with detail, those whose events have been read
        self.start = self.mark()
        self.start.part = part
        self.parts = PartTimes(self.start)

    # Marks

    def on_own_thread(self) -> bool:
        return get_ident() == self.thread

    def reaches_device(self) -> bool:
        """Whether this thread may record an event now. A device call from a new thread would land on device 0."""
        return self.end is None and (get_ident() == self.thread or in_backward()) and not self.device.capturing()

    def mark(self, number: int | None = None, checked: bool = False) -> Mark:
        """Marks the current stream, or the one with that number. Pass `checked` just after `reaches_device`."""
        now, device = perf_counter_ns(), self._accelerator
        if not device.asynchronous:
            return Mark(now, now)
        mark = Mark(now)
        if checked or self.reaches_device():
            stream, mark.stream = device.current_stream() if number is None else device.numbered_stream(number)
            mark.event = device.record(stream)
            if mark.event is not None:
                self._unread.append(mark)
        return mark

    def start_mark(self, checked: bool = False) -> Mark:
        """Marks the start of some work."""
        if self._before_issue is None:
            return self.mark(None, checked)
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

    @property
    def is_crowded(self) -> bool:
        return len(self.parts.edges) > _MAX_TENTATIVE_EDGES

    def switch(self, part: str, starts_work: bool = False, unsampled_issue_ns: int = 0, checked: bool = False) -> Mark:
        edges = self.parts.edges
        if len(edges) % _MANY_EDGES == 0 and not self.tentative and self.reaches_device():
            self.read()
        if self.device.one_queue:
            edge = self._edge_in_one_queue(starts_work, unsampled_issue_ns)
        else:
            edge = self.mark(None, checked)
        edge.part = part
        self.part_changes += GC not in (part, edges[-1].part)
        edges.append(edge)
        return edge

    def _edge_in_one_queue(self, starts_work: bool, unsampled_issue_ns: int) -> Mark:
        now_ns = perf_counter_ns()
        if not starts_work or now_ns - self._issued_ns > _JUST_NS:
            self._before_issue = None
        if starts_work and now_ns - unsampled_issue_ns < _JUST_NS:
            return Mark(now_ns)  # outside detail there is no event before the issue to stand in
        return self.start_mark()

    def absorb(self, following: Timeline) -> None:
        """Takes over a timeline that was begun after this one, and holds only edges."""
        self._unread += following._unread
        self.samples += following.samples if self.sampled or not following.sampled else ()
        self.parts.edges += following.parts.edges

    # The iteration itself

    def finish(self, end: Mark | None = None, drop_later: bool = False) -> None:
        """Ends the timeline now, or at an earlier mark. `drop_later` leaves out what began after that mark."""
        self.end = end or self.mark()
        if end is not None and drop_later:
            self.intervals = [each for each in self.intervals if each.start.host_ns <= end.host_ns]
            self.span_log = _spans_begun_by(self.span_log, end.host_ns)
        elif self.span_log:  # a span that outlasts the iteration still holds the list
            self.span_log = self.span_log[:]
        if self.parts.edges[-1] is not self.end:
            self.parts.edges.append(self.end)

    @property
    def host_ns(self) -> int:
        return 0 if self.end is None else self.end.host_ns - self.start.host_ns

    @property
    def is_running(self) -> bool:
        """Whether the host has ended the timeline, and the device has yet to."""
        event = None if self.end is None else self.end.event
        return event is not None and not self.device.capturing() and not event.query()

    def read(self) -> bool:
        """Reads the events that the device has passed, without waiting. True if that was all of them."""
        if self._unread:
            self._read_events()
        if self.end is None:
            self.parts.add_up(self.detailed, self.sampled or bool(self.samples))
        return not self._unread

    def _read_events(self) -> None:
        # An ended iteration is read at once, so that one query answers for all the events on its stream.
        end, passed_stream = self.end, None
        if end is not None and end.event is not None:
            if not end.event.query():
                return
            passed_stream = end.stream
        start, release, count = self.start, self._accelerator.release, 0
        for mark in self._unread:
            # A stream passes its events in order. For one that it has not, `elapsed_time` raises or blocks.
            if not (end and mark.stream == passed_stream and mark.host_ns <= end.host_ns) and not mark.event.query():
                break
            count += 1
            if mark is start:
                mark.device_ns = 0
                continue
            if start.event is not None:
                mark.device_ns = round(start.event.elapsed_time(mark.event) * 1e6)
            release(mark.event)
            mark.event = None
        if self.detailed:
            self._passed += self._unread[:count]
        del self._unread[:count]

    def _use_lags(self) -> None:
        """An idle device starts work when the host queues it, so the event that lagged least ties the two clocks."""
        times_ns = [(each.device_ns, each.host_ns) for each in self._passed if each.device_ns is not None]
        if not times_ns:
            return
        least_ns = min(device_ns - host_ns for device_ns, host_ns in times_ns)
        idle = sum(device_ns - host_ns - least_ns < _IDLE_LAG_NS for device_ns, host_ns in times_ns)
        close = sum(0 <= last[0] - first[0] < _CLOSE_NS for first, last in zip(times_ns, times_ns[_CLOSE_EVENTS:]))
        self.exposed_share = max(idle, close) / len(times_ns)
        for mark in self._after_idle:
            if (borrowed_ns := mark.on_device()) is not None:
                mark.device_ns = max(borrowed_ns, mark.host_ns + least_ns)

    def release(self) -> None:
        """Returns the events to the pool. Those that are still unread leave their marks without a device time."""
        if self.device.asynchronous:
            for mark in (self.start, *self._unread):
                if mark.event is not None:
                    self._accelerator.release(mark.event)
                    mark.event = None
            self._unread.clear()
            while self.held:
                self.held.pop().clear()
            if self._passed:
                self._use_lags()
        self.parts.add_up(self.detailed, self.sampled or bool(self.samples))

    def durations(self) -> tuple[int, int | None]:
        """The iteration's time on the host and on the device."""
        device_ns = device_ns_between(self.start, self.end)
        paused_ns = self.parts.paused_ns
        return (
            self.host_ns - self.parts.paused_host_ns,
            None if device_ns is None or paused_ns is None else max(0, device_ns - paused_ns),
        )

    def rows(self) -> list[Row]:
        rows: list[Row] = []
        positions: dict[Interval | None, int] = {}
        for interval in (*self.intervals, *self.parts.stretches):
            if interval.unless_shorter_than and device_ns_between(interval.start, interval.end) is not None:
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


def _spans_begun_by(log: list[Any], end_ns: int) -> list[Any]:
    kept: list[Any] = []
    depth = 0  # how many of the open spans began too late
    for name, at_ns in zip(log[::2], log[1::2]):
        if depth or (type(name) is not int and at_ns > end_ns):
            depth += -1 if type(name) is int else 1
        else:
            kept += name, at_ns
    return kept


def _difference(later: int | None, earlier: int | None) -> int | None:
    return None if later is None or earlier is None else later - earlier


def _end_seen_by(wait: Interval | None) -> Mark | None:
    """The end of a wait that held its stream. On an idle device, events are as far apart as the host made them."""
    if wait is None or wait.end is None:
        return None
    waited_ns = device_ns_between(wait.start, wait.end) or 0
    idle_ns = 0 if wait.start.stream is None else wait.end.host_ns - wait.start.host_ns  # the CPU has no stream
    return wait.end if waited_ns > idle_ns + _HELD_NS else None
