"""Begins and ends the training thread's iterations. Every iteration takes this one path, on every device.

`MarkedIterations` and `Detection` decide when to call it. The hooks read its attributes, and only it changes them.
"""

from __future__ import annotations

import threading
from typing import Any, Callable

from torch.utils.data import get_worker_info

from rankprof.hooks.devices.base import Memory
from rankprof.hooks.devices.ranges import start_range
from rankprof.hooks.iterations.barrier import AFTER, BEFORE, Barrier
from rankprof.hooks.iterations.pending import Pending
from rankprof.hooks.iterations.phases import Phases
from rankprof.hooks.record.recorder import Recorder
from rankprof.hooks.timing.iteration import OpenIteration, Phase, TentativeBoundary
from rankprof.hooks.timing.marks import Mark
from rankprof.hooks.timing.sampling import EARLY_ITERATIONS
from rankprof.hooks.timing.threads import Threads, ThreadState
from rankprof.hooks.timing.timeline import Timeline
from rankprof.schema import GATED, NEW_PASS, PAUSED, TRAIN, UNFINISHED, WARMUP


class IterationTracker:
    """An iteration may hold iterations of other phases, whose time is not counted in it."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder, self.threads = recorder, Threads()
        self.phases = Phases(recorder)
        self.pending, self.barrier = Pending(recorder, self.phases), Barrier(recorder)
        self.on_begin: list[Callable[[OpenIteration], None]] = []  # they run before its clock starts
        self.on_end: list[Callable[[OpenIteration], None]] = []
        self.on_move: list[Callable[[], None]] = []  # they run on the thread that the iterations have moved to
        self.on_sampling: Callable[[], None] = lambda: None  # it runs when `sampled` stops being empty
        self.open: list[OpenIteration] = []  # outermost first
        self.boundary: TentativeBoundary | None = None  # of the innermost
        self.ended = self.progress = 0
        self.closed = False
        self.waits_for_a_thread = False  # which generates for the iteration, perhaps on a stream of its own
        # The hooks' shortest paths read these, which follow from the innermost iteration and its boundary.
        self.timeline: Timeline | None = None
        self.detail: Timeline | None = None  # the same timeline, if the iteration has detail
        self.observing = False  # it has detail, or the next iteration is about to begin and may have
        self.newest: Timeline | None = None  # the one that marks go to now: that timeline, or its boundary's
        self.sampled: list[Timeline] = []  # those that stack samples go to now
        self.quick_thread: int | None = None  # the thread whose spans need no event just now
        self.quick_spans: list[Any] = []
        self._thread = ThreadState()  # of the thread that the open iterations are on
        self._trainer: threading.Thread | None = None  # the thread that last began a training iteration

    @property
    def accepts_iterations(self) -> bool:
        return not self.closed and get_worker_info() is None

    @property
    def trains_on_another_thread(self) -> bool:
        return (
            self._trainer is not None and self._trainer is not threading.current_thread() and self._trainer.is_alive()
        )

    @property
    def current_number(self) -> int | None:
        """The iteration that the job is in. What follows `optimizer.step()` belongs to the next. Any thread may ask."""
        innermost, boundary = self.open[-1:], self.boundary
        is_past = boundary is not None and not boundary.step_is_due
        return innermost[0].number + (is_past and innermost[0].phase.name == TRAIN) if innermost else None

    @property
    def training_number(self) -> int:
        """The training iteration that the job is in, also during an evaluation."""
        phase = self.phases.by_name.get(TRAIN)
        return 0 if phase is None else phase.count - (self.boundary is None or len(self.open) > 1)

    def detail_here(self) -> Timeline | None:
        """The timeline on which the calling thread should record an interval now, if any."""
        if self.boundary is not None:
            self.confirm_boundary()
        timeline = self.detail
        return timeline if timeline is not None and timeline.reaches_device() else None

    def begin(self, owner: object, phase: Phase, flags: int | None = None, detected: bool = False) -> OpenIteration:
        """With `flags`, the caller does its own warm-up and barriers, and the iteration has detail."""
        if self.open:
            self.open[-1].timeline.switch(PAUSED)
        self._thread = self.threads.mine()
        if phase.name == TRAIN:
            self._trainer = threading.current_thread()
        return self._begin(owner, phase, flags, detected)

    def end(self, owner: object, finished: bool = True, keep: bool = True) -> None:
        """Without `keep`, it takes back an iteration that turned out not to be one."""
        if self._end(owner, finished, keep) is not None:
            self.pending.collect()
            if self.open:
                self.open[-1].timeline.switch(self._thread.part)

    def advance(self, owner: object) -> None:
        """Ends an iteration and begins the next, without returning to the iteration around them."""
        if (ended := self._end(owner, finished=True)) is not None:
            self.pending.collect()
            self._begin(owner, ended.phase, None, ended.detected)

    def place_boundary(self, step_is_due: bool = False, end: Mark | None = None) -> None:
        """Notes that the detected iteration may end here. `end` is a mark that has just been placed."""
        self.drop_boundary()
        iteration = self.open[-1]
        if self.barrier.on and iteration.phase.name == TRAIN and not step_is_due:
            self.advance(iteration.owner)  # a barrier cannot be placed after the fact
            return
        end = end or iteration.timeline.mark()
        # What we do between these two marks is in neither iteration's time.
        memory = self._read_memory(iteration)
        self.pending.collect()
        following = Timeline(iteration.timeline.device, self._thread.part, tentative=True)
        following.sampled = iteration.timeline.sampled or self._wants_stacks(iteration.phase, iteration.number + 1)
        self.boundary = TentativeBoundary(end, following, memory, step_is_due, iteration.counts.were_given)
        self._publish()

    @property
    def can_move(self) -> bool:
        """Whether the open iterations were detected, and their thread is between two parts."""
        return bool(self.open) and all(each.detected for each in self.open) and not self._thread.parts

    def move_to_this_thread(self) -> None:
        self._thread, self._trainer = self.threads.mine(), threading.current_thread()
        for timeline in (*(each.timeline for each in self.open), self.newest):
            if timeline is not None:
                timeline.thread = threading.get_ident()
        for action in self.on_move:
            action()
        self._publish()

    def discard(self, phase_name: str) -> None:
        """Takes back all iterations so far, which are of that phase and have not been written."""
        self.phases.discard(phase_name)
        self.recorder.unopened, self.ended = None, 0

    def drop_detail(self) -> None:
        """Call this if some of the innermost iteration's work went unrecorded."""
        self.open[-1].detailed = self.open[-1].timeline.detailed = False
        self._publish()

    def note_progress(self) -> None:
        """Shows the heartbeat that a long iteration is advancing."""
        self.progress += 1

    def note_new_pass(self) -> None:
        if self.open and self.open[-1].timeline.on_own_thread():
            self.open[-1].flags |= NEW_PASS

    def expect_another_step(self) -> None:
        if self.boundary is not None and len(self.open) == 1:
            self.boundary.step_is_due = True

    def drop_boundary(self) -> None:
        if self.boundary is not None:
            self.open[-1].timeline.absorb(self.boundary.following)
            self.open[-1].counts.add(self.boundary.counts)
            self.boundary = None
            self._publish()

    def confirm_boundary(self, even_in_step: bool = False) -> None:
        """Call this before recording any work. Work that follows `optimizer.step()` belongs to the next iteration."""
        boundary = self.boundary
        if boundary is None or self.open[-1].phase.name != TRAIN or not boundary.following.on_own_thread():
            return
        if boundary.step_is_due and not boundary.following.is_crowded:
            boundary.work_followed = True
        elif even_in_step or not self._thread.parts:  # a second optimizer's step may communicate
            self.split()

    def split(self) -> None:
        """Ends the iteration at its boundary, if it has one, and goes on with the next."""
        if (boundary := self.boundary) is not None:
            ended, following = self.open[-1], boundary.following
            # The next iteration's clock is running, and early on our own work here takes long enough to show in it.
            part = following.part if ended.number < EARLY_ITERATIONS and following.reaches_device() else None
            if part is not None:
                following.switch(PAUSED)
            self._end(ended.owner, finished=True, goes_on=True)
            self.pending.collect(only_quick=True)
            self._begin(ended.owner, ended.phase, None, detected=True, after=boundary)
            if part is not None and following is self.timeline:
                following.switch(part)

    def close(self, patience_s: float, failed: bool) -> None:
        if self.open:
            # What follows the last update is no iteration, unless the job died in it.
            first = self.open[0]
            self._end(first.owner, finished=False, keep=not first.detected or (failed and first.has_trained))
        self.closed = True
        self.pending.drain(patience_s)

    def stop(self) -> None:
        """Call this when no hook may record any longer."""
        self.closed, self.observing, self.quick_thread, self.sampled, self.newest = True, False, None, [], None

    def _wants_stacks(self, phase: Phase, number: int) -> bool:
        recorder = self.recorder
        return recorder.settings.stacks and phase.sampler.wants_stacks(number) and not recorder.device.capturing()

    def _begin(
        self, owner: object, phase: Phase, flags: int | None, detected: bool, after: TentativeBoundary | None = None
    ) -> OpenIteration:
        recorder, number, own_rules = self.recorder, phase.count, flags is not None
        if after is None:
            recorder.find_device()
        if flags is None:
            flags = WARMUP if number < recorder.settings.warmup else 0
        iteration, device = OpenIteration(owner, phase, flags), recorder.device
        iteration.detected = detected
        # Ranks need not all evaluate, so detected evaluation has no barriers.
        if self.barrier.on and not own_rules and after is None:
            iteration.uses_barrier = not detected or phase.name == TRAIN
        if not device.companions and not (after is not None and after.work_followed):
            iteration.detailed = own_rules or iteration.uses_barrier or phase.sampler.wants(number)
        for action in self.on_begin:
            action(iteration)
        if iteration.uses_barrier and self.barrier.meet(BEFORE):
            iteration.flags |= GATED
        if recorder.settings.markers and not own_rules:
            iteration.vendor_range = start_range(device, f"{phase.name}_iter_{number}", number)
        if after is not None:
            iteration.counts, iteration.has_trained = after.counts, after.work_followed
            if after.following.device is not device:
                after.following.release()
                after = None
        iteration.depths = len(self._thread.scopes), len(self._thread.quick_spans)
        timeline = iteration.timeline = Timeline(device, self._thread.part) if after is None else after.following
        timeline.detailed, timeline.tentative = iteration.detailed, False
        if after is None or timeline.sampled:
            timeline.sampled = not own_rules and self._wants_stacks(phase, number)
            if not timeline.sampled:
                timeline.samples.clear()
        phase.count += 1
        self.open.append(iteration)
        self._publish()
        return iteration

    def _end(self, owner: object, finished: bool, keep: bool = True, goes_on: bool = False) -> OpenIteration | None:
        if not self.open or (self.open[-1].owner is not owner and all(each.owner is not owner for each in self.open)):
            return None
        while self.open[-1].owner is not owner:
            self._end(self.open[-1].owner, finished=False)
        iteration, boundary, self.boundary = self.open.pop(), self.boundary, None
        timeline = iteration.timeline
        timeline.finish(None if boundary is None else boundary.end, boundary is not None and boundary.work_followed)
        self._publish()
        if boundary is not None and not goes_on:
            boundary.following.release()
        if not iteration.detected:  # a span may well be open where a detected iteration ends
            self._thread.abandon_above(iteration.depths[0])
            del self._thread.quick_spans[iteration.depths[1] :]
        if iteration.vendor_range is not None:
            iteration.vendor_range.end()
        if iteration.uses_barrier and not self.barrier.meet(AFTER, wait=finished):
            iteration.flags &= ~GATED
        if not finished:
            iteration.flags |= UNFINISHED
        if not keep:
            timeline.release()
            iteration.phase.count -= 1
            return iteration
        iteration.memory = self._read_memory(iteration) if boundary is None else boundary.memory
        self.ended += 1
        for action in self.on_end:
            action(iteration)
        iteration.on_wrong_device = timeline.device is not self.recorder.device
        self.pending.add(iteration)
        return iteration

    def _read_memory(self, iteration: OpenIteration) -> Memory:
        self.recorder.find_device()
        return self.recorder.memory.read(self.recorder.device, fresh=iteration.number < EARLY_ITERATIONS)

    def _publish(self) -> None:
        timeline = self.timeline = self.open[-1].timeline if self.open else None
        self.detail = timeline if timeline is not None and timeline.detailed else None
        self.observing = self.detail is not None or self.boundary is not None
        newest = self.newest = timeline if self.boundary is None else self.boundary.following
        if self.sampled or len(self.open) > 1 or (newest is not None and newest.sampled):
            timelines = *(each.timeline for each in self.open[:-1]), newest
            before, self.sampled = self.sampled, [each for each in timelines if each is not None and each.sampled]
            if self.sampled and not before:
                self.on_sampling()
        if timeline is None or self.recorder.settings.markers or (timeline.detailed and timeline.device.asynchronous):
            self.quick_thread = None
        else:
            self.quick_thread, self.quick_spans = timeline.thread, self._thread.quick_spans
