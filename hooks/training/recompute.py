"""Sees activation recomputation, and charges it to the watched modules that were running when it was set up."""

from __future__ import annotations

from typing import Any

import torch.utils.checkpoint
from torch import nn

from rankprof.hooks.core.guard import guarded, skip_dynamo
from rankprof.hooks.core.models import is_compiled
from rankprof.hooks.core.patches import Function
from rankprof.hooks.core.upstream import loaded
from rankprof.hooks.iterations.context import Context
from rankprof.schema import RECOMPUTE, SPAN


def has_compiled() -> bool:
    module = loaded("torch._dynamo.convert_frame")
    return module is not None and bool(getattr(module, "FRAME_COUNTER", True))


class Recomputation:
    def __init__(self, context: Context) -> None:
        self.seen = self._was_traced = False
        self.may_be_hidden = False  # the job did something that could be a kind of recomputation that we do not know
        self._sees_compiled: bool | None = None  # None until the compiler is loaded
        self._tracker, self._spans, self._parts, self._patches = (
            context.tracker,
            context.spans,
            context.parts,
            context.patches,
        )
        checkpoint = torch.utils.checkpoint
        self.follow(getattr(checkpoint, "CheckpointFunction", None), "forward", "run_function")
        self.follow(getattr(checkpoint, "_CheckpointFrame", None), "__init__", "recompute_fn")
        self.follow_compiler()

    def follow_compiler(self) -> None:
        """Compiled code recomputes inside its backward graph, so a checkpoint shows only while Dynamo traces it."""
        owner = loaded("torch._higher_order_ops.wrap", "TagActivationCheckpoint")
        if self._sees_compiled is not None or owner is None:
            return

        def make(original: Function) -> Function:
            def traced(*args: Any, **kwargs: Any) -> Any:
                self._was_traced |= torch.is_grad_enabled()
                self.seen |= self._was_traced
                return original(*args, **kwargs)

            return traced

        self._sees_compiled = self._patches.wrap(owner, "divide_kwargs", make) and not has_compiled()

    @property
    def happens(self) -> bool | None:
        """Whether the job recomputes activations, or None if we cannot tell."""
        compiled, budget = has_compiled(), loaded("torch._functorch.config", "activation_memory_budget")
        if self.seen or (compiled and budget is not None and budget < 1):
            return True
        return None if self.may_be_hidden or (compiled and not self._sees_compiled) else False

    def may_be_compiled(self, models: list[nn.Module]) -> bool:
        """Whether recomputation may be hidden inside a compiled backward."""
        budget = loaded("torch._functorch.config", "activation_memory_budget") or 1
        return self._was_traced or ((budget < 1 or not self._sees_compiled) and any(map(is_compiled, models)))

    def follow(self, owner: Any, method: str, attribute: str) -> None:
        """For a method that leaves the function to be run again in an attribute of its first argument."""

        def make(original: Function) -> Function:
            def keep(holder: Any, *args: Any, **kwargs: Any) -> Any:
                result = original(holder, *args, **kwargs)
                self._wrap_recompute_function(holder, attribute)
                return result

            return keep

        self.may_be_hidden |= not self._patches.wrap(owner, method, make)

    @guarded
    def _wrap_recompute_function(self, holder: Any, attribute: str) -> None:
        function = getattr(holder, attribute, None)
        if function is None or self._tracker.timeline is None:
            return
        names = [scope.name for scope in self._tracker.threads.mine().scopes if scope.kind != SPAN]

        @skip_dynamo
        def again(*args: Any, **kwargs: Any) -> Any:
            owner = self._enter(names)
            try:
                return function(*args, **kwargs)
            finally:  # the non-reentrant kind stops early, with an exception
                self._leave(owner, names)

        setattr(holder, attribute, again)

    @guarded
    def _enter(self, names: list[str]) -> object:
        self.seen, owner = True, object()
        self._parts.push(owner, RECOMPUTE)
        for name in names:
            self._spans.push(owner, RECOMPUTE, name)
        return owner

    @guarded
    def _leave(self, owner: object, names: list[str]) -> None:
        for _ in names:
            self._spans.pop(owner)
        self._parts.pop(owner)
