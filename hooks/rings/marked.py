"""Ring passes and their steps, from the markers of a hand-written loop."""

from __future__ import annotations

from time import perf_counter_ns
from typing import Any

from rankprof.hooks.comms.thread_state import CommThread
from rankprof.hooks.comms.work import PendingWork
from rankprof.hooks.core.guard import guarded
from rankprof.hooks.devices.ranges import Range, start_range
from rankprof.hooks.iterations.tracker import IterationTracker
from rankprof.hooks.record.recorder import Recorder
from rankprof.hooks.rings.schedule import Communicate, Compute, Event, Wait, plan
from rankprof.hooks.timing.marks import Interval, Mark
from rankprof.hooks.timing.timeline import Timeline, in_backward
from rankprof.schema import COMPUTE, RING, STEP, TRANSFER, WAIT

_UNSEEN = "a communicate() marker held no send or receive that rankprof could see, so its comm is unknown"


class RingMarkers:
    def __init__(self, tracker: IterationTracker, thread: CommThread) -> None:
        self._tracker, self._thread = tracker, thread

    @guarded
    def begin(self, direction: str) -> MarkedPass | None:
        tracker = self._tracker
        if not tracker.recorder.settings.ring:
            return None
        tracker.recorder.outside_iterations += tracker.timeline is None
        timeline = tracker.detail_here()
        interval = (
            None if timeline is None else timeline.open(RING, direction, tracker.threads.mine().parent_in(timeline))
        )
        return (
            None
            if timeline is None or interval is None
            else MarkedPass(tracker.recorder, self._thread, timeline, interval)
        )


class MarkedPass:
    """A pass that is being timed. If it does not fit in the iteration's detail, none of it is kept."""

    def __init__(self, recorder: Recorder, thread: CommThread, timeline: Timeline, interval: Interval) -> None:
        self.timeline, self.interval = timeline, interval
        self._recorder, self._thread = recorder, thread
        self.issues: list[PendingWork] = []
        self._outer, self._thread.marked_pass = self._thread.marked_pass, self
        self._recomputed = interval.name == "fwd" and in_backward()
        self._steps: list[tuple[Interval, list[Event]]] = []
        self._markers: list[Communicate | Interval | None] = []
        self._computed = False
        self._ranges: list[Range | None] = []
        self._start_range(f"ring_{interval.name}")

    @property
    def alive(self) -> bool:
        return not self.interval.discarded and self.timeline.end is None

    def open(self, kind: str, name: str, start: Mark | None = None) -> Interval | None:
        """Begins an interval in the current step."""
        if not self.alive:
            return None
        parent = self._steps[-1][0] if self._steps and kind != STEP else self.interval
        interval = self.timeline.open(kind, name, parent, start)
        if interval is None:
            self.interval.discarded = True
        return interval

    def _note(self, event: Event) -> None:
        if self._steps:
            self._steps[-1][1].append(event)

    def _start_range(self, name: str, payload: int | None = None) -> None:
        if self._recorder.settings.markers:
            self._ranges.append(start_range(self._recorder.device, name, payload))

    def _end_ranges(self, keep: int) -> None:
        while len(self._ranges) > keep:
            vendor_range = self._ranges.pop()
            if vendor_range is not None:
                vendor_range.end()

    @guarded
    def next_step(self) -> None:
        self._end_ranges(keep=1)
        self._start_range(f"step_{len(self._steps)}", len(self._steps))
        # In a loop that marks no computation, there may be some since the event before the last issue.
        unknown = self.timeline.just_issued and not self._computed and bool(self._steps)
        step = self.open(STEP, "", Mark(perf_counter_ns()) if unknown else None)
        if step is not None:
            if self._steps:
                self._steps[-1][0].end = step.start
            self._steps.append((step, []))

    @guarded
    def enter(self, kind: str, label: Any) -> None:
        if kind == "communicate":
            marker = Communicate(label, [])
            self._note(marker)
            self._markers.append(marker)
        elif kind == "compute":
            self._computed = True
            self._note(Compute(label))
            self._markers.append(self.open(COMPUTE, ""))
        else:
            self._markers.append(self.open(WAIT, ""))

    @guarded
    def leave(self) -> None:
        marker = self._markers.pop() if self._markers else None
        if isinstance(marker, Interval) and not marker.discarded:
            if marker.kind == WAIT:  # nothing was seen inside, so the marker's own length is the wait
                self._note(Wait(None))
                if marker.start.borrowed is not None:
                    return  # with one work queue, its start may be long before it
            self.timeline.close(marker)

    def saw_transfer(self, batch: Interval) -> str | None:
        """Returns the payload's name."""
        for marker in reversed(self._markers):
            if isinstance(marker, Communicate):
                marker.transfers.append(batch)
                return marker.payload
        return None

    def saw_wait(self, batch: Interval | None) -> None:
        if batch is not None:
            self._note(Wait(batch))
        for marker in self._markers:
            if isinstance(marker, Interval) and marker.kind == WAIT:
                marker.discarded = True

    @guarded
    def end(self, finished: bool) -> None:
        self._thread.marked_pass = self._outer
        self._end_ranges(keep=0)
        if not finished or not self.alive:
            self.interval.discarded = True
            return
        self.timeline.close(self.interval)
        if self._steps:
            self._steps[-1][0].end = self.interval.end
        self._settle_empty_markers()
        schedule = tuple(plan(events) for _, events in self._steps)
        self.interval.extra = {"schedule": schedule, "recomputed": self._recomputed}

    def _settle_empty_markers(self) -> None:
        """A marker with no transfer in it sent nothing, unless we never saw its payload travel."""
        sent = [(step, event) for step, events in self._steps for event in events if isinstance(event, Communicate)]
        seen = {event.payload for _, event in sent if event.transfers}
        for step, event in sent:
            if event.payload not in seen:
                self._recorder.note_unmeasured(_UNSEEN)
                unseen = Interval(TRANSFER, "unseen", step, Mark(step.start.host_ns))
                unseen.extra = {"payload": event.payload}
                self.timeline.intervals.append(unseen)
        for _, events in self._steps:
            events[:] = [e for e in events if not isinstance(e, Communicate) or e.transfers or e.payload not in seen]
