"""Gives each iteration of training or inference its FLOPs.

Counting costs some microseconds of host time for each product. So the warm-up is counted, and further iterations only
while `Scaling` cannot yet tell theirs, or now and then as a check. Generation is left out.
"""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Hashable, Mapping
from typing import Any, Callable

import torch

from rankprof.hooks.core.guard import guarded
from rankprof.hooks.core.models import Model, parameters
from rankprof.hooks.core.tensors import tensors_in
from rankprof.hooks.flops.formulas import ATTENTION, CONVOLUTION, Formula
from rankprof.hooks.flops.graph_size import GraphSize
from rankprof.hooks.flops.operators import Operators
from rankprof.hooks.flops.scaling import Features, Flops, Scaling
from rankprof.hooks.flops.unseen import unseen_kernels
from rankprof.hooks.iterations.context import Context
from rankprof.hooks.iterations.token_inputs import TokenInputs
from rankprof.hooks.timing.iteration import OpenIteration, Phase
from rankprof.hooks.timing.timeline import in_backward
from rankprof.schema import (
    BACKWARD,
    FLOPS_ESTIMATED,
    FORWARD,
    GENERATION,
    INFERENCE,
    OPTIMIZER,
    RECOMPUTE,
    TRAIN,
    UNFINISHED,
)

_MOST_COUNTED = 24  # iterations, besides the checks
_SHAPES_COUNTED = 4
_FIRST_CHECK, _MOST_BETWEEN_CHECKS = 32, 1024
_MOST_FEATURES, _MOST_ARGUMENTS = 600, 8
_CACHES = "past_key_values", "past_key_value", "kv_cache", "cache"
_DTYPES = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16", "float64": "fp64"}


class _Tally:
    """Of one iteration."""

    def __init__(self, iteration: OpenIteration) -> None:
        self.iteration, self.is_counted = iteration, False
        self.features: Features = {}
        self.graph, self.has_compiled = GraphSize(), False
        self.models: dict[int, Model] = {}
        self.by_part: dict[str, float] = collections.defaultdict(float)
        self.by_kind: dict[tuple[str, Any], float] = collections.defaultdict(float)  # and dtype


class _PhaseFlops:
    def __init__(self, phase: Phase) -> None:
        self.phase, self.scaling = phase, Scaling()
        self.first_graph: GraphSize | None = None
        self.shapes: set[Hashable] = set()  # of the first forwards of counted iterations
        self.unexplained: Features | None = None  # of the latest iteration that the fit did not cover
        self.counted, self.next_check = 0, _FIRST_CHECK
        self.wants_count, self.has_given_up = True, False


class FlopCounter:
    def __init__(self, context: Context) -> None:
        self._tracker, self._operators = context.tracker, Operators(self._saw_operator)
        self.recomputes_in_compiled_code: Callable[[list[torch.nn.Module]], bool] = lambda models: False
        self.unsplit_layer: Callable[[], torch.nn.Linear | None] = lambda: None
        self._state: _PhaseFlops | None = None
        self._tally: _Tally | None = None
        context.tracker.on_end.append(self._iteration_ended)
        context.generation.on_change = self._generation_changed
        context.patches.on_undo(self._operators.unhook)

    def saw_forward(self, caller: Hashable, model: Model, arguments: Mapping[Any, Any], tokens: TokenInputs) -> None:
        """Call this in an iteration of the calling thread. `caller` stands for the module that is called."""
        iteration, tally = self._tracker.open[-1], self._tally
        if iteration.phase.name not in (TRAIN, INFERENCE):
            return
        state = self._follow(iteration.phase)
        if state.has_given_up:
            return
        if iteration.phase.name == INFERENCE and any(arguments.get(name) is not None for name in _CACHES):
            self._give_up(None)  # it decodes by hand
            return
        source, target, _ = tokens
        if source is None:
            source = next(iter(arguments.values()), None)
            source = source if type(source) is torch.Tensor else next(tensors_in(list(arguments.values())), None)
        shape = () if source is None or source.is_nested else tuple(source.shape)
        target_shape = () if target is None or target.is_nested else tuple(target.shape)
        if tally is None or tally.iteration is not iteration:
            tally = self._tally = _Tally(iteration)
            self._decide(state, tally, (shape[1:], target_shape[1:]))
        tally.models[id(model)] = model
        rows, first = (shape and shape[0]) or 1, math.prod(shape)
        sizes = [rows, first, first * first / rows]  # a model may add positions of its own to each row
        if target_shape and (second := math.prod(target_shape)):
            sizes += second, second * second / rows, first * second / rows
        sizes += _sizes_of_others(arguments, source, target, rows)
        features, key = tally.features, (caller, torch.is_grad_enabled())
        for place, size in enumerate(sizes):
            features[key, place] = features.get((key, place), 0) + size
        if key[1]:
            tally.graph.saw_forward(first)

    def saw_backward(self) -> None:
        if self._tally is not None and self._tally.iteration.timeline.on_own_thread():
            self._tally.graph.saw_backward()

    def saw_compilation(self) -> None:
        if self._tally is not None and self._tracker.open[-1:] == [self._tally.iteration]:
            self._tally.has_compiled = True

    def _follow(self, phase: Phase) -> _PhaseFlops:
        if self._state is None or self._state.phase is not phase:
            self._state = _PhaseFlops(phase)
        return self._state

    def _decide(self, state: _PhaseFlops, tally: _Tally, shape: Hashable) -> None:
        is_new = shape not in state.shapes and len(state.shapes) < _SHAPES_COUNTED
        is_check = tally.iteration.number >= state.next_check
        if is_check or ((state.wants_count or is_new) and state.counted < _MOST_COUNTED):
            tally.is_counted = self._hook()
        if tally.is_counted:
            state.shapes.add(shape)
            state.counted += not is_check
            state.next_check += min(state.next_check, _MOST_BETWEEN_CHECKS) * is_check
        elif not self._operators.can_hook:
            self._give_up("this version of PyTorch cannot show its operators")
        elif not state.shapes and tally.iteration.number >= _MOST_COUNTED:
            self._give_up("other threads kept calling PyTorch")

    def _hook(self) -> bool:
        return self._operators.hook(self._tracker.recorder.device.label.startswith("npu"))

    def _generation_changed(self, is_generating: bool) -> None:
        """Its many small products would be slow to pass on."""
        if is_generating:
            self._operators.unhook()
            if (phase := self._tracker.open[-1].phase).name == INFERENCE:
                self._follow(phase)
                self._give_up(None)
        elif self._tally is not None and self._tally.is_counted:
            self._tally.is_counted = self._hook()

    def saw_replay(self) -> None:
        if self._tracker.threads.mine().part != GENERATION:
            self._give_up("rankprof cannot see into replayed graphs")

    def _give_up(self, cause: str | None) -> None:
        """The phase gets no more FLOPs."""
        if self._state is not None and not self._state.has_given_up:
            self._state.has_given_up, self._tally = True, None
            self._operators.unhook()
            self._tracker.phases.set_fact(self._state.phase.name, "without_flops", cause)

    @guarded
    def _saw_operator(self, formula: Formula, args: tuple[Any, ...], result: Any) -> None:
        tally, opened = self._tally, self._tracker.open[-1:]
        if tally is None or not tally.is_counted or opened != [tally.iteration]:
            return
        tensors = [each for each in args[:4] if isinstance(each, torch.Tensor)]
        is_real = not any(each.is_meta or each.is_nested or each.layout != torch.strided for each in tensors)
        if is_real and (tally.iteration.timeline.on_own_thread() or in_backward()):
            part = self._tracker.threads.mine().part
            # What a job multiplies on its host, as in preparing data, is no work of its device.
            if (
                part not in (OPTIMIZER, GENERATION)
                and tensors[0].is_cpu != tally.iteration.timeline.device.asynchronous
            ):
                work = formula(args, result)
                tally.by_part[part] += work.flops
                tally.by_part[RECOMPUTE] += work.recomputed_flops
                tally.by_kind[work.kind, work.dtype] += work.flops

    def _iteration_ended(self, iteration: OpenIteration) -> None:
        state, tally = self._state, self._tally
        if state is not None and tally is not None and tally.iteration is iteration:
            self._tally = None
            if iteration.counts.flops is not None or len(tally.features) > _MOST_FEATURES:
                self._give_up(None if iteration.counts.flops is not None else "the job calls too many models")
            elif not iteration.flags & UNFINISHED:
                self._fill_in(state, tally)
        if self._tally is None and (state is None or state.has_given_up or not state.wants_count):
            self._operators.unhook()

    def _fill_in(self, state: _PhaseFlops, tally: _Tally) -> None:
        if not tally.has_compiled:  # a compiler makes nodes as it traces
            state.first_graph = state.first_graph or tally.graph
            tally.features.update(tally.graph.changes_since(state.first_graph))
        elif not tally.is_counted:  # the compiled code may differ in its work, as after unfreezing layers
            state.next_check = tally.iteration.number + 1
            return
        counted = self._counted(tally) if tally.is_counted else None
        if counted is not None:
            state.scaling.add(tally.features, counted)
            self._tracker.phases.set_fact(state.phase.name, "flops_dtype", _main_dtype(tally))
        scaled = None if state.has_given_up else state.scaling.predict(tally.features)
        # An iteration that differs now and then shows that only after it has begun, so we count until the next comes.
        if scaled is None or (state.unexplained and state.scaling.predict(state.unexplained)):
            state.unexplained = tally.features if scaled is None else None
        state.wants_count = state.unexplained is not None and state.counted < _MOST_COUNTED
        if flops := counted or scaled:
            tally.iteration.counts.seen_flops, tally.iteration.counts.hardware_flops = flops
            tally.iteration.flags |= FLOPS_ESTIMATED * (counted is None and not state.scaling.is_exact)

    def _counted(self, tally: _Tally) -> Flops | None:
        by_part, modules = tally.by_part, [model.module for model in tally.models.values() if model.module is not None]
        hardware = sum(by_part.values())
        if kernels := unseen_kernels(modules, any(kind == ATTENTION for kind, _ in tally.by_kind)):
            self._give_up(f"rankprof cannot see into {kernels}")
        elif (layer := self.unsplit_layer()) is not None:
            size = f"{layer.in_features} by {layer.out_features}"
            self._give_up(f"tensor parallelism leaves a linear layer of {size} whole, so ranks may repeat its work")
        elif math.isnan(hardware):
            self._give_up("the lengths of packed sequences are known only on the device")
        elif not self.recomputes_in_compiled_code(modules):
            return hardware - by_part[RECOMPUTE], hardware
        elif all(each.requires_grad for module in modules for each in parameters(module)):
            return hardware - by_part[RECOMPUTE] - max(0, by_part[BACKWARD] - 2 * by_part[FORWARD]), hardware
        else:
            self._give_up("compiled code recomputes inside a backward that has frozen weights")
        return None


def _sizes_of_others(arguments: Mapping[Any, Any], source: Any, target: Any, rows: int) -> list[float]:
    """Further inputs may vary in size by themselves, such as images beside text, or a graph's edges."""
    sizes: list[float] = []
    for each in itertools.islice(arguments.values(), _MOST_ARGUMENTS):
        if type(each) is torch.Tensor and each is not source and each is not target and not each.is_nested:
            size = each.numel()
            sizes += size, size * size / rows
    return sizes


def _main_dtype(tally: _Tally) -> str | None:
    """On CUDA, single precision may run on the tensor cores."""
    if not tally.by_kind:
        return None
    kind, dtype = max(tally.by_kind, key=tally.by_kind.__getitem__)
    name = str(dtype).removeprefix("torch.")
    if name == "float32" and tally.iteration.timeline.device.label.startswith("cuda"):
        backend: Any = torch.backends.cudnn if kind == CONVOLUTION else torch.backends.cuda.matmul
        precision = getattr(
            getattr(backend, "conv", backend) if kind == CONVOLUTION else backend, "fp32_precision", None
        )
        return "tf32" if (backend.allow_tf32 if precision is None else precision == "tf32") else "fp32"
    return "fp8" if name.startswith("float8") else _DTYPES.get(name, name)
