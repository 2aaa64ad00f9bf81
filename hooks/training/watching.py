"""Chooses the modules whose calls are timed, and names them."""

from __future__ import annotations

import weakref
from collections.abc import Iterator

from torch import nn

from rankprof.hooks.core.guard import guarded
from rankprof.hooks.core.models import children, unwrapped
from rankprof.hooks.record.recorder import Recorder
from rankprof.hooks.training.module_calls import ModuleCallWrapper

MAX_WATCHED = 10_000
_MAX_COPIES = 256  # of one name. Any further model shares the last


class Watching:
    def __init__(self, recorder: Recorder, calls: ModuleCallWrapper) -> None:
        self._recorder, self._calls = recorder, calls
        self._named: dict[str, weakref.ref[nn.Module]] = {}
        self._script_chooses = False  # once the script has called `watch`, we choose no model ourselves

    @guarded
    def watch(self, model: nn.Module, name: str | None) -> None:
        self._script_chooses = True
        self._name(model, name)

    def found(self, model: nn.Module) -> None:
        if not self._script_chooses:
            # A job may wrap a model that it has called already, or evaluate a model without its wrappers.
            outer, inner = self._calls.info_of(model), self._calls.info_of(unwrapped(model))
            outer.name = outer.name or inner.name
            self._name(model, None)
            inner.name = inner.name or outer.name

    def _name(self, model: nn.Module, name: str | None) -> None:
        """A model that is gone gives up its name, so a job that copies its model in every iteration needs few."""
        if len(self._named) >= MAX_WATCHED or self._calls.info_of(model).name is not None:
            return
        name = base = name or type(unwrapped(model)).__name__
        for copies in range(2, _MAX_COPIES + 1):
            if name not in self._named or (self._named[name]() is None and not self._script_chooses):
                break
            name = f"{base}#{copies}"
        for module_name, module in to_depth(model, name, self._recorder.settings.module_depth):
            info = self._calls.info_of(module)
            if info.name is None:
                info.name, self._named[module_name] = module_name, weakref.ref(unwrapped(module))
        self._recorder.set_fact("watched", list(self._named))


def to_depth(module: nn.Module, name: str, depth: int) -> Iterator[tuple[str, nn.Module]]:
    """Wrappers, and lists of modules, which are never called, do not count as a level."""
    container = isinstance(module, (nn.ModuleList, nn.ModuleDict)) and type(module).forward is nn.Module.forward
    if not container:
        yield name, module
        depth -= 1
    if container or depth >= 0:
        for child_name, child in children(unwrapped(module)):
            yield from to_depth(child, f"{name}.{child_name}", depth)
