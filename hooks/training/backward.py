"""Times a module's backward with hooks on the graph's nodes, which leave in-place operations and any output alone.

Autograd runs nodes from the newest to the oldest. So a call's backward starts when the first of its outputs' nodes
runs, and is over when anything older runs: an input's node, or the backward of an earlier call.
"""

from __future__ import annotations

import functools
import itertools
import weakref
from typing import Any

import torch

from rankprof.hooks.core.guard import guarded
from rankprof.hooks.core.tensors import tensors_in
from rankprof.hooks.core.upstream import MODULES_BACKWARD, has
from rankprof.hooks.iterations.peaks import Peaks
from rankprof.hooks.iterations.tracker import IterationTracker
from rankprof.hooks.timing.marks import Interval
from rankprof.hooks.timing.timeline import Timeline
from rankprof.schema import BACKWARD


class ModuleCall:
    """One forward call of a module."""

    def __init__(self, name: str, timeline: Timeline, entered: int, inputs: list[Any]) -> None:
        self.name = name
        self.timeline = weakref.ref(timeline)  # the job's graph holds this call, perhaps for long
        self.entered = self.left = entered  # places in the order of all calls' entries and exits
        self.inputs = inputs
        self.task = -1  # the backward that last reached it
        self.interval: Interval | None = None


class Backward:
    def __init__(self, tracker: IterationTracker, peaks: Peaks) -> None:
        self._tracker, self._peaks = tracker, peaks
        self._order = itertools.count()
        self._running: list[ModuleCall] = []

    def before_forward(self, name: str, inputs: Any) -> ModuleCall | None:
        timeline = self._tracker.detail
        if timeline is None or not torch.is_grad_enabled() or not has(MODULES_BACKWARD):
            return None
        # The inputs' nodes are taken now, because an in-place operation gives its input a new node.
        return ModuleCall(name, timeline, next(self._order), nodes_of(inputs))

    def after_forward(self, call: ModuleCall, output: Any) -> None:
        call.left = next(self._order)
        inputs, call.inputs = call.inputs, []
        outputs = [node for node in nodes_of(output) if not any(node is known for known in inputs)]
        for node in outputs:
            node.register_prehook(functools.partial(self._begin, call))
        if outputs:
            for node in inputs:
                node.register_prehook(functools.partial(self._end, call))

    @guarded
    def _begin(self, call: ModuleCall, gradients: Any) -> None:
        timeline, task = call.timeline(), torch._C._current_graph_task_id()
        if timeline is None or timeline is not self._tracker.detail or call.task == task:
            return
        call.task = task
        # A backward that raised has left its calls behind.
        self._running = [other for other in self._running if other.timeline() is timeline]
        for other in self._running[::-1]:
            if other.task == task and other.entered > call.left:
                self._end(other)
        self._peaks.at_module_edge()
        call.interval = timeline.open(BACKWARD, call.name, None)
        self._running.append(call)
        self._name_innermost()
        engine: Any = torch.autograd.Variable._execution_engine
        engine.queue_callback(functools.partial(self._end, call))

    @guarded
    def _end(self, call: ModuleCall, gradients: Any = None) -> None:
        if call not in self._running:
            # An output that is only a view of an input must not start a backward that is already over.
            call.task = torch._C._current_graph_task_id()
            return
        self._peaks.at_module_edge()
        # The backward of every module that this call had called is over too.
        for other in self._running[::-1]:
            if call.entered <= other.entered and other.left <= call.left:
                self._running.remove(other)
                timeline = other.timeline()
                if timeline is not None and other.interval is not None:
                    timeline.close(other.interval)
        self._name_innermost()

    def _name_innermost(self) -> None:
        innermost = max(self._running, key=lambda call: (call.task, call.entered), default=None)
        self._peaks.backward_module = None if innermost is None else innermost.name


def nodes_of(value: Any) -> list[Any]:
    """The nodes that made the tensors in a value. A view's own node is dropped if it is later changed in place."""
    nodes = {}
    for tensor in tensors_in(value):
        for source in (tensor, getattr(tensor, "_base", None)):
            node = None if source is None else _node_of(source)
            if node is not None:
                nodes[id(node)] = node
    return list(nodes.values())


def _node_of(tensor: torch.Tensor) -> Any:
    try:
        return tensor.grad_fn
    except RuntimeError:  # a view whose base was changed in a way that autograd cannot follow
        return None
