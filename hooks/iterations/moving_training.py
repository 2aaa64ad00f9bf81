"""Follows training that moves from thread to thread, as under `asyncio.to_thread` or in a server's handlers.

Other threads may run the same model for their own ends, or train another. So training is first taken to have moved
only when another thread steps one of its optimizers. From then on, a training forward of its models moves it too.
"""

from __future__ import annotations

import weakref

from rankprof.hooks.core.models import Model
from rankprof.hooks.iterations.tracker import IterationTracker
from rankprof.schema import UNFINISHED

_WRONG_DEVICE = "iterations that ended on a thread which had not set its device are not timed"


class MovingTraining:
    def __init__(self, tracker: IterationTracker) -> None:
        self._tracker = tracker
        # The models and optimizers that have worked in the run's iterations. These are by id, as some are unhashable.
        self._members: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()
        self._has_moved = False

    def note_member(self, member: object) -> None:
        """Call this for a model or an optimizer that works on the iteration's own thread."""
        if member is not None and id(member) not in self._members:
            self._members[id(member)] = member

    def follow_forward(self, model: Model) -> None:
        """Call this for a training forward on any other thread."""
        if self._has_moved and id(model) in self._members:
            self._move()

    def follow_step(self, optimizer: object) -> bool:
        """Call this after a step on any other thread. True if training has moved there, and never had before."""
        if id(optimizer) not in self._members:
            return False
        is_first, self._has_moved = not self._has_moved, True
        if self._move():
            return is_first
        if self._tracker.can_move:
            self._tracker.recorder.note_unmeasured(_WRONG_DEVICE)
            self._tracker.open[0].flags |= UNFINISHED
        return False

    def _move(self) -> bool:
        """A device call from a thread that has not chosen the job's device would make a context on device 0."""
        if moves := self._tracker.can_move and self._tracker.recorder.device.is_current():
            self._tracker.move_to_this_thread()
        return moves
