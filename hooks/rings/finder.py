"""Finds passes of attention with no markers. Nearly every implementation is an `autograd.Function`.

We wrap the forward and backward of those whose names give them away, and of any other once it is seen to communicate.
No other Function pays anything, or looks different to Dynamo.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import weakref
from types import CodeType
from typing import Any, Callable

import torch

from rankprof.hooks.comms.thread_state import CommThread
from rankprof.hooks.comms.work import PendingWork
from rankprof.hooks.core.guard import compiling, guarded, skip_dynamo, tolerating, tracing
from rankprof.hooks.core.patches import Function, Patches, subclasses
from rankprof.hooks.core.stacks import calling_frames
from rankprof.hooks.iterations.tracker import IterationTracker
from rankprof.hooks.rings.call import AttentionCall, AttentionFunction, suggests_attention
from rankprof.hooks.rings.libraries import LIBRARIES
from rankprof.hooks.rings.loops import LoopFinder
from rankprof.hooks.timing.timeline import in_backward

_METHODS = {"fwd": "forward", "bwd": "backward"}


class AllToAllGroup:
    """Ulysses' all-to-alls: each is a Function of its own, and together they bracket one attention."""

    def __init__(self, call: AttentionCall, dimensions: list[int]) -> None:
        self.call, self.dimensions, self.count, self.closing = call, dimensions, 0, False


class AttentionFinder:
    def __init__(self, tracker: IterationTracker, thread: CommThread, patches: Patches) -> None:
        self._tracker, self._thread, self._patches = tracker, thread, patches
        self._plain_loops = LoopFinder(tracker, thread)
        self._followed: weakref.WeakSet[type] = weakref.WeakSet()
        self._owners: dict[CodeType, type | None] = {}  # of the methods called forward or backward that we have met
        self._loops: dict[str, AttentionFunction] = {}
        self._swaps: dict[str, AllToAllGroup] = {}  # by direction

    def attach(self) -> None:
        for function in subclasses(torch.autograd.Function):
            if (
                function not in self._followed
                and (kind := AttentionFunction(function.__module__, function.__name__)).obvious
            ):
                self._follow(function, kind)
        for library in LIBRARIES:
            with tolerating(f"the ring attention of {library.modules[0]}"):
                library.attach(self)

    def saw_communication(self, issue: PendingWork, point_to_point: bool) -> None:
        """Follows the innermost Function on the stack from its next call on. Outside any, this may be a plain loop."""
        codes = (frame.f_code for frame in calling_frames() if frame.f_code.co_name in ("forward", "backward"))
        function = next(filter(None, map(self._owner, codes)), None)
        if function is None:
            if point_to_point:
                self._plain_loops.follow(issue.timeline, len(issue.timeline.intervals) - len(issue.rows))
        elif function not in self._followed and (
            point_to_point or suggests_attention(function.__name__, function.__name__)
        ):
            self._plain_loops.forget()
            self._follow(function, AttentionFunction(function.__module__, function.__name__))

    def _owner(self, code: CodeType) -> type | None:
        if code not in self._owners:
            self._owners[code] = None
            for function in subclasses(torch.autograd.Function):
                method = getattr(function, code.co_name) if code.co_name in vars(function) else None
                if method is not None and getattr(inspect.unwrap(method), "__code__", None) is code:
                    self._owners[code] = function
        return self._owners[code]

    def _follow(self, function: type, kind: AttentionFunction) -> None:
        self._followed.add(function)
        for direction, method in _METHODS.items():
            if method in vars(function):
                self._patches.wrap(function, method, functools.partial(self._wrapper, kind, direction))

    def _wrapper(self, kind: AttentionFunction, direction: str, original: Function) -> Function:
        tracker = self._tracker

        def method(*args: Any, **kwargs: Any) -> Any:
            if tracing() or not tracker.observing or compiling():
                return original(*args, **kwargs)
            return self.observed_call(self._enter(kind, direction, original, args, kwargs), original, args, kwargs)

        return method

    @skip_dynamo
    def observed_call(
        self, call: AttentionCall | None, original: Function, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if call is None:
            return original(*args, **kwargs)
        finished = False
        try:
            result = original(*args, **kwargs)
            finished = True
            return result
        finally:
            self._end(call, finished)

    # For libraries whose loop is in no Function

    def wrap_loop(self, module: Any, name: str, direction: str) -> None:
        kind = self._loops.setdefault(module.__name__, AttentionFunction(module.__name__, "attention"))
        wrapper = functools.partial(self._wrapper, kind, direction)
        self._patches.wrap(module, name, wrapper)

    def wrap_step_end(self, owner: Any, name: str) -> None:
        """For a method that returns when a step is over, where the transfers do not show that."""

        def make(original: Function) -> Function:
            def end_step(*args: Any, **kwargs: Any) -> Any:
                result = original(*args, **kwargs)
                self._hint()
                return result

            return end_step

        self._patches.wrap(owner, name, make)

    @guarded
    def _hint(self) -> None:
        calls = self._thread.calls
        if calls:
            calls[-1].hint_step_end()

    # Calls

    @guarded
    def _enter(
        self, kind: AttentionFunction, direction: str, original: Function, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> AttentionCall | None:
        if not kind.all_to_all:
            return self._begin(kind, direction, _arguments(original, args, kwargs))
        if direction == "bwd":
            return self._begin_swap(kind, direction, []) if kind.swaps else None
        if kind.swaps_dim_zero:  # the output is swapped back with its heads merged, so it has one dimension fewer
            return self._begin_swap(kind, direction, [each.dim() for each in args if isinstance(each, torch.Tensor)])
        # A mixture of experts swaps flat tokens, and names no dimensions.
        dimensions = [each for each in args if type(each) is int][:2]
        heads = any(isinstance(each, torch.Tensor) and each.dim() >= 3 for each in args)
        return self._begin_swap(kind, direction, dimensions) if heads and len(dimensions) == 2 else None

    def _begin(self, kind: AttentionFunction, direction: str, argument: Callable[[str], Any]) -> AttentionCall | None:
        timeline, thread = self._tracker.detail_here(), self._thread
        if timeline is None or thread.marked_pass is not None:
            return None
        call = AttentionCall(kind, direction, timeline, argument)
        call.recomputed, call.parent = (
            direction == "fwd" and in_backward(),
            self._tracker.threads.mine().parent_in(timeline),
        )
        if timeline.has_room():
            call.entry = timeline.start_mark()
        thread.calls.append(call)
        return call

    def _begin_swap(self, kind: AttentionFunction, direction: str, dimensions: list[int]) -> AttentionCall | None:
        calls, timeline = self._thread.calls, self._tracker.detail_here()
        if timeline is None or (calls and calls[-1].kind is kind):  # its backward applies it again
            return None
        swaps = self._swaps.get(direction)
        if swaps is not None and swaps.call.timeline is timeline and swaps.call.kind is kind:
            calls.append(swaps.call)
        elif (call := self._begin(kind, direction, lambda name: None)) is not None:
            swaps = self._swaps[direction] = AllToAllGroup(call, dimensions)
        else:
            return None
        swaps.count += 1
        # The output is swapped back, the other way round.
        swaps.closing = dimensions != swaps.dimensions if direction == "fwd" else swaps.count == kind.swaps
        return swaps.call

    @guarded
    def _end(self, call: AttentionCall, finished: bool) -> None:
        calls = self._thread.calls
        if call in calls:
            del calls[calls.index(call) :]
        whole = finished and call.timeline.end is None
        if call.kind.all_to_all:
            swaps = self._swaps.get(call.direction)
            if swaps is not None and (swaps.closing or not whole):
                del self._swaps[call.direction]
                if whole:
                    call.kind.swaps = swaps.count
                    call.finish_all_to_all(range(len(call.comm_events)))
        elif whole and call.comm_events:
            call.finish()
            if not call.is_pass and call.direction == "fwd" and not calls:  # it may be one exchange of a plain loop
                loop_call = self._plain_loops.follow(call.timeline, call.position)
                loop_call.comm_events += call.comm_events
                loop_call.issues += call.issues
        call.argument = lambda name: None  # it holds the job's tensors


def _arguments(function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[str], Any]:
    def argument(name: str) -> Any:
        with contextlib.suppress(TypeError, ValueError):
            given = inspect.signature(function).bind_partial(*args, **kwargs).arguments
            return given[name] if name in given else getattr(args[0] if args else None, name, None)

    return argument
