"""Finds passes of attention with no markers. Nearly every implementation is an `autograd.Function`."""

from __future__ import annotations

import contextlib
import inspect
import weakref
from typing import Any, Callable

import torch

from rankprof.hooks.guard import guarded, hidden, tolerating
from rankprof.hooks.loop import Loop
from rankprof.hooks.patches import Function, Patches, moved
from rankprof.hooks.rings.call import Call, Kind
from rankprof.hooks.rings.libraries import LIBRARIES
from rankprof.hooks.timeline import Timeline, in_backward

_NEEDED_FOR = "ring attention that has no markers"


class Swaps:
    """Ulysses' all-to-alls: each is a Function of its own, and together they bracket one attention."""

    def __init__(self, call: Call, dimensions: list[int]) -> None:
        self.call, self.dimensions, self.count, self.closing = call, dimensions, 0, False


class Finder:
    def __init__(self, loop: Loop, patches: Patches) -> None:
        self._loop, self._patches = loop, patches
        self._kinds: weakref.WeakKeyDictionary[type, Kind] = weakref.WeakKeyDictionary()
        self._loops: dict[str, Kind] = {}
        self._swaps: dict[str, Swaps] = {}  # by direction
        function = torch.autograd.function
        base = getattr(function, "_SingleLevelFunction", None)
        if base is None:
            moved(_NEEDED_FOR)
        else:
            patches.replace(base, "apply", classmethod(self._forward_wrapper(base)))
        backward = getattr(function, "BackwardCFunction", None)
        patches.wrap(backward, "apply", self._backward_wrapper, _NEEDED_FOR)
        patches.wrap(backward, "apply_boxed", self._backward_wrapper, None)

    def attach(self) -> None:
        for library in LIBRARIES:
            with tolerating(f"the ring attention of {library.modules[0]}"):
                library.attach(self)

    def _forward_wrapper(self, base: type) -> Function:
        loop, earlier = self._loop, vars(base).get("apply")

        @hidden
        def apply(function: Any, *args: Any, **kwargs: Any) -> Any:
            original = super(base, function).apply if earlier is None else earlier.__get__(None, function)  # type: ignore[arg-type]
            if loop.detail is None:
                return original(*args, **kwargs)
            return self.observed_call(self._begin_forward(function, args), original, args, kwargs)

        return apply

    def _backward_wrapper(self, original: Function) -> Function:
        loop = self._loop

        def apply(context: Any, *args: Any) -> Any:
            if loop.detail is None:
                return original(context, *args)
            return self.observed_call(self._begin_backward(context), original, (context, *args), {})

        return apply

    @hidden
    def observed_call(
        self, call: Call | None, original: Function, args: tuple[Any, ...], kwargs: dict[str, Any]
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
        kind = self._loops.setdefault(module.__name__, Kind(module.__name__, "attention"))

        def make(original: Function) -> Function:
            def loop(*args: Any, **kwargs: Any) -> Any:
                call = self._begin_loop(kind, direction, _arguments(original, args, kwargs))
                return self.observed_call(call, original, args, kwargs)

            return loop

        self._patches.wrap(module, name, make, f"the ring attention of {module.__name__}")

    def wrap_step_end(self, owner: Any, name: str) -> None:
        """For a method that returns when a step is over, where the transfers do not show that."""

        def make(original: Function) -> Function:
            def end_step(*args: Any, **kwargs: Any) -> Any:
                result = original(*args, **kwargs)
                self._hint()
                return result

            return end_step

        self._patches.wrap(owner, name, make, "the steps of all-gather attention")

    @guarded
    def _hint(self) -> None:
        calls = self._loop.threads.mine().calls
        if calls:
            calls[-1].hint_step_end()

    @guarded
    def _begin_loop(self, kind: Kind, direction: str, argument: Callable[[str], Any]) -> Call | None:
        return self._begin(kind, direction, argument)

    # Calls

    def _kind(self, function: type) -> Kind:
        kind = self._kinds.get(function)
        if kind is None:
            kind = self._kinds[function] = Kind(function.__module__, function.__name__)
        return kind

    @guarded
    def _begin_forward(self, function: Any, args: tuple[Any, ...]) -> Call | None:
        kind = self._kind(function)
        if kind.all_to_all:
            dimensions = [each for each in args if type(each) is int][:2]
            # A mixture of experts swaps flat tokens, and names no dimensions.
            heads = any(isinstance(each, torch.Tensor) and each.dim() >= 3 for each in args)
            return self._begin_swap(kind, "fwd", dimensions) if heads and len(dimensions) == 2 else None
        return self._begin(kind, "fwd", _arguments(function.forward, (None, *args), {}))

    @guarded
    def _begin_backward(self, context: Any) -> Call | None:
        kind = self._kind(context._forward_cls)
        if kind.all_to_all:
            return self._begin_swap(kind, "bwd", []) if kind.swaps else None
        return self._begin(kind, "bwd", lambda name: getattr(context, name, None))

    def _timeline(self, kind: Kind) -> Timeline | None:
        if kind.attends or kind.all_to_all:
            self._loop.settle()
        timeline = self._loop.detail
        return timeline if timeline is not None and timeline.reaches_device() else None

    def _begin(self, kind: Kind, direction: str, argument: Callable[[str], Any]) -> Call | None:
        timeline, thread = self._timeline(kind), self._loop.threads.mine()
        if timeline is None or thread.ring is not None:
            return None
        call = Call(kind, direction, timeline, argument)
        call.recomputed, call.parent = direction == "fwd" and in_backward(), thread.parent_in(timeline)
        # An event for every Function would cost too much. Until we know one, its pass begins at its first transfer.
        if (kind.attends or kind.all_to_all) and timeline.has_room():
            call.entry = timeline.start_mark()
        thread.calls.append(call)
        return call

    def _begin_swap(self, kind: Kind, direction: str, dimensions: list[int]) -> Call | None:
        calls, timeline = self._loop.threads.mine().calls, self._timeline(kind)
        if timeline is None or (calls and calls[-1].kind is kind):  # its backward applies it again
            return None
        swaps = self._swaps.get(direction)
        if swaps is not None and swaps.call.timeline is timeline and swaps.call.kind is kind:
            calls.append(swaps.call)
        elif (call := self._begin(kind, direction, lambda name: None)) is not None:
            swaps = self._swaps[direction] = Swaps(call, dimensions)
        else:
            return None
        swaps.count += 1
        # The output is swapped back, the other way round.
        swaps.closing = dimensions != swaps.dimensions if direction == "fwd" else swaps.count == kind.swaps
        return swaps.call

    @guarded
    def _end(self, call: Call, finished: bool) -> None:
        calls = self._loop.threads.mine().calls
        if call in calls:
            del calls[calls.index(call) :]
        whole = finished and call.timeline.end is None
        if call.kind.all_to_all:
            swaps = self._swaps.get(call.direction)
            if swaps is not None and (swaps.closing or not whole):
                del self._swaps[call.direction]
                if whole:
                    call.kind.swaps = swaps.count
                    call.finish_all_to_all()
        elif whole and call.moments:
            call.finish()
        call.argument = lambda name: None  # it holds the job's tensors


def _arguments(function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[str], Any]:
    def argument(name: str) -> Any:
        with contextlib.suppress(TypeError, ValueError):
            return inspect.signature(function).bind_partial(*args, **kwargs).arguments.get(name)

    return argument
