"""Looks for mistakes in a job's set-up: debugging switches that are on, and memory on devices other than its own."""

from __future__ import annotations

import os
import tracemalloc
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from rankprof.hooks.core.guard import guarded
from rankprof.hooks.core.patches import Patches, wrap_call
from rankprof.hooks.core.stacks import calling_stack
from rankprof.hooks.core.upstream import CAPTURES, has
from rankprof.hooks.devices.accelerator import Accelerator
from rankprof.hooks.devices.ranges import capture_ranges
from rankprof.hooks.iterations.tracker import IterationTracker
from rankprof.hooks.record.identity import distributed
from rankprof.hooks.training.training_hooks import TrainingHooks

# By the kind of device: each variable, with the values at which it slows a job.
_VARIABLES = {
    "cuda": {
        "CUDA_LAUNCH_BLOCKING": ("1",),
        "PYTORCH_NO_CUDA_MEMORY_CACHING": ("1",),
        "TORCH_NCCL_NAN_CHECK": ("1",),
        "NCCL_DEBUG": ("TRACE",),
    },
    "npu": {
        "ASCEND_LAUNCH_BLOCKING": ("1",),
        "PYTORCH_NO_NPU_MEMORY_CACHING": ("1",),
        "ASCEND_GLOBAL_LOG_LEVEL": ("0",),
    },
}
_FEWEST_PROFILED, _LEAST_PROFILED_SHARE = 16, 0.25  # iterations; a shorter trace is taken on purpose
_VISIBLE_DEVICES = {"cuda": "CUDA_VISIBLE_DEVICES", "npu": "ASCEND_RT_VISIBLE_DEVICES"}


class SetupFacts:
    def __init__(self, tracker: IterationTracker, hooks: TrainingHooks, patches: Patches) -> None:
        self._tracker, self._recorder, self._hooks = tracker, tracker.recorder, hooks
        self._profiled_since: int | None = None  # the first of the looks in a row at which torch's profiler was on
        self._profiled_iterations, self._traces_memory = 0, False
        self._anomaly_stack: tuple[str, ...] = ()  # at which anomaly detection was last switched on
        noted = wrap_call(lambda *args, **kwargs: True, self._anomaly_mode_set)
        patches.wrap(torch.autograd.set_detect_anomaly, "__init__", noted)
        patches.wrap(torch.autograd.detect_anomaly, "__enter__", noted)

    @guarded
    def _anomaly_mode_set(self, *args: Any) -> None:
        if torch.is_anomaly_enabled():
            self._anomaly_stack = calling_stack()

    def describe(self) -> None:
        recorder, device = self._recorder, self._recorder.device
        switches = [{"name": name, "stack": stack} for name, stack in self._switches()]
        recorder.set_fact("debug_switches", switches or None)
        if isinstance(device, Accelerator):
            recorder.set_fact("reserved_by_device", self._reserved(device))
            peaks = recorder.memory.peaks_of([device, *recorder.memory.others])
            recorder.set_fact("peak_by_device", peaks if len(peaks) > 1 else None)

    def _switches(self) -> Iterator[tuple[str, tuple[str, ...]]]:
        if self._hooks.detects_anomalies:
            yield "anomaly detection", self._anomaly_stack
        for name, values in _VARIABLES.get(self._recorder.device.label.partition(":")[0], {}).items():
            if (value := os.environ.get(name, "").strip().upper()) in values:
                yield f"{name}={value}", ()
        if distributed() and dist.get_debug_level() == dist.DebugLevel.DETAIL:
            yield "TORCH_DISTRIBUTED_DEBUG=DETAIL", ()
        if not self._tracker.closed:  # a job may stop it after its last iteration
            self._traces_memory = tracemalloc.is_tracing()
        if self._traces_memory:
            yield "tracemalloc", ()
        if self._is_long_profiled():
            yield "torch.profiler", ()

    def _is_long_profiled(self) -> bool:
        ended = self._tracker.ended
        if has(CAPTURES) and torch._C._autograd._profiler_enabled() and not capture_ranges.on:
            self._profiled_since = ended if self._profiled_since is None else self._profiled_since
            self._profiled_iterations = ended - self._profiled_since
        else:
            self._profiled_since = None
        return self._profiled_iterations >= max(_FEWEST_PROFILED, _LEAST_PROFILED_SHARE * ended)

    def _reserved(self, device: Accelerator) -> dict[str, Any]:
        """Ranks may number a host's devices differently, so each goes by its entry in the list of visible devices."""
        visible = [each.strip()[:60] for each in os.environ.get(_VISIBLE_DEVICES[device.kind], "").split(",")]

        def name(index: int) -> str:
            return (visible[index] if index < len(visible) else "") or str(index)

        others = {name(index): size for index, size in device.reserved_by_index().items() if index != device.index}
        return {"own": name(device.index), "others": others}
