"""Which part of an iteration the job is in: data loading, forward, backward and so on."""

from __future__ import annotations

import collections
import gc
import sys
from types import FrameType
from typing import Any, Callable

from rankprof.hooks.core.bytecode import names_before
from rankprof.hooks.core.guard import guarded, inside_hook
from rankprof.hooks.core.interruptions import pass_on_interruptions
from rankprof.hooks.core.patches import Patches
from rankprof.hooks.core.stacks import calling_stack
from rankprof.hooks.devices.ranges import capture_ranges
from rankprof.hooks.iterations.peaks import Peaks
from rankprof.hooks.iterations.tracker import IterationTracker
from rankprof.hooks.timing.marks import Mark
from rankprof.schema import GC

# A young collection is too short to be worth two events.
_OLDEST_GENERATION = 2
_MOST_COLLECTING_STACKS = 20


class Parts:
    """Parts nest, and time goes to the innermost."""

    def __init__(self, tracker: IterationTracker, peaks: Peaks, patches: Patches) -> None:
        self._tracker, self._peaks = tracker, peaks
        self.unsampled_issue_ns: Callable[[], int] = int  # when a send or receive was last issued outside detail
        self._asked_collections: collections.Counter[tuple[str, ...]] = collections.Counter()  # by stack
        gc.callbacks.append(self._on_collection)
        patches.on_undo(lambda: gc.callbacks.remove(self._on_collection))
        pass_on_interruptions(patches, lambda: self.leave(self))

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

    def _on_collection(self, stage: str, details: dict[str, Any]) -> None:
        # A collection can start anywhere, and inside one of our hooks the timeline may be half changed.
        if details["generation"] == _OLDEST_GENERATION and self._tracker.timeline is not None and not inside_hook():
            if stage == "start":
                self.enter(self, GC)
                self._note_if_asked_for(sys._getframe().f_back)
            else:
                self.leave(self)

    @guarded
    def _note_if_asked_for(self, caller: FrameType | None) -> None:
        """Python starts most collections itself. This notes those for which the job calls `gc.collect`."""
        if caller is None or "collect" not in names_before(caller.f_code, caller.f_lineno, caller.f_lasti):
            return
        asked, stack = self._asked_collections, calling_stack()
        if stack in asked or len(asked) < _MOST_COLLECTING_STACKS:
            asked[stack] += 1
            if asked[stack] & (asked[stack] - 1) == 0:
                fact = [{"stack": each, "count": count} for each, count in asked.most_common()]
                self._tracker.recorder.set_fact("asked_collections", fact)
