"""Puts our code round modules' calls.

We add no module hook. Hooks are pickled and copied with a model, and turn off fused paths. Instead we fill the slot
that `Module.compile` uses, `_compiled_call_impl`, which torch calls if it is set and leaves out of a module's state.
The class's own slot shows us modules that we have not met. Each then gets a probe or None, and costs nothing more.
"""

from __future__ import annotations

import weakref
from threading import get_ident
from typing import Any, Protocol

from torch import nn

from rankprof.hooks.guard import compiling, hidden
from rankprof.hooks.models import Model
from rankprof.hooks.patches import Function, Patches
from rankprof.hooks.threads import Scope

_SLOT = "_compiled_call_impl"


class Listener(Protocol):
    outermost: tuple[int | None, str | None]  # the thread and name of such a call that is running

    def meet(self, module: nn.Module) -> Probe | None: ...
    def enter(self, probe: Probe, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...
    def leave(self, probe: Probe, entered: Any, output: Any, error: BaseException | None) -> None: ...
    def passing(self, error: BaseException) -> None: ...


class Probe:
    """Stands in a module's slot."""

    def __init__(self, listener: Listener, module: nn.Module) -> None:
        self.listener = listener
        self.module = weakref.ref(module)  # a cycle would keep a deleted model's memory until the next collection
        self.compiled = vars(module).get(_SLOT)
        self.name: str | None = None  # set if its calls are timed
        self.adopted = False  # it has been called from outside any module
        self.model: Model | None = None
        self.shows_dtype_of: Model | None = None
        self.cruises_in: tuple[Scope, ...] | None = None  # what its call opens, if that may be part of a cruise

    @hidden
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module: Any = self.module()
        forward = module._call_impl if self.compiled is None else self.compiled
        if compiling():
            return forward(*args, **kwargs)
        # Inside the outermost call, a module that has no name of its own has nothing to add.
        thread, name = self.listener.outermost
        if thread == get_ident() and self.name in (name, None) and self.shows_dtype_of is None:
            return forward(*args, **kwargs)
        entered = self.listener.enter(self, module, args, kwargs)
        if entered is None:
            return forward(*args, **kwargs)
        try:
            output = forward(*args, **kwargs)
        except BaseException as error:
            self.listener.leave(self, entered, None, error)
            raise
        self.listener.leave(self, entered, output, None)
        return output

    def __reduce__(self) -> tuple[Any, ...]:
        """Some modules, such as RNNs, copy their whole `__dict__`. The copy's slot gets None."""
        return type(None), ()


def compiled_in_place(module: nn.Module) -> bool:
    slot = vars(module).get(_SLOT)
    return (slot.compiled if isinstance(slot, Probe) else slot) is not None


class Probes:
    def __init__(self, listener: Listener, patches: Patches) -> None:
        self._listener = listener
        # By id, since a module may be unhashable.
        self._touched: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()

        @hidden
        def unmet(module: Any, *args: Any, **kwargs: Any) -> Any:
            probe = None if compiling() else listener.meet(module)
            if probe is None:
                return module._call_impl(*args, **kwargs)
            try:
                return probe(*args, **kwargs)
            except BaseException as error:
                listener.passing(error)
                raise

        patches.replace(nn.Module, _SLOT, unmet)
        patches.wrap(nn.Module, "_replicate_for_data_parallel", _without_probe, None)
        patches.wrap(nn.Module, "compile", self._keeping_probe, None)
        patches.on_undo(self._remove_all)

    def of(self, module: nn.Module) -> Probe:
        probe = vars(module).get(_SLOT)
        if not isinstance(probe, Probe):
            probe = vars(module)[_SLOT] = Probe(self._listener, module)
            self._touched[id(module)] = module
        return probe

    def pass_over(self, module: nn.Module) -> None:
        if _SLOT not in vars(module):
            vars(module)[_SLOT] = None
            self._touched[id(module)] = module

    def remove(self, module: nn.Module) -> None:
        vars(module)[_SLOT] = self.of(module).compiled

    def _keeping_probe(self, original: Function) -> Function:
        def compile(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            probe = self.of(module)
            result = original(module, *args, **kwargs)
            if vars(module)[_SLOT] is not probe:
                probe.compiled, vars(module)[_SLOT] = vars(module)[_SLOT], probe
            return result

        return compile

    def _remove_all(self) -> None:
        for module in list(self._touched.values()):
            slot = vars(module).pop(_SLOT, None)
            slot = slot.compiled if isinstance(slot, Probe) else slot
            if slot is not None:
                vars(module)[_SLOT] = slot


def _without_probe(original: Function) -> Function:
    """`DataParallel` copies a module's `__dict__`, and a replica must not call the module that it came from."""

    def replicate(module: nn.Module) -> Any:
        replica: nn.Module = original(module)
        probe = vars(replica).get(_SLOT)
        vars(replica)[_SLOT] = probe.compiled if isinstance(probe, Probe) else probe
        return replica

    return replicate
