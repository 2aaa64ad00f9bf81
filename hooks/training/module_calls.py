"""Puts our code round modules' calls, and keeps what we know about each module outside it.

We add no module hook and set no attribute on a module. Hooks turn off fused paths, and anything on a module is copied
and pickled with it. Instead we wrap `Module.__call__`, and look each module up by its id.
"""

from __future__ import annotations

import weakref
from threading import get_ident
from types import FunctionType
from typing import Any, Callable, NamedTuple, Protocol

import torch
from torch import nn

from rankprof.hooks.core.errors import JobErrors
from rankprof.hooks.core.guard import compiling, skip_dynamo, tracing
from rankprof.hooks.core.models import Model
from rankprof.hooks.core.patches import Function, Patches, subclasses
from rankprof.hooks.core.stacks import calling_frames
from rankprof.hooks.core.upstream import loaded
from rankprof.hooks.iterations.generation import GenerateCall
from rankprof.hooks.timing.timeline import in_backward
from rankprof.hooks.training.backward import ModuleCall

# Torch's own `Module.__call__` reads only these, to choose which of them to call.
_CHOICES = "_compiled_call_impl", "_call_impl"


class Listener(Protocol):
    outermost: tuple[int, str | None] | None  # the thread and the name of the outermost call that is running

    def enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...
    def leave(self, entered: Entered, output: Any, error: BaseException | None) -> None: ...


class ModuleInfo:
    """What we know about a module that is watched, or that the job has called from outside any other."""

    name: str | None = None  # it has one if its calls are timed
    called_directly = in_a_model = False
    model: Model | None = None  # that it is or wraps
    # It is shown the next call, and the one after for as long as it returns True.
    observer: Callable[[nn.Module, tuple[Any, ...]], bool | None] | None = None
    decodes_in: GenerateCall | None = None  # while that call lasts, the module's forwards need only be counted

    @property
    def key(self) -> str | int:
        """A job may wrap its model anew in each iteration. Each wrapper then takes the name of one that is gone."""
        return self.name or id(self)


class Entered(NamedTuple):
    info: ModuleInfo
    outermost: bool
    timed: bool
    call: ModuleCall | None


class ModuleCallWrapper:
    def __init__(self, listener: Listener, errors: JobErrors, patches: Patches) -> None:
        self._listener, self._errors, self._patches = listener, errors, patches
        # These are by id, since a module may be unhashable.
        self.infos: dict[int, ModuleInfo] = {}
        self.owners: dict[int, Model] = {}  # the model that each submodule belongs to
        self._references: dict[int, weakref.ref[nn.Module]] = {}
        original = nn.Module.__call__
        patches.wrap(nn.Module, "__call__", self.wrap)
        wrapped = nn.Module.__call__
        _tell_dynamo(original, wrapped)
        patches.on_undo(lambda: _tell_dynamo(wrapped, original))

    def attach(self) -> None:
        """Wraps each `__call__` that bypasses torch's own, as GPyTorch's does."""
        for kind in subclasses(nn.Module):
            call = vars(kind).get("__call__")
            if isinstance(call, FunctionType) and {"__call__", "super", *_CHOICES}.isdisjoint(call.__code__.co_names):
                self._patches.wrap(kind, "__call__", self.wrap)

    @skip_dynamo
    def wrap(self, original: Function) -> Function:
        listener, infos, errors = self._listener, self.infos, self._errors
        only_chooses = getattr(getattr(original, "__code__", None), "co_names", None) == _CHOICES

        @skip_dynamo
        def observe(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            info, outermost = infos.get(id(module)), listener.outermost
            if info and info.decodes_in and not outermost and info.decodes_in.count_forward(module):
                listener.outermost = get_ident(), info.name
                try:
                    return original(module, *args, **kwargs)
                except BaseException as error:
                    listener.leave(Entered(info, True, False, None), None, error)
                    raise
                finally:
                    listener.outermost = None
            if (info is None and in_backward()) or compiling() or torch.jit.is_tracing():
                return original(module, *args, **kwargs)
            entered = listener.enter(module, args, kwargs)
            if type(entered) is ModuleCallWrapper:  # this call has begun a new run, which has hooks of its own
                return entered.wrap(original)(module, *args, **kwargs)
            try:
                output = original(module, *args, **kwargs)
            except BaseException as error:
                if entered is not None:
                    listener.leave(entered, None, error)
                elif not in_backward():  # a checkpoint stops its second run with an exception
                    errors.saw(error)
                raise
            if entered is not None:
                listener.leave(entered, output, None)
            return output

        # With `with_stack`, torch.profiler reads the local `self` of `Module.__call__`, and crashes if there is none.
        def call(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if tracing():
                return original(self, *args, **kwargs)
            if not (outermost := listener.outermost):
                return observe(self, args, kwargs)
            info = infos.get(id(self))
            if info and (outermost[0] != get_ident() or info.name not in (outermost[1], None) or info.observer):
                return observe(self, args, kwargs)
            # Inside the outermost call, a module that has no name of its own has nothing to add. Most calls end here,
            # so we make torch's choice for it, and the job runs no more frames than it would without us.
            if only_chooses and self._compiled_call_impl is None:
                return self._call_impl(*args, **kwargs)
            return original(self, *args, **kwargs)

        return call

    def info_of(self, module: nn.Module) -> ModuleInfo:
        if id(module) not in self.infos:
            self._remember(module)
            self.infos[id(module)] = ModuleInfo()
        return self.infos[id(module)]

    def set_owner(self, module: nn.Module, model: Model) -> None:
        self._remember(module)
        self.owners[id(module)] = model

    def _remember(self, module: nn.Module) -> None:
        key = id(module)

        def forget(_: object) -> None:
            for table in (self.infos, self.owners, self._references):
                table.pop(key, None)

        if key not in self._references:
            self._references[key] = weakref.ref(module, forget)


def running_module() -> nn.Module | None:
    """The innermost module that this thread is calling. It walks the stack, so it is for rare callers."""
    frames = (each for each in calling_frames() if each.f_code.co_name == "call" and each.f_globals is globals())
    return next((frame.f_locals["self"] for frame in frames), None)


def _tell_dynamo(old_call: Function, new_call: Function) -> None:
    """Dynamo goes straight to a module's `forward` only while `Module.__call__` is the one that it has on file."""
    variables = loaded("torch._dynamo.variables.nn_module")
    if getattr(variables, "unpatched_nn_module_call", None) is old_call:
        variables.unpatched_nn_module_call = new_call
