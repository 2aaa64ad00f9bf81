"""Modules' calls. The outermost is the iteration's forward part, and those of watched modules are timed."""

from __future__ import annotations

import weakref
from threading import get_ident
from typing import Any, Callable

from torch import nn

from rankprof.hooks.core.guard import guarded
from rankprof.hooks.core.models import (
    Model,
    dtype_in_use,
    first_matrix_layer,
    has_weights,
    submodules,
    unwrapped,
    wrappers,
)
from rankprof.hooks.core.tensors import tensors_in
from rankprof.hooks.devices.choice import choose_devices
from rankprof.hooks.devices.ranges import capture_ranges
from rankprof.hooks.flops.counter import FlopCounter
from rankprof.hooks.iterations.context import Context
from rankprof.hooks.iterations.new_runs import NewRuns
from rankprof.hooks.timing.timeline import in_backward
from rankprof.hooks.training.backward import Backward
from rankprof.hooks.training.forwards import Forwards
from rankprof.hooks.training.module_calls import Entered, ModuleCallWrapper, ModuleInfo, running_module
from rankprof.hooks.training.watching import Watching, to_depth
from rankprof.schema import FORWARD, OPTIMIZER, RECOMPUTE, TRAIN

_ANY_DEPTH = 64


class Modules:
    def __init__(self, context: Context, flops: FlopCounter) -> None:
        self.on_new_model: Callable[[], None] = lambda: None
        self.before_any_record: Callable[[], None] = lambda: None  # at each forward of a model that is not trained
        self.on_new_run: Callable[[], ModuleCallWrapper | None] = lambda: None
        self.outermost: tuple[int, str | None] | None = None
        self._context, self._tracker, self._inference = context, context.tracker, context.detection.inference
        self.calls = ModuleCallWrapper(self, context.errors, context.patches)
        self.watching = Watching(context.recorder, self.calls)
        self._forwards = Forwards(context, self.calls, flops)
        self._backward = Backward(context.tracker, context.peaks)
        self._new_runs = NewRuns(context.tracker, context.optimizers)
        self._full_names: dict[int, tuple[weakref.ref[nn.Module], str]] = {}  # by the module's id
        self._dtype_is_of_trained: dict[str, bool] = {}  # by phase, for those that have a dtype

    @guarded
    def enter(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Entered | ModuleCallWrapper | None:
        if self._inference.enabled:
            return self._inference.lock.run(self._enter, module, args, kwargs)
        return self._enter(module, args, kwargs)

    @guarded
    def leave(self, entered: Entered, output: Any, error: BaseException | None) -> None:
        if self._inference.enabled:
            self._inference.lock.run(self._leave, entered, output, error)
        else:
            self._leave(entered, output, error)

    def _enter(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Entered | ModuleCallWrapper | None:
        thread, backward = self._tracker.threads.mine(), in_backward()
        # An optimizer's step may hold the whole forward, in its closure.
        outermost = not backward and (not thread.parts or all(part == OPTIMIZER for _, part in thread.parts))
        if not (outermost or backward) and self._context.generation.is_running_here:
            outermost = not self._is_in_outermost_call()
        info = self.calls.infos.get(id(module))
        if self._tracker.waits_for_a_thread:
            self._tracker.note_progress()
            return None
        if thread.background or self._tracker.closed or (info is None and not outermost):
            return None
        info = info or self.calls.info_of(module)
        if outermost and (successor := self._begin_forward(info, module, args, kwargs)) is not None:
            return successor
        if info.observer is not None and not info.observer(module, args):
            info.observer = None
            if info.name is None and not info.called_directly:
                del self.calls.infos[id(module)]
        name, kind = info.name, RECOMPUTE if backward else FORWARD
        if name is None or (thread.scopes and any(each.name == name and each.kind == kind for each in thread.scopes)):
            return Entered(info, True, False, None) if outermost else None
        self._context.spans.push(info, kind, name)
        return Entered(info, outermost, True, self._backward.before_forward(name, (args, kwargs)))

    def _leave(self, entered: Entered, output: Any, error: BaseException | None) -> None:
        context, info = self._context, entered.info
        if error is not None:
            context.errors.saw(error)
        if entered.timed:
            context.spans.pop(info)
        if entered.call is not None:
            self._backward.after_forward(entered.call, output)
        if entered.outermost:
            if self._is_in_outermost_call():
                self.outermost = None
            context.parts.pop(info)
            if info.in_a_model:
                context.detection.evaluation.forward_ended()
            context.generation.forward_ended(output)
            if error is not None:
                context.generation.end_call(failed=True)
            self._inference.part_ended(info, error is not None)
            if info.model is not None and info.model.output_on_cpu is None and error is None:
                info.model.output_on_cpu = {tensor.device.type for tensor in tensors_in(output)} == {"cpu"}

    def running_name(self) -> str | None:
        """The full name of the innermost module that this thread is calling, whether or not it is watched."""
        module = running_module()
        if module is None:
            return None
        if id(module) not in self._full_names or self._full_names[id(module)][0]() is not module:
            names = {id(module): (weakref.ref(module), type(module).__name__)}
            for _, model in self._context.models.alive()[::-1]:
                for name, each in to_depth(model, type(unwrapped(model)).__name__, _ANY_DEPTH):
                    names[id(each)] = names[id(unwrapped(each))] = weakref.ref(unwrapped(each)), name
            self._full_names = names
        return self._full_names[id(module)][1]

    def _begin_forward(
        self, info: ModuleInfo, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> ModuleCallWrapper | None:
        """A job may call a model's submodules itself, as `generate` does. Such a call is a forward of that model."""
        context = self._context
        is_new = not info.called_directly and id(module) not in self.calls.owners
        if is_new:
            self._adopt(info, module)
        model = info.model or self.calls.owners.get(id(module))
        info.called_directly, info.in_a_model = True, model is not None
        if self._inference.may_yield:
            self._inference.check_whose_forward()
        is_generating = context.generation.is_running_here and context.generation.goes_on_with(module)
        info.decodes_in = context.generation.decoding_call if is_generating and self._is_only_counted(info) else None
        if model is None or is_generating or context.recorder.device.capturing():
            if model is not None and is_new:
                self._meet(module)
            if not is_generating:
                context.parts.push(info, FORWARD)
        elif context.detection.trains(model):
            if self._new_runs.begins_with(model) and (successor := self.on_new_run()) is not None:
                return successor
            if is_first := not model.trained:
                context.models.start_training(model)
            if is_new or is_first:
                self._meet(module if is_new else None)
            self._forwards.begin_training(info, model, is_first, args, kwargs)
        else:
            if is_new:
                self._meet(module)
            if context.recorder.header is None and not model.trained:
                self.before_any_record()
            self._forwards.begin_other(info, model, module, args, kwargs)
        if info.model is not None and not is_generating:
            self._look_for_dtype(info.model, module)
        # Modules that we have not met go unseen while this is set, so it is left to the thread of the open iteration.
        own, timeline = (get_ident(), info.name), self._tracker.timeline
        if self.outermost is None if timeline is None else timeline.thread == own[0]:
            self.outermost = own
        return None

    def _is_in_outermost_call(self) -> bool:
        return (running := self.outermost) is not None and running[0] == get_ident()

    def _is_only_counted(self, info: ModuleInfo) -> bool:
        """Whether nothing in this iteration needs the start or the end of the module's calls."""
        needs_edges = self._tracker.detail is not None or self._context.peaks.following or capture_ranges.on
        may_yield = self._inference.may_yield
        return not (needs_edges or may_yield or self._context.recorder.settings.markers or info.observer)

    def _adopt(self, info: ModuleInfo, module: nn.Module) -> None:
        if not has_weights(module):
            return
        model, outer = self._context.models.get(module), set(map(id, wrappers(module)))
        for each in submodules(module):
            known = self.calls.infos.get(id(each))
            if id(each) in outer:
                self.calls.info_of(each).model = model
            elif known is None or known.model is None or not known.model.trained:
                self.calls.set_owner(each, model)
                if known is not None:
                    known.model = None

    def _meet(self, new_model: nn.Module | None) -> None:
        if new_model is not None:
            self.watching.found(new_model)
            self.on_new_model()
        self._context.recorder.follow(choose_devices(self._context.models))

    def _look_for_dtype(self, model: Model, module: nn.Module) -> None:
        """A job may cast between phases. A phase's dtype is that of its first trained model, or else its first."""
        if not self._tracker.open:
            wanted = model.dtype is None
        elif wanted := self._dtype_is_of_trained.get(name := self._tracker.open[-1].phase.name, -1) < model.trained:
            self._dtype_is_of_trained[name] = model.trained
        if wanted:
            layer = first_matrix_layer(module)
            self._note_dtype(model, module if layer is None else layer)
            if layer is not None:  # autocast and FSDP's casts may begin inside the model
                self.calls.info_of(layer).observer = lambda layer, args: self._note_dtype(model, layer)

    def _note_dtype(self, model: Model, layer: nn.Module) -> None:
        dtype, name = dtype_in_use(layer), self._tracker.open[-1].phase.name if self._tracker.open else None
        if name == TRAIN or model.dtype_phase in (None, name):
            model.dtype, model.dtype_phase = dtype, name
        if name is not None:
            self._tracker.phases.set_fact(name, "dtype", dtype)
