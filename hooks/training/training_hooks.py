"""The calls that make up training: fetching data, backward, the optimizer's step, saving, and replaying a graph."""

from __future__ import annotations

import functools
import inspect
import weakref
from typing import Any, Callable, NamedTuple

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.data import BatchSampler, SubsetRandomSampler, dataloader

from rankprof.hooks.core.guard import guarded
from rankprof.hooks.core.optimizers import StateOf
from rankprof.hooks.core.patches import subclasses, wrap_call
from rankprof.hooks.core.stacks import calling_frames
from rankprof.hooks.core.upstream import loaded
from rankprof.hooks.iterations.context import Context
from rankprof.hooks.timing.marks import Mark
from rankprof.hooks.timing.timeline import in_backward
from rankprof.hooks.training.saves import Saves
from rankprof.schema import BACKWARD, DATA, GRAPH, OPTIMIZER, OTHER

# Before PyTorch 2.3, the first `torch.compile` takes the hooks off every built-in optimizer.
_COMPILE_STRIPS_STEP_HOOKS = torch.__version__ < "2.3"


class Fetch:
    mark: Mark | None = None  # at which the fetch began
    ahead = 0  # how many batches the loader's workers fetch ahead
    batch_size: int | None = None  # that the loader was given
    of_workers: dict[str, Any] | None = None  # the attributes of an iterator that has workers

    def __init__(self, source: object) -> None:
        held, self.begins_a_pass = vars(source), isinstance(source, dataloader.DataLoader)
        sampler: Any = held.get("batch_sampler", held.get("_index_sampler"))
        if type(sampler) is BatchSampler:
            self.batch_size, sampler = sampler.batch_size, sampler.sampler
        # Two such samplers may split one dataset into training data and held-out data.
        is_subset = type(sampler) is SubsetRandomSampler and self.batch_size is not None
        self.dataset = id(sampler.indices if is_subset else held.get("_dataset", held.get("dataset")))
        if self.begins_a_pass:
            self.ahead = (held.get("num_workers") or 0) * (held.get("prefetch_factor") or 0)
        elif held.get("_num_workers"):
            self.of_workers = held


class Step(NamedTuple):
    optimizer: weakref.ref[Any]
    hooked: bool  # torch's own hooks told us of it, and they will not tell us if it raises


def _steps_on_the_stack() -> int:
    frames = (frame for frame in calling_frames() if frame.f_code.co_name == "wrapper")
    return sum(frame.f_globals.get("__name__") == "torch.optim.optimizer" for frame in frames)


class TrainingHooks:
    def __init__(self, context: Context) -> None:
        self._context, self._patches = context, context.patches
        self._tracker, self._parts, self._detection = context.tracker, context.parts, context.detection
        self.before_backward: Callable[[], None] = lambda: None
        self.after_backward: Callable[[], None] = lambda: None
        self.on_optimizer: Callable[[], None] = lambda: None
        self.on_backward: Callable[[], None] = lambda: None
        self.on_graph: Callable[[], None] = lambda: None  # one is replayed
        self.saw_nested_backward = False  # every reentrant checkpoint runs one
        self.detects_anomalies = False  # in the latest backward
        self._stepped_in_backward = self._stepped_in_capture = False
        self._most_ahead = 0
        self._latest_pass: Fetch | None = None  # the call of a loader's `__iter__` that began it
        self._graphs_that_step: weakref.WeakSet[Any] = weakref.WeakSet()
        self._wrap_engine()
        self._patches.on_undo(register_optimizer_step_pre_hook(self._before_hooked_step).remove)
        self._patches.on_undo(register_optimizer_step_post_hook(self._after_hooked_step).remove)
        self._patches.wrap(torch.optim.Optimizer, "__init__", wrap_call(self._optimizer_built))
        self.saves = Saves(context, self._busy)
        self.attach()

    def attach(self) -> None:
        """Call this again when the job has imported more."""
        # We do not wrap `__next__`, because torch-npu replaces it each time that a loop begins.
        for name, method in (("DataLoader", "__iter__"), ("_BaseDataLoaderIter", "_next_data")):
            base = getattr(dataloader, name, None)
            self.fetching(base, method)
            for subclass in subclasses(base):
                # A generator does its work after it is called. We see that work in the loader that it draws on.
                if method in vars(subclass) and not inspect.isgeneratorfunction(vars(subclass)[method]):
                    self.fetching(subclass, method)
        if _COMPILE_STRIPS_STEP_HOOKS:
            for optimizer in subclasses(torch.optim.Optimizer):
                if "step" in vars(optimizer):
                    self.step(optimizer, "step")
        for module in ("torch.amp", "torch.cuda.amp", "torch_npu.npu.amp"):
            scaler = loaded(module, "GradScaler")
            if scaler is not None and "step" in vars(scaler):
                self.step(scaler, "step")  # a scaler's step may skip the optimizer's
        for graph in (loaded("torch.cuda", "CUDAGraph"), loaded("torch_npu.npu", "NPUGraph")):
            self._patches.wrap(graph, "replay", wrap_call(self._begin_replay, self._end_replay))
            self._patches.wrap(graph, "capture_end", wrap_call(self._end_capture))
        self.saves.attach()

    def fetching(self, owner: Any, name: str) -> None:
        self._patches.wrap(owner, name, wrap_call(self._begin_fetch, self._end_fetch))

    def step(self, owner: Any, name: str, state_of: StateOf | None = None) -> None:
        """Counts each call of a method as one update of the model. Steps inside it are not counted again."""
        self._patches.wrap(owner, name, wrap_call(functools.partial(self._begin_step, state_of), self._after_step))

    def _busy(self) -> bool:
        """Whether this thread is in a part already. A step may hold any other, in its closure."""
        thread = self._tracker.threads.mine()
        if not (parts := thread.parts):
            return in_backward() or bool(thread.background)
        self._forget_failed_step(steps_running=0)
        return in_backward() or any(part != OPTIMIZER for _, part in parts)

    def _forget_failed_step(self, steps_running: int) -> None:
        parts = self._tracker.threads.mine().parts
        if parts and isinstance(step := parts[0][0], Step) and step.hooked and _steps_on_the_stack() <= steps_running:
            self._parts.pop(step)

    def _begin_part(self, part: str) -> object:
        owner = object()
        self._parts.push(owner, part)
        return owner

    def _end_part(self, owner: object, error: BaseException | None) -> Mark | None:
        if error is not None:
            self._context.errors.saw(error)
        return self._parts.pop(owner)

    # Data

    @guarded
    def _begin_fetch(self, source: Any, *args: Any, **kwargs: Any) -> Fetch | None:
        timeline = self._tracker.timeline
        if self._busy():
            return None
        fetch = Fetch(source)
        if timeline is not None and not timeline.reaches_device():
            self._fetched_on_another_thread(fetch)
            return None
        self._detection.fetch_begins(fetch.dataset)
        fetch.mark = self._parts.push(fetch, DATA)
        if fetch.begins_a_pass:
            self._latest_pass = fetch
        return fetch

    def _fetched_on_another_thread(self, fetch: Fetch) -> None:
        """The job waits for such batches unseen, so the start of their pass must not stand for all of its loading."""
        begun = self._latest_pass
        if begun is not None and begun.dataset == fetch.dataset and begun.mark is not None and begun.mark.part is DATA:
            begun.mark.part = OTHER

    @guarded
    def _end_fetch(self, fetch: Fetch, error: BaseException | None, batch: object) -> None:
        self._end_part(fetch, None if isinstance(error, StopIteration) else error)
        self._detection.batches.fetched(fetch.dataset, fetch.mark, fetch.begins_a_pass, exhausted=error is not None)
        if fetch.of_workers is not None:
            self._context.loaders.fetched(fetch.of_workers)
            fetch.of_workers = None
        if self._detection.inference.enabled:
            self._detection.inference.fetches.fetch_ended()
        if fetch.begins_a_pass:
            self._tracker.note_new_pass()
            if fetch.ahead > self._most_ahead:
                self._most_ahead = fetch.ahead
                self._tracker.recorder.set_fact("batches_ahead", fetch.ahead)
        elif error is None:
            self._context.counter.saw_batch(batch, fetch.batch_size)

    # Backward

    def _wrap_engine(self) -> None:
        """Every backward goes through this object. So does Megatron's, which bypasses `torch.autograd.backward`."""
        engine: Any = type(torch.autograd.Variable._execution_engine)
        run_backward = wrap_call(self._begin_backward, self._end_backward)(engine.run_backward)
        wrapped = type(engine.__name__, (engine,), {"run_backward": run_backward})
        self._patches.replace(torch.autograd.Variable, "_execution_engine", wrapped())

    @guarded
    def _begin_backward(self, *args: Any, **kwargs: Any) -> object:
        self.saw_nested_backward |= in_backward()
        if in_backward() or self._tracker.recorder.device.capturing():
            return None
        if not self._busy():
            self._detection.backward_begins(kwargs.get("accumulate_grad", True))
        self.detects_anomalies = torch.is_anomaly_enabled()
        self._context.counter.backward_begins()
        self.on_backward()
        self.before_backward()
        self._context.peaks.gradients.backward_begins()
        return self._begin_part(BACKWARD)

    @guarded
    def _end_backward(self, owner: object, error: BaseException | None, result: object) -> None:
        end = self._end_part(owner, error)
        self.after_backward()
        if self._detection.evaluation.had_gradients and not self._tracker.threads.mine().parts:
            self._detection.evaluation.forward_ended()
        if self._stepped_in_backward:
            self._stepped_in_backward = False
            self._detection.step_ended(None, end)

    # The optimizer

    @guarded
    def _optimizer_built(self, optimizer: object, *args: Any, **kwargs: Any) -> None:
        self._context.optimizers.built[id(optimizer)] = optimizer
        self.on_optimizer()

    @guarded
    def _begin_step(self, state_of: StateOf | None, stepped: object, /, *args: Any, **kwargs: Any) -> Step:
        if state_of is not None:
            self._context.optimizers.note_other(stepped, state_of)
        elif type(stepped).__module__.startswith("torch.optim"):
            self._context.optimizers.step_begins(stepped)
        given = args[0] if args else kwargs.get("optimizer")  # a gradient scaler is given its optimizer
        step = Step(weakref.ref(given if isinstance(given, torch.optim.Optimizer) else stepped), hooked=False)
        self._parts.push(step, OPTIMIZER)
        return step

    @guarded
    def _after_step(self, step: Step, error: BaseException | None, result: object) -> None:
        self._end_step(step, error)

    def _end_step(self, step: Step, error: BaseException | None) -> None:
        end, thread = self._end_part(step, error), self._tracker.threads.mine()
        if error is not None or thread.background:
            return
        if end is None and self._tracker.recorder.device.capturing():
            self._stepped_in_capture = True
        elif in_backward():
            self._stepped_in_backward = True
        elif not thread.parts:
            self._detection.step_ended(step.optimizer(), end)

    @guarded
    def _before_hooked_step(self, optimizer: Any, args: object, kwargs: object) -> None:
        self._context.optimizers.step_begins(optimizer)
        self._forget_failed_step(steps_running=1)
        self._parts.push(Step(weakref.ref(optimizer), hooked=True), OPTIMIZER)

    @guarded
    def _after_hooked_step(self, optimizer: Any, args: object, kwargs: object) -> None:
        for step, _ in reversed(self._tracker.threads.mine().parts):
            if isinstance(step, Step) and step.hooked and step.optimizer() is optimizer:
                self._end_step(step, None)
                return

    # Graphs. A replay fires no hook, so its inside is unknown.

    @guarded
    def _end_capture(self, graph: Any) -> None:
        if self._stepped_in_capture:
            self._stepped_in_capture = False
            self._graphs_that_step.add(graph)

    @guarded
    def _begin_replay(self, graph: Any) -> list[bool] | None:
        self.on_graph()
        if self._busy():
            return None
        owner = [graph in self._graphs_that_step]
        self._detection.other_work_begins()
        if (self._tracker.open and not self._detection.inference.enabled) or owner[0]:
            self._detection.training_begins()
        self._parts.push(owner, GRAPH)
        return owner

    @guarded
    def _end_replay(self, owner: list[bool], error: BaseException | None, result: object) -> None:
        self._end_part(owner, error)
        if owner[0] and error is None:
            self._detection.step_ended(None)
