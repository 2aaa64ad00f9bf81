"""Which part of an iteration the job is in: data loading, forward, backward and so on."""

from __future__ import annotations

import gc
from typing import Any

from rankprof.hooks.guard import guarded, inside_hook
from rankprof.hooks.loop import Loop
from rankprof.hooks.marks import Mark
from rankprof.hooks.patches import Patches
from rankprof.schema import GC

# A young collection is too short to be worth two events.
_OLDEST_GENERATION = 2


class Parts:
    """Parts nest, and time goes to the innermost."""

    def __init__(self, loop: Loop, patches: Patches) -> None:
        self._loop = loop
        gc.callbacks.append(self._on_collection)
        patches.on_undo(lambda: gc.callbacks.remove(self._on_collection))

    def push(self, owner: object, part: str) -> Mark | None:
        thread = self._loop.threads.mine()
        thread.parts.append((owner, part))
        return self._switch(part, starts_work=True)

    def pop(self, owner: object) -> None:
        """Ends the owner's part, and any that were left open inside it."""
        thread = self._loop.threads.mine()
        for depth in range(len(thread.parts) - 1, -1, -1):
            if thread.parts[depth][0] is owner:
                del thread.parts[depth:]
                self._switch(thread.part, starts_work=False)
                return

    enter, leave = guarded(push), guarded(pop)

    def _switch(self, part: str, starts_work: bool) -> Mark | None:
        loop = self._loop
        timeline = loop.timeline if loop.cut is None else loop.cut.following
        if timeline is None or (left := timeline.parts.edges[-1].part) == part or not timeline.reaches_device():
            return None
        if loop.peaks.following and GC not in (part, left):
            loop.peaks.leave_part(left, part)
        return timeline.switch(part, starts_work, loop.unsampled_issue_ns)

    def _on_collection(self, stage: str, details: dict[str, Any]) -> None:
        # A collection can start anywhere, and inside one of our hooks the timeline may be half changed.
        if details["generation"] == _OLDEST_GENERATION and self._loop.timeline is not None and not inside_hook():
            if stage == "start":
                self.enter(self, GC)
            else:
                self.leave(self)
