"""Sees the operators that multiply matrices, for as long as an iteration is counted.

Ours is the last stop before the device's own kernel, and passes each call on to it. Unlike a dispatch mode, that is
invisible to autocast, to the compiler and to fused paths, and it sees the local shapes of sharded tensors.
"""

from __future__ import annotations

import contextlib
import inspect
import threading
from typing import Any, Callable

import torch

from rankprof.hooks.core.bytecode import names_before
from rankprof.hooks.core.guard import skip_dynamo
from rankprof.hooks.core.stacks import innermost_frame_of
from rankprof.hooks.core.upstream import FLOPS, has, loaded
from rankprof.hooks.flops.formulas import ASCEND_FORMULAS, FORMULAS, Formula

_KEY = "BackendSelect"
_WAITS = {"sleep", "wait", "get", "join", "acquire", "recv", "accept", "read", "readline", "select", "poll"}
# A thread may have looked a kernel up just before it was taken out, so kernels are never freed.
_kept: list[object] = []


def _others_are_quiet() -> bool:
    """The dispatcher must not be changed while another thread may be calling an operator."""
    for thread in threading.enumerate():
        if thread is not threading.current_thread() and (fields := innermost_frame_of(thread.ident)):
            code, line, offset, scope = fields
            uses_torch = not {"torch", "nn", "F"}.isdisjoint(scope) and not thread.name.startswith("rankprof")
            if uses_torch and _WAITS.isdisjoint(names_before(code, line, offset)):
                return False
    return True


class Operators:
    def __init__(self, saw: Callable[[Formula, tuple[Any, ...], Any], None]) -> None:
        self._saw = saw
        self._library: Any = None
        self._inside: set[int] = set()  # threads that are in an operator, which may call others
        is_given_keys = "with_keyset" in inspect.signature(torch.library.Library.impl).parameters
        self.can_hook = has(FLOPS) and is_given_keys and hasattr(torch.library.Library, "_destroy")

    def hook(self, on_ascend: bool) -> bool:
        """Returns whether they are hooked."""
        if self._library is None and self.can_hook and _others_are_quiet():
            self._library = {}
            for name, formula in {**FORMULAS, **(ASCEND_FORMULAS if on_ascend else {})}.items():
                packet = loaded("torch", "ops", *name.split("::"))
                for overload in () if packet is None else packet.overloads():
                    self._register(getattr(packet, overload), formula)
        return self._library is not None

    def unhook(self) -> None:
        """If it cannot be done now, the kernels stay and only pass calls on."""
        if self._library is not None and _others_are_quiet():
            libraries, self._library = self._library, None
            for library in libraries.values():
                library._destroy()

    def _register(self, operator: Any, formula: Formula) -> None:
        name, inside, saw = operator.name(), self._inside, self._saw
        if not torch._C._dispatch_has_kernel(name) or torch._C._dispatch_has_kernel_for_dispatch_key(name, _KEY):
            return
        below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)

        @skip_dynamo
        def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
            if (thread := threading.get_ident()) in inside:
                return operator.redispatch(keys & below, *args, **kwargs)
            inside.add(thread)
            try:
                result = operator.redispatch(keys & below, *args, **kwargs)
            finally:
                inside.discard(thread)
            saw(formula, args, result)
            return result

        if operator.namespace not in self._library:
            self._library[operator.namespace] = torch.library.Library(operator.namespace, "IMPL")
        self._library[operator.namespace].impl(name.partition("::")[2], kernel, _KEY, with_keyset=True)
        with contextlib.suppress(AttributeError, RuntimeError):  # it is new in PyTorch 2.9
            _kept.append(torch.library.get_kernel(operator, _KEY))
