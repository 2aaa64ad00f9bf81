"""Sees activation recomputation, and charges it to the watched modules that were running when it was set up."""

from __future__ import annotations

from typing import Any

import torch.utils.checkpoint

from rankprof.hooks.guard import guarded, hidden
from rankprof.hooks.loop import Loop
from rankprof.hooks.patches import Function, Patches
from rankprof.hooks.spans import Spans
from rankprof.schema import RECOMPUTE, SPAN

_NEEDED_FOR = "recomputation inside watched modules"


class Recomputation:
    """Stands in for the function that a checkpoint will run again."""

    def __init__(self, function: Function, spans: Spans, names: list[str]) -> None:
        self._function, self._spans, self._names = function, spans, names

    @hidden
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._enter()
        try:
            return self._function(*args, **kwargs)
        finally:  # the non-reentrant kind stops early, with an exception
            self._leave()

    @guarded
    def _enter(self) -> None:
        for name in self._names:
            self._spans.push(self, RECOMPUTE, name)

    @guarded
    def _leave(self) -> None:
        for _ in self._names:
            self._spans.pop(self)


def follow_recomputation(loop: Loop, spans: Spans, patches: Patches) -> None:
    @guarded
    def follow(holder: Any, attribute: str) -> None:
        if loop.detail is not None:
            names = [scope.name for scope in loop.threads.mine().scopes if scope.kind != SPAN]
            if names:
                setattr(holder, attribute, Recomputation(getattr(holder, attribute), spans, names))

    def keeps(attribute: str) -> Function:
        """For a function that leaves what is to be run again in an attribute of its first argument."""

        def make(original: Function) -> Function:
            def keep(holder: Any, *args: Any, **kwargs: Any) -> Any:
                result = original(holder, *args, **kwargs)
                follow(holder, attribute)
                return result

            return keep

        return make

    checkpoint = torch.utils.checkpoint
    patches.wrap(getattr(checkpoint, "CheckpointFunction", None), "forward", keeps("run_function"), _NEEDED_FOR)
    patches.wrap(getattr(checkpoint, "_CheckpointFrame", None), "__init__", keeps("recompute_fn"), _NEEDED_FOR)
