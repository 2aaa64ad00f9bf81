"""Times the calls of watched modules.

We add no module hook. Hooks are pickled and copied with a model, and turn off fused paths. Instead we fill the slot
that `Module.compile` uses, `_compiled_call_impl`, which torch calls if it is set and leaves out of a module's state.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Any

from torch import nn

from rankprof.hooks.backward import Backward, Call
from rankprof.hooks.guard import compiling, guarded, hidden
from rankprof.hooks.loop import Loop
from rankprof.hooks.patches import Function, Patches
from rankprof.hooks.recompute import follow_recomputation
from rankprof.hooks.spans import Spans
from rankprof.hooks.timeline import in_backward
from rankprof.schema import FORWARD, RECOMPUTE

_SLOT = "_compiled_call_impl"
# The only child of DDP, FSDP, a checkpoint wrapper or a compiled module.
_WRAPPED = ("module", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_orig_mod")


class Probe:
    """Stands in a module's slot."""

    def __init__(self, modules: Modules, module: nn.Module, name: str) -> None:
        self.modules, self.name = modules, name
        self.module = weakref.ref(module)  # a cycle would keep a deleted model's memory until the next collection
        self.compiled = vars(module).get(_SLOT)

    @hidden
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module: Any = self.module()
        forward = module._call_impl if self.compiled is None else self.compiled
        if compiling():
            return forward(*args, **kwargs)
        call = self.modules.enter(self, args, kwargs)
        output = None
        try:
            output = forward(*args, **kwargs)
            return output
        finally:
            self.modules.leave(self, call, output)

    def __reduce__(self) -> tuple[Any, ...]:
        """Some modules, such as RNNs, copy their whole `__dict__`. The copy's slot gets None."""
        return type(None), ()

    def remove(self, module: nn.Module) -> None:
        if vars(module).get(_SLOT) is self:
            del vars(module)[_SLOT]
            if self.compiled is not None:
                vars(module)[_SLOT] = self.compiled


class Modules:
    def __init__(self, loop: Loop, spans: Spans, patches: Patches) -> None:
        self._loop, self._spans, self._patches = loop, spans, patches
        self._backward = Backward(loop)
        self._probes: weakref.WeakKeyDictionary[nn.Module, Probe] = weakref.WeakKeyDictionary()
        self._names: list[str] = []
        patches.on_undo(self._remove_probes)

    @guarded
    def watch(self, model: nn.Module, name: str | None) -> None:
        if model in self._probes:
            return
        follow_recomputation(self._loop, self._spans, self._patches)
        self._patches.wrap(nn.Module, "_replicate_for_data_parallel", _without_probe, None)
        self._patches.wrap(nn.Module, "compile", self._keeping_probe, None)
        name = base = name or type(_unwrapped(model)).__name__
        copies = 1
        while name in self._names:
            copies += 1
            name = f"{base}#{copies}"
        for module_name, module in _to_depth(model, name, self._loop.recorder.settings.module_depth):
            if module not in self._probes:
                self._insert(module, module_name)
                self._names.append(module_name)
        self._loop.recorder.state("watched", list(self._names))

    def _insert(self, module: nn.Module, name: str) -> None:
        vars(module)[_SLOT] = self._probes[module] = Probe(self, module, name)

    def _keeping_probe(self, original: Function) -> Function:
        def compile(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            result = original(module, *args, **kwargs)
            if module in self._probes:
                self._insert(module, self._probes[module].name)
            return result

        return compile

    def _remove_probes(self) -> None:
        for module, probe in list(self._probes.items()):
            probe.remove(module)
        self._probes.clear()

    @guarded
    def enter(self, probe: Probe, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call | None:
        self._spans.push(probe, RECOMPUTE if in_backward() else FORWARD, probe.name)
        return self._backward.before_forward(probe.name, (args, kwargs))

    @guarded
    def leave(self, probe: Probe, call: Call | None, output: Any) -> None:
        self._spans.pop(probe)
        if call is not None:
            self._backward.after_forward(call, output)


def _without_probe(original: Function) -> Function:
    """`DataParallel` copies a module's `__dict__`, and a replica must not call the module that it came from."""

    def replicate(module: nn.Module) -> Any:
        replica = original(module)
        probe = vars(replica).get(_SLOT)
        if isinstance(probe, Probe):
            probe.remove(replica)
        return replica

    return replicate


def _unwrapped(module: nn.Module) -> nn.Module:
    children = list(module.named_children())
    return _unwrapped(children[0][1]) if len(children) == 1 and children[0][0] in _WRAPPED else module


def _to_depth(module: nn.Module, name: str, depth: int) -> Iterator[tuple[str, nn.Module]]:
    """Wrappers, and lists of modules, which are never called, do not count as a level."""
    container = type(module).forward is nn.Module.forward and isinstance(module, (nn.ModuleList, nn.ModuleDict))
    if not container:
        yield name, module
        depth -= 1
    if container or depth >= 0:
        for child_name, child in _unwrapped(module).named_children():
            yield from _to_depth(child, f"{name}.{child_name}", depth)
