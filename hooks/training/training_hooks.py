"""The calls that make up training: fetching data, backward, the optimizer's step, saving, and replaying a graph."""

from __future__ import annotations

import inspect
import io
import sys
import weakref
from typing import Any, Callable, NamedTuple

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.data import dataloader

from rankprof.hooks.cruise import Cruise
from rankprof.hooks.iterations.detection import Detection
from rankprof.hooks.core.guard import guarded, tracing, unguarded
from rankprof.hooks.iterations.tracker import IterationTracker
from rankprof.hooks.iterations.parts import Parts
from rankprof.hooks.core.patches import Patches, wrap_call, subclasses
from rankprof.hooks.timing.timeline import in_backward
from rankprof.hooks.core.upstream import loaded
from rankprof.schema import BACKWARD, CHECKPOINT, DATA, GRAPH, OPTIMIZER, TRAIN

# There, the first `torch.compile` takes the hooks off every built-in optimizer.
_COMPILE_STRIPS_STEP_HOOKS = torch.__version__ < "2.3"


# The owner of a data part: the id of its dataset, and its edge.
Fetch = list[Any]


class HookedStep(NamedTuple):
    """A step that torch's hooks told us of. They do not tell us if it raises."""

    optimizer: weakref.ref[Any]


def _steps_on_the_stack() -> int:
    frame: Any = sys._getframe()
    count = 0
    while frame is not None:
        count += frame.f_code.co_name == "wrapper" and frame.f_globals.get("__name__") == "torch.optim.optimizer"
        frame = frame.f_back
    return count


class TrainingHooks:
    def __init__(self, tracker: IterationTracker, parts: Parts, detection: Detection, cruise: Cruise, patches: Patches) -> None:
        self._tracker, self._parts, self._detection, self._cruise, self._patches = tracker, parts, detection, cruise, patches
        self._latest_step: HookedStep | None = None
        self.before_backward: Callable[[], None] = lambda: None
        self.after_backward: Callable[[], None] = lambda: None
        self.saw_nested_backward = False  # as any reentrant checkpoint runs one
        self._stepped_in_backward = self._stepped_in_capture = False
        self._graphs_that_step: weakref.WeakSet[Any] = weakref.WeakSet()
        self._tap_engine()
        patches.on_undo(register_optimizer_step_pre_hook(self._cruise_step).remove)
        patches.on_undo(register_optimizer_step_post_hook(self._cruised_step).remove)
        patches.wrap(torch, "save", wrap_call(self._begin_torch_save, self._after_part))
        self.attach()

    def attach(self) -> None:
        """Call this again when the job has imported more."""
        # Not `__next__`, which torch-npu replaces each time that a loop begins.
        for name, method in (("DataLoader", "__iter__"), ("_BaseDataLoaderIter", "_next_data")):
            base = getattr(dataloader, name, None)
            self.fetching(base, method)
            for subclass in subclasses(base):
                # A generator's work comes after its call, where we see the loader that it draws on.
                if method in vars(subclass) and not inspect.isgeneratorfunction(vars(subclass)[method]):
                    self.fetching(subclass, method)
        if _COMPILE_STRIPS_STEP_HOOKS:
            for optimizer in subclasses(torch.optim.Optimizer):
                if "step" in vars(optimizer):
                    self.step(optimizer, "step")
        for module in ("torch.amp", "torch.cuda.amp", "torch_npu.npu.amp"):
            scaler = loaded(module, "GradScaler")
            if scaler is not None and "step" in vars(scaler):
                self.step(scaler, "step")  # it may skip the optimizer's
        for graph in (loaded("torch.cuda", "CUDAGraph"), loaded("torch_npu.npu", "NPUGraph")):
            self._patches.wrap(graph, "replay", wrap_call(self._begin_replay, self._end_replay))
            self._patches.wrap(graph, "capture_end", wrap_call(self._end_capture, self._after_part))
        for name in ("save", "async_save", "save_state_dict"):
            self.saving(loaded("torch.distributed.checkpoint"), name)
        self.saving(loaded("safetensors.torch"), "serialize_file")  # callers hold their own `save_file`

    def fetching(self, owner: Any, name: str) -> None:
        self._patches.wrap(owner, name, wrap_call(self._cruise_fetch, self._cruised_fetch))

    def step(self, owner: Any, name: str) -> None:
        """Takes a method for one update of the model. Steps inside it are not counted again."""
        self._patches.wrap(owner, name, wrap_call(self._begin_step, self._after_step))

    def saving(self, owner: Any, name: str) -> None:
        self._patches.wrap(owner, name, wrap_call(self._begin_save, self._after_part))

    def _busy(self) -> bool:
        """Whether this thread is in a part already. A step may hold any other, in its closure."""
        parts = self._tracker.threads.mine().parts
        if not parts:
            return in_backward()
        self._forget_failed_step(steps_running=0)
        return in_backward() or any(part != OPTIMIZER for _, part in parts)

    def _forget_failed_step(self, steps_running: int) -> None:
        parts = self._tracker.threads.mine().parts
        if parts and isinstance(parts[0][0], HookedStep) and _steps_on_the_stack() <= steps_running:
            self._parts.pop(parts[0][0])

    def _begin_part(self, part: str) -> object:
        owner = object()
        self._parts.push(owner, part)
        return owner

    def _end_part(self, owner: object, error: BaseException | None) -> None:
        if error is not None:
            self._tracker.saw_error(error)
        self._parts.pop(owner)

    _after_part = guarded(_end_part)

    # The commonest calls are offered to the cruise first.

    @unguarded
    def _cruise_fetch(self, source: Any, *args: Any, **kwargs: Any) -> Fetch | None:
        if not tracing() and self._cruise.thread is not None:
            owner: Fetch = [id(source.__dict__.get("_dataset")), None]
            if self._detection.feeds.get(owner[0]) is TRAIN and self._cruise.enter(owner, DATA, True):
                return owner
        return self._begin_fetch(source)

    @unguarded
    def _cruised_fetch(self, owner: Fetch, error: BaseException | None) -> None:
        if error is not None or not self._cruise.leave(owner):
            self._end_fetch(owner, error)

    @unguarded
    def _cruise_backward(self, *args: Any, **kwargs: Any) -> object:
        if tracing() or not self._cruise.enter(self, BACKWARD):
            return self._begin_backward()
        if not self._cruise.tally_lingers:
            self.before_backward()
        return self

    @unguarded
    def _cruised_backward(self, owner: object, error: BaseException | None) -> None:
        if error is not None or not self._cruise.leave(owner):
            self._end_backward(owner, error)
        elif not self._cruise.tally_lingers:
            self.after_backward()

    @unguarded
    def _cruise_step(self, optimizer: Any, args: object, kwargs: object) -> None:
        step = None if tracing() else self._latest_step
        if step is None or step.optimizer() is not optimizer or not self._cruise.enter(step, OPTIMIZER):
            self._before_hooked_step(optimizer)

    @unguarded
    def _cruised_step(self, optimizer: Any, args: object, kwargs: object) -> None:
        if tracing() or not self._cruise.leave(self._latest_step):
            self._after_hooked_step(optimizer)
        elif not self._cruise.place_cut():
            self._updated()

    @guarded
    def _updated(self) -> None:
        self._detection.updated()

    # Data

    @guarded
    def _begin_fetch(self, source: Any) -> Fetch | None:
        timeline = self._tracker.timeline
        if self._busy() or (timeline is not None and not timeline.reaches_device()):
            return None
        dataset = id(vars(source).get("_dataset", vars(source).get("dataset")))
        self._detection.fetch_begins(dataset)
        owner: Fetch = [dataset, None]
        owner[1] = self._parts.push(owner, DATA)
        return owner

    @guarded
    def _end_fetch(self, owner: Fetch, error: BaseException | None) -> None:
        self._end_part(owner, None if isinstance(error, StopIteration) else error)
        self._detection.fetched(owner[0], owner[1], exhausted=error is not None)
        self._cruise.take_off()

    # Backward

    def _tap_engine(self) -> None:
        """Every backward goes through this object, Megatron's too, which passes `torch.autograd.backward` by."""
        engine: Any = type(torch.autograd.Variable._execution_engine)
        run_backward = wrap_call(self._cruise_backward, self._cruised_backward)(engine.run_backward)
        tapped = type(engine.__name__, (engine,), {"run_backward": run_backward})
        self._patches.replace(torch.autograd.Variable, "_execution_engine", tapped())

    @guarded
    def _begin_backward(self) -> object:
        self.saw_nested_backward |= in_backward()
        if in_backward() or self._tracker.recorder.device.capturing():
            return None
        if not self._busy():
            self._detection.backward_begins()
        self.before_backward()
        return self._begin_part(BACKWARD)

    @guarded
    def _end_backward(self, owner: object, error: BaseException | None) -> None:
        self._end_part(owner, error)
        self.after_backward()
        if self._stepped_in_backward:
            self._stepped_in_backward = False
            self._detection.updated()
        self._cruise.take_off()

    # The optimizer

    @guarded
    def _begin_step(self, stepped: object = None, *args: Any, **kwargs: Any) -> object:
        if type(stepped).__module__.startswith("torch.optim"):
            self._tracker.models.saw_optimizer(stepped)
        return self._begin_part(OPTIMIZER)

    def _end_step(self, owner: object, error: BaseException | None) -> None:
        self._end_part(owner, error)
        if error is not None:
            return
        if self._tracker.recorder.device.capturing():
            self._stepped_in_capture = True
        elif in_backward():
            self._stepped_in_backward = True
        elif not self._tracker.threads.mine().parts:
            self._detection.updated()

    _after_step = guarded(_end_step)

    @guarded
    def _before_hooked_step(self, optimizer: Any) -> None:
        self._tracker.models.saw_optimizer(optimizer)
        self._forget_failed_step(steps_running=1)
        step = self._latest_step = HookedStep(weakref.ref(optimizer))
        self._parts.push(step, OPTIMIZER)

    @guarded
    def _after_hooked_step(self, optimizer: Any) -> None:
        for owner, _ in reversed(self._tracker.threads.mine().parts):
            if isinstance(owner, HookedStep) and owner.optimizer() is optimizer:
                self._end_step(owner, None)
                return

    # Saving

    @guarded
    def _begin_save(self, *args: Any, **kwargs: Any) -> object:
        if self._busy():
            return None
        self._detection.next_work()
        return self._begin_part(CHECKPOINT)

    @guarded
    def _begin_torch_save(self, value: object = None, f: object = None, *args: Any, **kwargs: Any) -> object:
        # Pickling a tensor saves it to memory.
        return None if isinstance(f, io.BytesIO) else self._begin_save()

    # Graphs. A replay fires no hook, so its inside is unknown.

    @guarded
    def _end_capture(self, graph: Any) -> None:
        if self._stepped_in_capture:
            self._stepped_in_capture = False
            self._graphs_that_step.add(graph)

    @guarded
    def _begin_replay(self, graph: Any) -> list[bool] | None:
        if self._busy():
            return None
        owner = [graph in self._graphs_that_step]
        self._detection.next_work()
        if self._tracker.open or owner[0]:
            self._detection.worked()
        self._parts.push(owner, GRAPH)
        return owner

    @guarded
    def _end_replay(self, owner: list[bool], error: BaseException | None) -> None:
        self._end_part(owner, error)
        if owner[0] and error is None:
            self._detection.updated()
