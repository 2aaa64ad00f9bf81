"""Puts our code round modules' calls, and keeps what we know about each module outside it.

We add no module hook and set no attribute on a module. Hooks turn off fused paths, and anything on a module is copied
and pickled with it. Instead we wrap `Module.__call__`, and look each module up by its id.
"""

from __future__ import annotations

import weakref
from threading import get_ident
from typing import Any, Protocol

import torch
from torch import nn

from rankprof.hooks.core.guard import compiling, tracing
from rankprof.hooks.core.models import Model
from rankprof.hooks.core.patches import Function, Patches
from rankprof.hooks.timing.threads import Scope
from rankprof.hooks.core.upstream import loaded


class Listener(Protocol):
    outermost: tuple[int | None, str | None]  # the thread and name of such a call that is running

    def meet(self, module: nn.Module) -> ModuleInfo | None: ...
    def enter(self, info: ModuleInfo, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...
    def leave(self, info: ModuleInfo, entered: Any, output: Any, error: BaseException | None) -> None: ...
    def passing(self, error: BaseException) -> None: ...


class ModuleInfo:
    """What we know about a module whose calls matter to us."""

    def __init__(self) -> None:
        self.name: str | None = None  # set if its calls are timed
        self.adopted = False  # it has been called from outside any module
        self.model: Model | None = None
        self.shows_dtype_of: Model | None = None
        self.cruises_in: tuple[Scope, ...] | None = None  # what its call opens, if that may be part of a cruise


class ModuleCallWrapper:
    def __init__(self, listener: Listener, patches: Patches) -> None:
        self._listener = listener
        # By id, since a module may be unhashable. A module that has been called only inside others has None.
        self._calls: dict[int, ModuleInfo | None] = {}
        self._references: dict[int, weakref.ref[nn.Module]] = {}
        original = nn.Module.__call__
        patches.wrap(nn.Module, "__call__", self._wrapper)
        wrapped = nn.Module.__call__
        _tell_dynamo(original, wrapped)
        patches.on_undo(lambda: _tell_dynamo(wrapped, original))

    def _wrapper(self, original: Function) -> Function:
        listener, infos = self._listener, self._calls

        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if tracing():
                return original(module, *args, **kwargs)
            info, (thread, name) = infos.get(id(module)), listener.outermost
            # Inside the outermost call, a module that has no name of its own has nothing to add. Most calls end here.
            if thread is not None and (
                info is None or (thread == get_ident() and info.name in (name, None) and info.shows_dtype_of is None)
            ):
                return original(module, *args, **kwargs)
            if compiling() or torch.jit.is_tracing():
                return original(module, *args, **kwargs)
            if id(module) not in infos:
                info = listener.meet(module)
            entered = None if info is None else listener.enter(info, module, args, kwargs)
            try:
                output = original(module, *args, **kwargs)
            except BaseException as error:
                if info is None or entered is None:
                    listener.passing(error)
                else:
                    listener.leave(info, entered, None, error)
                raise
            if info is not None and entered is not None:
                listener.leave(info, entered, output, None)
            return output

        return call

    def of(self, module: nn.Module) -> ModuleInfo:
        self.pass_over(module)
        info = self._calls[id(module)]
        if info is None:
            info = self._calls[id(module)] = ModuleInfo()
        return info

    def pass_over(self, module: nn.Module) -> None:
        """Notes a module, so that a call of it from outside its model is not taken for another model's."""
        key = id(module)
        if key not in self._calls:
            self._calls[key] = None
            self._references[key] = weakref.ref(module, lambda _: self._forget(key))

    def remove(self, module: nn.Module) -> None:
        self._calls[id(module)] = None

    def _forget(self, key: int) -> None:
        del self._calls[key], self._references[key]


def _tell_dynamo(old_call: Function, new_call: Function) -> None:
    """Dynamo goes straight to a module's `forward` only while `Module.__call__` is the one that it has on file."""
    variables = loaded("torch._dynamo.variables.nn_module")
    if getattr(variables, "unpatched_nn_module_call", None) is old_call:
        variables.unpatched_nn_module_call = new_call
