"""Which part of an iteration the job is in: data loading, forward, backward and so on."""

from __future__ import annotations

from typing import Callable

from rankprof.hooks.core.guard import guarded
from rankprof.hooks.devices.ranges import capture_ranges
from rankprof.hooks.iterations.peaks import Peaks
from rankprof.hooks.iterations.tracker import IterationTracker
from rankprof.hooks.timing.marks import Mark
from rankprof.schema import GC


class Parts:
    """Parts nest, and time goes to the innermost."""

    def __init__(self, tracker: IterationTracker, peaks: Peaks) -> None:
        self._tracker, self._peaks = tracker, peaks
        self.unsampled_issue_ns: Callable[[], int] = int  # when a send or receive was last issued outside detail

    def push(self, owner: object, part: str) -> Mark | None:
        """Returns the mark at which the part begins, if it placed one."""
        parts = self._tracker.threads.mine().parts
        if capture_ranges.on and part != GC:  # a collection may start inside the profiler's own code
            capture_ranges.enter_part(part, len(parts))
        parts.append((owner, part))
        return self._switch(part, starts_work=True)

    def pop(self, owner: object) -> Mark | None:
        """Ends the owner's part, and any that were left open inside it."""
        thread = self._tracker.threads.mine()
        for depth in range(len(thread.parts) - 1, -1, -1):
            if thread.parts[depth][0] is owner:
                del thread.parts[depth:]
                if capture_ranges.on:
                    capture_ranges.leave_parts(depth)
                return self._switch(thread.part, starts_work=False)
        return None

    enter, leave = guarded(push), guarded(pop)

    def _switch(self, part: str, starts_work: bool) -> Mark | None:
        tracker = self._tracker
        timeline = tracker.newest
        if timeline is None or (left := timeline.parts.edges[-1].part) == part or not timeline.reaches_device():
            return None
        if self._peaks.following and GC not in (part, left):
            self._peaks.leave_part(left, part)
        return timeline.switch(part, starts_work, self.unsampled_issue_ns() if timeline.device.one_queue else 0, True)
