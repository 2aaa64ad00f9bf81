"""Modules' calls. The outermost is the iteration's forward part, and those of watched modules are timed."""

from __future__ import annotations

from collections.abc import Iterator
from threading import get_ident
from typing import Any, Callable, NamedTuple

import torch
from torch import nn

from rankprof.hooks.training.backward import Backward, ModuleCall
from rankprof.hooks.cruise import Cruise
from rankprof.hooks.iterations.detection import Detection
from rankprof.hooks.core.guard import guarded, guarded, unguarded
from rankprof.hooks.iterations.tracker import IterationTracker
from rankprof.hooks.core.models import (
    Model,
    children,
    dtype_in_use,
    first_matrix_layer,
    parameters,
    submodules,
    unwrapped,
    wrappers,
)
from rankprof.hooks.iterations.parts import Parts
from rankprof.hooks.core.patches import Patches
from rankprof.hooks.training.module_calls import ModuleInfo, ModuleCallWrapper
from rankprof.hooks.iterations.spans import Spans
from rankprof.hooks.core.tensors import tensors_in
from rankprof.hooks.timing.threads import Scope
from rankprof.hooks.timing.timeline import in_backward
from rankprof.schema import FORWARD, OPTIMIZER, RECOMPUTE, TRAIN

MAX_WATCHED = 10_000


class Entered(NamedTuple):
    outermost: bool
    timed: bool
    call: ModuleCall | None


_CRUISING = Entered(True, True, None)


class Modules:
    def __init__(
        self, tracker: IterationTracker, spans: Spans, parts: Parts, detection: Detection, cruise: Cruise, patches: Patches
    ) -> None:
        self.on_new_model: Callable[[], None] = lambda: None
        self.before_any_record: Callable[[], None] = lambda: None  # at each forward of a model that is not trained
        self._tracker, self._spans, self._parts, self._detection = tracker, spans, parts, detection
        self._cruise, self._backward = cruise, Backward(tracker)
        self._calls = ModuleCallWrapper(self, patches)
        self._names: dict[str, None] = {}
        self.outermost: tuple[int | None, str | None] = None, None
        self._told_which = False  # once the script has called `watch`, we choose no model ourselves
        self._token_source: Model | None = None

    @guarded
    def watch(self, model: nn.Module, name: str | None) -> None:
        self._told_which = True
        self._watch(model, name)

    def _watch(self, model: nn.Module, name: str | None) -> None:
        if len(self._names) >= MAX_WATCHED or self._calls.of(model).name is not None:
            return
        inner = self._calls.of(unwrapped(model))
        if inner.name is not None and not self._told_which:  # the job has put a wrapper round it since
            self._calls.of(model).name = inner.name
            return
        name = base = name or type(unwrapped(model)).__name__
        copies = 1
        while name in self._names:
            copies += 1
            name = f"{base}#{copies}"
        for module_name, module in _to_depth(model, name, self._tracker.recorder.settings.module_depth):
            info = self._calls.of(module)
            if info.name is None:
                info.name = module_name
                self._names[module_name] = None
        if not self._told_which:  # a job may evaluate the model without the wrappers that it trains it in
            inner.name = name
        self._tracker.recorder.set_fact("watched", list(self._names))

    def _is_outermost(self) -> bool:
        # An optimizer's step may hold the whole forward, in its closure.
        parts = self._tracker.threads.mine().parts
        return not in_backward() and (not parts or all(part == OPTIMIZER for _, part in parts))

    @guarded
    def meet(self, module: nn.Module) -> ModuleInfo | None:
        if self._is_outermost():
            return self._calls.of(module)
        self._calls.pass_over(module)
        return None

    @guarded
    def passing(self, error: BaseException) -> None:
        """For an error that leaves a module which is not timed. A checkpoint stops its second run with one."""
        if not in_backward():
            self._tracker.saw_error(error)

    def _adopt(self, info: ModuleInfo, module: nn.Module) -> None:
        info.adopted = True
        if next(parameters(module), None) is not None:
            info.model = self._tracker.models.get(module)
            for wrapper in wrappers(module):
                self._calls.of(wrapper)
            if not self._told_which:
                self._watch(module, None)
            self.on_new_model()
        for submodule in submodules(module):
            self._calls.pass_over(submodule)

    @unguarded
    def enter(self, info: ModuleInfo, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Entered | None:
        cruise, scopes, model = self._cruise, info.cruises_in, info.model
        if cruise.thread is None or scopes is None or not torch.is_grad_enabled():
            return self._enter(info, module, args, kwargs)
        thread = cruise.iteration.thread
        as_before = not scopes or scopes[0].quick_depth == len(thread.quick_spans)
        if not (as_before and cruise.enter(info, FORWARD, model is not None)):
            return self._enter(info, module, args, kwargs)
        if model is not None and (kwargs or model.takes_tokens_first):
            self._count_aside(model, args, kwargs, True)
        thread.scopes += scopes
        self.outermost = cruise.thread, info.name
        return _CRUISING

    @unguarded
    def leave(self, info: ModuleInfo, entered: Entered, output: Any, error: BaseException | None) -> None:
        if error is None and self._cruise.leave(info):
            self.outermost = None, None
            self._cruise.iteration.thread.scopes.clear()
        else:
            self._leave(info, entered, output, error)

    @guarded
    def _enter(self, info: ModuleInfo, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Entered | None:
        outermost = self._is_outermost()
        if outermost:
            self._begin_forward(info, module, args, kwargs)
        if info.shows_dtype_of is not None:
            self._note_dtype(info.shows_dtype_of, module)
            info.shows_dtype_of = None
            if info.name is None and not info.adopted:
                self._calls.remove(module)
        name, scopes = info.name, self._tracker.threads.mine().scopes
        kind = RECOMPUTE if in_backward() else FORWARD
        if name is None or (scopes and any(scope.name == name and scope.kind == kind for scope in scopes)):
            return Entered(True, False, None) if outermost else None
        self._spans.push(info, kind, name)
        return Entered(outermost, True, self._backward.before_forward(name, (args, kwargs)))

    def _begin_forward(self, info: ModuleInfo, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        first_call = not info.adopted
        if first_call:
            self._adopt(info, module)
        model, with_gradients = info.model, torch.is_grad_enabled()
        if model is not None and not self._tracker.recorder.device.capturing():
            if first_call or (with_gradients and not model.trained and model.trainable):
                model.trained |= with_gradients and model.trainable
                self._tracker.follow_models()
            if self._tracker.recorder.header is None and not model.trained:
                self.before_any_record()
            self._detection.forward_begins(model, with_gradients)
            self._count(model, args, kwargs, with_gradients)
        if model is not None:
            self._look_for_dtype(model, module)
        self._parts.push(info, FORWARD)
        self.outermost = get_ident(), info.name
        if (model is None or model.trained) and not self._tracker.recorder.device.asynchronous:
            depth = len(self._tracker.threads.mine().quick_spans)
            info.cruises_in = (
                () if info.name is None else (Scope(info, FORWARD, info.name, None, None, None, None, depth),)
            )

    def _look_for_dtype(self, model: Model, module: nn.Module) -> None:
        """A job may cast between phases. A phase's dtype is that of its first trained model, or else its first."""
        phase = self._tracker.open[-1].phase if self._tracker.open else None
        if phase is None:
            wanted = model.dtype is None
        else:
            wanted = phase.dtype_is_of_trained is None or phase.dtype_is_of_trained < model.trained
            phase.dtype_is_of_trained = model.trained if wanted else phase.dtype_is_of_trained
        if wanted:
            layer = first_matrix_layer(module)
            self._note_dtype(model, module if layer is None else layer)
            if layer is not None:  # autocast and FSDP's casts may begin inside the model
                self._calls.of(layer).shows_dtype_of = model

    def _note_dtype(self, model: Model, layer: nn.Module) -> None:
        dtype, name = dtype_in_use(layer), self._tracker.open[-1].phase.name if self._tracker.open else None
        if name == TRAIN or model.dtype_phase in (None, name):
            model.dtype, model.dtype_phase = dtype, name
        if name is not None:
            self._tracker.state_of_phase(name, "dtype", dtype)

    def _count(self, model: Model, args: tuple[Any, ...], kwargs: dict[str, Any], with_gradients: bool) -> None:
        """Several models may be given the same tokens, so one model's are counted."""
        tokens = model.tokens_in(args, kwargs)
        if tokens is not None and (self._token_source is None or model.trained > self._token_source.trained):
            self._token_source = model
        if tokens is not None and model is self._token_source:
            self._tracker.saw_tokens(tokens, with_gradients)

    _count_aside = guarded(_count)

    @guarded
    def _leave(self, info: ModuleInfo, entered: Entered, output: Any, error: BaseException | None) -> None:
        if error is not None:
            self._tracker.saw_error(error)
        if entered.timed:
            self._spans.pop(info)
        if entered.call is not None:
            self._backward.after_forward(entered.call, output)
        if entered.outermost:
            self.outermost = None, None
            self._parts.pop(info)
            if info.model is not None:
                self._detection.forward_ended()
                if info.model.output_on_cpu is None and error is None:
                    devices = {tensor.device.type for tensor in tensors_in(output)}
                    info.model.output_on_cpu = devices == {"cpu"}


def _to_depth(module: nn.Module, name: str, depth: int) -> Iterator[tuple[str, nn.Module]]:
    """Wrappers, and lists of modules, which are never called, do not count as a level."""
    container = isinstance(module, (nn.ModuleList, nn.ModuleDict)) and type(module).forward is nn.Module.forward
    if not container:
        yield name, module
        depth -= 1
    if container or depth >= 0:
        for child_name, child in children(unwrapped(module)):
            yield from _to_depth(child, f"{name}.{child_name}", depth)
