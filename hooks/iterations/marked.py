"""The iterations that a script marks itself, on the training thread or beside it."""

from __future__ import annotations

import threading

from rankprof.hooks.core.guard import guarded
from rankprof.hooks.devices.cpu import Cpu
from rankprof.hooks.iterations.detection import Detection
from rankprof.hooks.iterations.tracker import IterationTracker
from rankprof.hooks.timing.iteration import OpenIteration
from rankprof.hooks.timing.timeline import Timeline
from rankprof.schema import TRAIN, UNFINISHED, WARMUP
from rankprof.text import say_once

_MAX_NESTING = 32


class MarkedIterations:
    """An iteration beside the training thread runs at the same time as training, so it takes no time out of it.

    Such a background iteration gets its time and counts, but no parts and no detail.
    """

    def __init__(self, tracker: IterationTracker, detection: Detection) -> None:
        self._tracker, self._detection = tracker, detection
        self._numbering = threading.Lock()

    @guarded
    def begin(self, owner: object, phase_name: str, flags: int | None = None) -> OpenIteration | None:
        tracker = self._tracker
        if not tracker.accepts_iterations:
            return None
        self._detection.inference.stop()
        tracker.recorder.open()
        if self._is_background(phase_name):
            return self._begin_background(owner, phase_name, flags)
        self._detection.yield_to_script(phase_name)
        phase = tracker.phases.get(phase_name)
        for each in tracker.open:
            if each.phase is phase or not each.timeline.on_own_thread():
                say_once(f"a {phase.name!r} iteration began inside another, which is left out of the timings")
                tracker.end(each.owner, finished=False)
                break
        return tracker.begin(owner, phase, flags)

    @guarded
    def end(self, owner: object, finished: bool = True) -> None:
        if not self._end_background(owner, finished):
            self._tracker.end(owner, finished)

    @guarded
    def advance(self, owner: object) -> None:
        if (ended := self._end_background(owner, finished=True)) is not None:
            self._begin_background(owner, ended.phase.name, None)
        else:
            self._tracker.advance(owner)

    @guarded
    def leave(self, owner: object) -> None:
        """Ends the iteration of a loop that was left early. It is whole if it got as far as its update."""
        self.end(owner, finished=any(each.owner is owner and each.has_updated for each in self._tracker.open))

    @guarded
    def cancel(self, owner: object) -> None:
        """Takes back an iteration that turned out not to be one."""
        if not self._end_background(owner, finished=False, keep=False):
            self._tracker.end(owner, finished=False, keep=False)

    def _is_background(self, phase_name: str) -> bool:
        """Training takes the tracker over from a thread that only evaluates, or that has ended."""
        tracker, outermost = self._tracker, self._tracker.open[:1]
        if outermost and outermost[0].timeline.on_own_thread():
            return False
        if phase_name == TRAIN:
            return tracker.trains_on_another_thread and any(not each.detected for each in outermost)
        return bool(outermost) or tracker.trains_on_another_thread

    def _begin_background(self, owner: object, phase_name: str, flags: int | None) -> OpenIteration:
        tracker, device = self._tracker, self._tracker.recorder.device
        iteration = OpenIteration(owner, tracker.phases.get(phase_name, in_background=True), flags or 0)
        # A device call from a thread that has not chosen the job's device would make a context on device 0.
        iteration.on_wrong_device = not device.is_current()
        if iteration.on_wrong_device:
            tracker.recorder.note_unmeasured("a thread that has not set its device gives its iterations only host time")
        iteration.timeline = Timeline(Cpu() if iteration.on_wrong_device else device)
        background = tracker.threads.mine().background
        background[:] = *background[-_MAX_NESTING:], iteration
        return iteration

    def _end_background(self, owner: object, finished: bool, keep: bool = True) -> OpenIteration | None:
        tracker, background = self._tracker, self._tracker.threads.mine().background
        iteration = next((each for each in background if each.owner is owner), None) if background else None
        if iteration is not None:
            background.remove(iteration)
            iteration.timeline.finish()
            if not keep:
                iteration.timeline.release()
                return iteration
            with self._numbering:  # several threads may run one phase, so an iteration is numbered as it ends
                iteration.number, iteration.phase.count = iteration.phase.count, iteration.phase.count + 1
                iteration.flags |= WARMUP * (iteration.number < tracker.recorder.settings.warmup)
                iteration.flags |= UNFINISHED * (not finished)
                tracker.pending.add(iteration)
            if not iteration.on_wrong_device:
                tracker.pending.collect(only_quick=True)
        return iteration
