"""Iterations: they are begun, gated and ended here."""

from __future__ import annotations

import itertools
from typing import Any, Callable

from torch.utils.data import get_worker_info

from rankprof.hooks.iterations.barrier import AFTER, BEFORE, Barrier
from rankprof.hooks.iterations.captures import Captures
from rankprof.hooks.timing.counts import Counts
from rankprof.hooks.devices.base import Memory
from rankprof.hooks.devices.choice import choose_devices
from rankprof.hooks.core.guard import guarded, raising
from rankprof.hooks.core.models import Models
from rankprof.hooks.iterations.peaks import Peaks
from rankprof.hooks.iterations.pending import Pending
from rankprof.hooks.devices.ranges import start_range
from rankprof.hooks.record.recorder import Recorder
from rankprof.hooks.core.stacks import hide_our_frames
from rankprof.hooks.timing.threads import Threads, ThreadState
from rankprof.hooks.timing.timeline import Timeline
from rankprof.hooks.timing.iteration import TentativeBoundary, Phase, OpenIteration
from rankprof.schema import GATED, OTHER_PHASES, TRAIN, UNFINISHED, WARMUP
from rankprof.text import say_once

MAX_PHASES = 256


class IterationTracker:
    """An iteration may hold iterations of other phases, whose time is not counted in it."""

    def __init__(self, recorder: Recorder, threads: Threads, captures: Captures) -> None:
        self.recorder, self.threads, self.captures = recorder, threads, captures
        self.models = Models()
        self.peaks = Peaks(self)
        self.open: list[OpenIteration] = []
        self.timeline: Timeline | None = None  # the innermost open iteration's
        self.detail: Timeline | None = None  # the same, if it has detail
        # For quick spans: the thread that may have them now, its list of those that are open, and their log.
        self.quick_thread: int | None = None
        self.quick_spans: list[Any] = []
        self.span_log: list[Any] | None = None
        self.last_memory = Memory(None, None, None)
        self.boundary: TentativeBoundary | None = None
        self.detecting = True  # until the script marks its own training
        self.ended = 0
        self.outside = 0  # spans and ring passes that were in no iteration
        self.unsampled_issue_ns = 0  # when a send or receive was last issued outside detail, until a wait
        self.closed = False
        self.after_iteration: Callable[[], None] = lambda: None
        self.before_close: Callable[[], None] = lambda: None
        self.cruise_lands: Callable[[], None] = lambda: None
        self.cruise_settles: Callable[[], bool] = bool  # as `settle` does, if the cut is a cruise's
        self.modules_seen = 0  # how many the job had imported when the hooks last looked
        self.on_error: list[Callable[[BaseException], None]] = [self.peaks.saw_error]
        self.phases: dict[str, Phase] = {}
        self._pending = Pending(recorder)
        self._barrier: Barrier | None = None
        self._markers = recorder.settings.markers
        self._early_counts = Counts()
        self._phase_facts: dict[str, dict[str, str | None]] = {}

    # Iterations that the script marks

    @guarded
    def begin(self, owner: object, phase_name: str, flags: int | None = None) -> OpenIteration | None:
        """With `flags`, the caller does its own warm-up and gating, and the iteration has detail."""
        if self.closed or get_worker_info() is not None:
            return None
        self.open_record()
        if self.open and self.open[-1].detected:
            self._yield_to_script(phase_name)
        self.detecting &= phase_name != TRAIN
        phase = self._phase(phase_name)
        for iteration in self.open:
            if iteration.phase is phase:
                say_once(f"a {phase.name!r} iteration began inside another, which is left out of the timings")
                self.end(iteration.owner, finished=False)
                break
        if self.open:
            self.open[-1].timeline.pause()
        return self._begin(owner, phase, flags)

    def _yield_to_script(self, phase_name: str) -> None:
        self._end_at_cut()
        if phase_name == TRAIN:
            self.cancel(self.open[-1].owner)

    @guarded
    def end(self, owner: object, finished: bool = True) -> None:
        if self._end(owner, finished) is not None:
            self._return_to_outer()

    @guarded
    def leave(self, owner: object) -> None:
        """For a loop that was left early. The iteration is whole if it got as far as its update."""
        self.end(owner, finished=any(iteration.owner is owner and iteration.updated for iteration in self.open))

    @guarded
    def advance(self, owner: object) -> None:
        """Ends an iteration and begins the next, without returning to the iteration around them."""
        iteration = self._end(owner, finished=True)
        if iteration is not None:
            self._begin(owner, iteration.phase, None)

    @guarded
    def cancel(self, owner: object) -> None:
        """Takes back an iteration that turned out not to be one."""
        iteration = self._end(owner, finished=False, keep=False)
        if iteration is not None:
            iteration.phase.count -= 1
            self._return_to_outer()

    # Iterations that are detected

    def begin_detected(self, owner: object, phase_name: str) -> None:
        if self.closed or get_worker_info() is not None:
            return
        if self.open:
            self.open[-1].timeline.pause()
        iteration = self._begin(owner, self._phase(phase_name), None, detected=True)
        if len(self.open) == 1:
            iteration.counts, self._early_counts = self._early_counts, Counts()

    def place_cut(self) -> None:
        self.drop_cut()
        iteration = self.open[-1]
        if self._barrier is not None and self._barrier.on and iteration.phase.name == TRAIN:
            self._end(iteration.owner, finished=True)  # a barrier cannot be placed after the fact
            self._begin(iteration.owner, iteration.phase, None, detected=True)
        else:
            end = iteration.timeline.mark()
            following = Timeline(iteration.timeline.device, False, iteration.thread.part)
            self.boundary = TentativeBoundary(end, following, self._read_memory(), iteration.counts.given)

    def drop_cut(self) -> None:
        if self.boundary is not None:
            self.open[-1].timeline.absorb(self.boundary.following)
            self.boundary = None

    def split(self) -> None:
        """Ends the iteration at its cut, if it has one, and goes on with the next."""
        if self.boundary is not None:
            iteration, following = self.open[-1], self.boundary.following
            self._end(iteration.owner, finished=True, goes_on=True)
            if following.device is not self.recorder.device:
                following.release()
                following = Timeline(self.recorder.device, False, iteration.thread.part)
            self._begin(iteration.owner, iteration.phase, None, detected=True, timeline=following, thread=iteration.thread)

    def _end_at_cut(self) -> None:
        """Any thread may come here."""
        self.cruise_lands()
        self.before_close()
        self.split()

    def confirm_boundary(self) -> None:
        """Call this before recording an interval. After an update it is the next iteration's, unless in a step."""
        if (
            self.boundary is not None
            and self.open[-1].phase.name == TRAIN
            and self.open[-1].timeline.on_own_thread()
            and not self.open[-1].thread.parts
        ):
            self.split()

    # Work

    @guarded
    def count(self, tokens: int | None, flops: float | None) -> None:
        # A script that counts before its update is now counting for the next.
        if self.boundary is not None and self.boundary.counted:
            self.confirm_boundary()
        if self.open:
            self.open[-1].counts.add(tokens, flops)
        else:
            self._early_counts = Counts()
            self._early_counts.add(tokens, flops)

    def saw_tokens(self, tokens: int, with_gradients: bool) -> None:
        """Tokens that a model was given. In training, a forward without gradients sees some again."""
        if self.open and (with_gradients or self.open[-1].phase.name != TRAIN):
            self.open[-1].counts.in_inputs += tokens

    def framework_tokens(self, tokens: int) -> None:
        self.confirm_boundary()
        if self.open:
            self.open[-1].counts.from_framework += tokens

    # Any iteration

    @guarded
    def saw_error(self, error: BaseException) -> None:
        """Call this before closing what the error is leaving."""
        for action in self.on_error:
            action(error)
        if not raising():
            hide_our_frames(error)

    def follow_models(self) -> None:
        self.recorder.follow(choose_devices(self.models))

    def open_record(self) -> None:
        if self.recorder.header is None:
            place = self.recorder.open()
            assert self.recorder.header is not None
            if self.recorder.settings.barrier:
                self._barrier = Barrier(place, self.recorder.header.run_id)

    @guarded
    def unused_phase(self, name: str) -> str:
        """The name, or a numbered form of it if the run has such a phase already."""
        numbered = (f"{name}#{number}" for number in itertools.count(2))
        unused = next(each for each in itertools.chain([name], numbered) if each not in self.phases)
        if unused != name:
            self.state_of_phase(unused, "name", name)
        return unused

    def state_of_phase(self, name: str, key: str, value: str | None) -> None:
        if name in self.phases or len(self.phases) < MAX_PHASES:
            self._phase_facts = {**self._phase_facts, name: {**self._phase_facts.get(name, {}), key: value}}
            self.recorder.set_fact("phases", self._phase_facts)

    def _phase(self, name: str) -> Phase:
        if name not in self.phases:
            name = name if len(self.phases) < MAX_PHASES else OTHER_PHASES
            self.phases.setdefault(name, Phase(name))
        return self.phases[name]

    def _begin(
        self,
        owner: object,
        phase: Phase,
        given_flags: int | None,
        detected: bool = False,
        timeline: Timeline | None = None,
        thread: ThreadState | None = None,
    ) -> OpenIteration:
        recorder, thread = self.recorder, thread or self.threads.mine()
        if timeline is None:
            recorder.find_device()
        if self.captures.requests:
            if self.captures.is_due(phase.count):
                self.open_record()  # a trace needs the run's folder
            self.captures.iteration_begins(phase.name, phase.count, TRAIN in self.phases)
        # Ranks need not all evaluate, so detected evaluation is never gated.
        gates = given_flags is None and timeline is None and not (detected and phase.name != TRAIN)
        gating = gates and self._barrier is not None and self._barrier.on
        flags = given_flags if given_flags is not None else WARMUP if phase.count < recorder.settings.warmup else 0
        if gating and self._gate(BEFORE):
            flags |= GATED
        vendor_range = None
        if recorder.settings.markers and given_flags is None:
            vendor_range = start_range(recorder.device, f"{phase.name}_iter_{phase.count}")
        detailed = gating or given_flags is not None or phase.sampler.wants(phase.count)
        detailed &= len(recorder.device.indices) < 2
        self.peaks.begin(detailed, phase.count)
        iteration = OpenIteration(owner, phase, flags, timeline or Timeline(recorder.device, False, thread.part), thread)
        iteration.timeline.detailed = detailed
        iteration.detected, iteration.gating, iteration.vendor_range = detected, gating, vendor_range
        phase.count += 1
        self.open.append(iteration)
        self.point_at(iteration.timeline)
        return iteration

    def _end(self, owner: object, finished: bool, keep: bool = True, goes_on: bool = False) -> OpenIteration | None:
        if not self.open or (self.open[-1].owner is not owner and all(iteration.owner is not owner for iteration in self.open)):
            return None
        while self.open[-1].owner is not owner:
            self._end(self.open[-1].owner, finished=False)
        iteration, boundary, self.boundary = self.open.pop(), self.boundary, None
        iteration.timeline.finish(None if boundary is None else boundary.end)
        if boundary is not None and not goes_on:
            boundary.following.release()
        self.point_at(None)
        if not iteration.detected:  # a span may well be open where a detected iteration ends
            iteration.thread.abandon_above(iteration.depth)
            del iteration.thread.quick_spans[iteration.quick_depth :]
        if iteration.vendor_range is not None:
            iteration.vendor_range.end()
        if iteration.gating and not self._gate(AFTER, wait=finished):
            iteration.flags &= ~GATED
        if not finished:
            iteration.flags |= UNFINISHED
        if keep:
            iteration.memory = self.last_memory = self._read_memory() if boundary is None else boundary.memory
            self.peaks.end(iteration, iteration.memory)
            self._pending.iterations.append(iteration)
            self.ended += 1
            self.after_iteration()
            iteration.on_wrong_device = iteration.timeline.device is not self.recorder.device
        else:
            iteration.timeline.release()
        self._pending.collect()
        return iteration

    def _read_memory(self) -> Memory:
        self.recorder.find_device()
        return self.recorder.memory.read(self.recorder.device, fresh=self.peaks.following)

    def detail_here(self) -> Timeline | None:
        """The timeline that has detail, if this thread may mark it now."""
        timeline = self.detail
        return timeline if timeline is not None and timeline.reaches_device() else None

    def point_at(self, timeline: Timeline | None) -> None:
        self.timeline = timeline
        self.detail = self.span_log = self.quick_thread = None
        if timeline is not None:
            if timeline.detailed:
                self.detail, self.span_log = timeline, timeline.span_log
            if not (self._markers or (timeline.detailed and timeline.device.asynchronous)):
                self.quick_thread, self.quick_spans = timeline.thread, self.open[-1].thread.quick_spans

    def _return_to_outer(self) -> None:
        if self.open:
            iteration = self.open[-1]
            iteration.timeline.switch(iteration.thread.part)
            self.point_at(iteration.timeline)

    def _gate(self, which: str, wait: bool = True) -> bool:
        assert self._barrier is not None
        wait = wait and not self.recorder.device.capturing()
        if wait and self._barrier.on:
            self.recorder.device.synchronize()
        return self._barrier.meet(which, wait)

    @guarded
    def collect(self) -> None:
        self._pending.collect()

    def leave_barrier(self) -> None:
        if self._barrier is not None:
            self._barrier.leave()

    @guarded
    def close(self, patience_s: float, failed: bool) -> None:
        self.leave_barrier()
        self._end_at_cut()
        if self.open:
            # What follows the last update is no iteration, unless the job died in it.
            first = self.open[0]
            self._end(first.owner, finished=False, keep=not first.detected or (failed and first.worked))
        self.closed = True
        self._pending.drain(patience_s)
