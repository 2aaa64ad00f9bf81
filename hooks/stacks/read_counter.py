"""Counts the job's reads from the device, in one iteration, once samples have shown that reads leave the device idle.

Samples cannot count them. The wrappers that do are on `Tensor`, where Dynamo would meet them, so a job that compiles
gets no count.
"""

from __future__ import annotations

import collections
import itertools
from typing import Any

import torch

from rankprof.hooks.core.guard import guarded
from rankprof.hooks.core.patches import Patches, wrap_call
from rankprof.hooks.core.stacks import calling_stack
from rankprof.hooks.devices.accelerator import Accelerator
from rankprof.hooks.iterations.tracker import IterationTracker
from rankprof.hooks.timing.iteration import OpenIteration
from rankprof.hooks.timing.stack_samples import MAY_READ
from rankprof.hooks.training.recompute import has_compiled
from rankprof.schema import BACKWARD, FORWARD, READ

_METHODS = "item", "tolist", "cpu", "__bool__", "__float__", "__int__", "__index__"
_LEAST_IDLE_SHARE = 0.08
_TIMES_SEEN = 2  # iterations in which samples must show such reads
_MOST_STACKS, _MOST_WRITTEN = 2000, 50


class ReadCounter:
    def __init__(self, tracker: IterationTracker, patches: Patches) -> None:
        self._tracker, self._patches = tracker, Patches()
        self._times_seen = 0
        self._counting: OpenIteration | None = None
        self._counts: collections.Counter[tuple[str, ...]] = collections.Counter()  # by stack
        patches.on_undo(self._patches.undo)
        tracker.on_end.append(self._iteration_ended)
        tracker.on_begin.append(self._iteration_begins)

    def _iteration_ended(self, iteration: OpenIteration) -> None:
        samples = iteration.timeline.samples
        if not samples or self._times_seen >= _TIMES_SEEN or not iteration.timeline.device.asynchronous:
            return
        runs = itertools.groupby(list(samples), lambda each: each.cause in (READ, MAY_READ) and not each.is_idle)
        parts = [next(run).edge.part for is_read, run in runs if is_read]
        idle_share = sum(bool(each.is_idle) for each in samples) / len(samples)
        # Of many reads in a row, all but the first find the device idle.
        is_repeated = len(parts) > 1 or (
            parts and sum(each.cause == READ and bool(each.is_idle) for each in samples) > 1
        )
        self._times_seen += idle_share >= _LEAST_IDLE_SHARE and bool(is_repeated or {FORWARD, BACKWARD} & set(parts))

    def _iteration_begins(self, iteration: OpenIteration) -> None:
        device = self._tracker.recorder.device
        if self._counting is not None:
            self._patches.undo()
            if iteration.phase is self._counting.phase and len(self._counts) < _MOST_STACKS:
                stacks = [{"stack": each, "count": count} for each, count in self._counts.most_common(_MOST_WRITTEN)]
                self._tracker.recorder.set_fact("reads", {"count": sum(self._counts.values()), "stacks": stacks})
            self._counting = None
        elif self._times_seen == _TIMES_SEEN and isinstance(device, Accelerator) and not has_compiled():
            self._times_seen, self._counting = _TIMES_SEEN + 1, iteration
            for name in _METHODS:
                self._patches.wrap(torch.Tensor, name, wrap_call(self._read))
            self._patches.wrap(device.api(), "synchronize", wrap_call(self._count))

    @guarded
    def _read(self, tensor: Any, *args: Any, **kwargs: Any) -> None:
        """`__torch_function__` would be handed our wrapper, which a subclass's table of functions does not have."""
        if torch.overrides.has_torch_function_unary(tensor):
            self._counting = None
            self._patches.undo()
        elif type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_cpu:
            self._count()

    @guarded
    def _count(self, *args: Any, **kwargs: Any) -> None:
        if len(self._counts) < _MOST_STACKS:
            self._counts[calling_stack()] += 1
