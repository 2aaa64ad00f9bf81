"""Finds the iterations of a process that calls a model and never trains it. Each outermost call is one.

A training script may evaluate before it trains, and a launcher may try its model. So the first calls wait in memory,
and are taken back if the process turns out to be either.
"""

from __future__ import annotations

import inspect
import threading
import weakref
from collections.abc import Hashable
from types import CodeType
from typing import Callable

from rankprof.hooks.core.guard import guarded
from rankprof.hooks.core.locks import BoundedLock
from rankprof.hooks.core.optimizers import Optimizers
from rankprof.hooks.core.stacks import on_return
from rankprof.hooks.iterations.between_calls import FetchesBetweenCalls
from rankprof.hooks.iterations.model_calls import Calls, ModelCalls
from rankprof.hooks.iterations.tracker import IterationTracker
from rankprof.hooks.record.identity import distributed
from rankprof.hooks.record.role import find_role
from rankprof.schema import CALL_KIND_SHIFT, INFERENCE, MAX_CALL_KIND

_SURE_AFTER_NS, _SURE_AFTER_NS_IF_IT_MAY_TRAIN = 2 * 10**9, 120 * 10**9
_MOST_WAITING_LINES = 20_000
_MAY_YIELD = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class Inference:
    def __init__(self, tracker: IterationTracker, optimizers: Optimizers, calls: ModelCalls) -> None:
        self._tracker, self._recorder, self._optimizers, self._calls = tracker, tracker.recorder, optimizers, calls
        self.enabled = True  # until the job trains, or marks an iteration
        self.sees_optimizers = False  # the profile began before the job could build one
        self.on_discard: list[Callable[[], None]] = []
        self.before_end: Callable[[], None] = lambda: None
        self.on_first_call: list[Callable[[], None]] = []
        self.fetches = FetchesBetweenCalls(self._recorder)
        self._running = threading.Lock()  # held during a call
        # Hooks hold this while they work on a call, since another thread may begin to train, and take that call back.
        self.lock = BoundedLock()
        self._ends_with: object = None  # the owner of the forward or the generation that is the whole call, if any
        self._frame: weakref.ref[object] | None = None  # otherwise the call ends when this frame does
        self._code: CodeType | None = None
        self.may_yield = False  # the call that is running is a generator or a coroutine
        self._thread = tracker.threads.mine()  # on which that call began
        self._began_ns, self._forwards = 0, 0
        self._kinds: dict[Hashable, int] = {}
        self._has_kind = False  # the call that is running

    @property
    def may_train(self) -> bool:
        optimizers = self._optimizers
        return not self.sees_optimizers or bool(optimizers.built or optimizers.with_state or optimizers.step_count)

    @property
    def is_open_here(self) -> bool:
        opened = self._tracker.open
        return bool(opened) and opened[-1].owner is self and opened[-1].timeline.on_own_thread()

    @property
    def has_calls_to_record(self) -> bool:
        """One forward alone is more likely a check than a job."""
        return self._recorder.unopened is not None and self._forwards > 1

    def call_begins(self, calls: Calls, owner: object) -> None:
        """Call this at an outermost forward. It may be inside a call that has begun."""
        tracker, settings = self._tracker, self._recorder.settings
        self._forwards += 1
        if not self.enabled or self.is_open_here or not tracker.accepts_iterations:
            return
        if (settings.barrier or settings.capture) and self.may_train:  # those are meant for its training
            return
        frame, thread = calls.outermost, tracker.threads.mine()
        call = None if frame is None else on_return(frame, self._frame_returned)
        # The rest of a call that was left out must not pass for a whole one, once the other thread's has ended.
        if (call is not None and call == thread.left_out_call) or not self._running.acquire(blocking=False):
            thread.left_out_call = call
            self._note_overlap()
            return
        if self._recorder.header is None and self._recorder.unopened is None:
            self._recorder.unopened, self._began_ns = [], self._recorder.now_ns()
            self._recorder.find_rank()
            for action in self.on_first_call:
                action()
        if settings.barrier:
            self._recorder.open()
        self._frame, self._code, self._ends_with = call, frame and frame.f_code, owner if call is None else None
        self._thread, self.may_yield = thread, bool(call and frame and frame.f_code.co_flags & _MAY_YIELD)
        self.fetches.call_begins()
        self._has_kind = False
        tracker.begin(self, tracker.phases.get(INFERENCE))

    def check_whose_forward(self) -> None:
        """Call this at an outermost forward on any thread, while the call `may_yield`.

        A server may run another such call on the same thread meanwhile, or resume this one on another thread. From
        then on, each forward of that function is an iteration.
        """
        frame, call = self._calls.on_the_stack().outermost, self._frame
        if frame is None or call is None or frame.f_code is not self._code:
            return
        if (frame.f_trace is call()) != self.is_open_here:
            self._calls.is_interleaved(frame.f_code)
            self._end(finished=False, keep=False)

    def _note_overlap(self) -> None:
        phase = self._tracker.phases.by_name.get(INFERENCE)
        if phase is not None and not phase.calls_overlap:
            phase.calls_overlap = True
            self._tracker.phases.set_fact(INFERENCE, "calls_overlap", True)

    def note_kind(self, kind: Hashable) -> None:
        """A job may call several models, whose times cannot be compared. A call's first forward says which it is."""
        if not self._has_kind and self.is_open_here:
            self._has_kind, is_known = True, kind in self._kinds or len(self._kinds) < MAX_CALL_KIND
            number = self._kinds.setdefault(kind, len(self._kinds)) if is_known else MAX_CALL_KIND
            self._tracker.open[-1].flags |= number << CALL_KIND_SHIFT

    def wrapped_call_begins(self, owner: object) -> None:
        """For a framework's call, whose start is seen. That is before its first forward."""
        if self.enabled and not self._tracker.threads.mine().parts:
            calls = self._calls.on_the_stack()  # a function of the job's that is named `generate` may make many calls
            is_plain = calls.generate is not None and not self._calls.is_a_method(calls.generate.f_code)
            calls = calls._replace(outermost=None) if is_plain and calls.outermost is calls.generate else calls
            self.lock.run(self.call_begins, calls, owner)

    def part_ended(self, owner: object, failed: bool) -> None:
        """Call this at the end of whatever `call_begins` was called for. A traceback would keep the frame alive."""
        if (owner is self._ends_with or failed) and self.is_open_here:
            self._end(finished=not failed)

    def fetch_begins(self) -> None:
        if self._code is not None and self.is_open_here:
            self._calls.is_a_loop(self._code)
            self._end(finished=True)
        if self.enabled:
            self.fetches.fetch_begins()

    @guarded
    def _frame_returned(self, reference: object) -> None:
        self.lock.run(self._end_if_of, reference)

    def _end_if_of(self, frame: object) -> None:
        if frame is self._frame and self._tracker.open:
            self._end(finished=self.is_open_here)

    def _end(self, finished: bool, keep: bool = True) -> None:
        self._frame = self._code = self._ends_with = None
        self.may_yield = False
        self.before_end()
        if not self.is_open_here:
            self._thread.parts.clear()
        self._tracker.end(self, finished, keep)
        self._running.release()
        if keep and self.has_calls_to_record and self._is_sure():
            self._recorder.open()

    def _is_sure(self) -> bool:
        """A rank must agree on the run's id while its job has a store, and Ray ends an actor without warning."""
        recorder, may_train = self._recorder, self.may_train
        if not may_train and (distributed() or find_role().name is not None):
            return True
        patience_ns = _SURE_AFTER_NS_IF_IT_MAY_TRAIN if may_train else _SURE_AFTER_NS
        return recorder.now_ns() - self._began_ns > patience_ns or len(recorder.unopened or ()) > _MOST_WAITING_LINES

    def stop(self) -> None:
        """Call this when the process turns out to train, to mark its own iterations, or to launch others."""
        if self.enabled:
            self.lock.run(self._stop)

    def _stop(self) -> None:
        self.start_again()
        self.enabled = False

    def start_again(self) -> None:
        if self._tracker.open and self._tracker.open[-1].owner is self:
            self._end(finished=False, keep=False)
        if self._recorder.unopened is not None:
            self._tracker.discard(INFERENCE)
        self._forwards, self.fetches = 0, FetchesBetweenCalls(self._recorder)
        for action in self.on_discard:
            action()
