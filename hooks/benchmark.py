"""Times a function between barriers. This is the only place where rankprof calls a collective."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Callable

import torch
import torch.distributed as dist

from rankprof.hooks.comms.groups import backend_of
from rankprof.hooks.core.guard import guarded
from rankprof.hooks.devices import accelerator_in_use, accelerators_with_memory
from rankprof.hooks.devices.accelerator import Accelerator
from rankprof.hooks.devices.base import Device
from rankprof.hooks.devices.cpu import Cpu
from rankprof.hooks.devices.ranges import start_range
from rankprof.hooks.iterations.context import Context
from rankprof.hooks.record.identity import distributed
from rankprof.hooks.timing.iteration import OpenIteration
from rankprof.hooks.timing.timeline import Timeline
from rankprof.schema import GATED, WARMUP


def measure(
    function: Callable[[], object], phase: str, warmup: int, repeat: int, context: Context | None, announce: bool
) -> list[int]:
    """Returns the slowest rank's nanoseconds for each repeat.

    It makes the same collectives whether or not this rank is recording, since other ranks may be.
    """
    # Each call may time something else, so no two share a phase.
    own_phase = (None if context is None else context.tracker.phases.unused_name(phase)) or phase
    for _ in range(warmup):
        with _iteration(context, own_phase, WARMUP):
            function()
    _barrier()  # NCCL's makes a context, so the device is looked for after it
    device = _every_device() or Cpu()
    vendor = device if announce else Cpu()
    times_ns = []
    device.synchronize()
    with _collecting(vendor), _range(vendor, f"{phase}_measure"):
        for index in range(repeat):
            _barrier()
            device.synchronize()
            with _range(vendor, f"{phase}_iter_{index}", index), _iteration(context, own_phase, GATED) as iteration:
                stopwatch = Timeline(device)
                function()
                stopwatch.finish()
            if not device.asynchronous and (found := _every_device()) is not None:
                # With no warm-up, the function was the first to use a device. Only the host's clock can time it.
                device = found
                device.synchronize()
                stopwatch.finish()
            device.synchronize()
            _barrier()
            times_ns.append(_read(stopwatch, context, iteration))
    return _slowest(times_ns, device)


def _every_device() -> Accelerator | None:
    """A repeat lasts until all the devices that the process uses have finished it."""
    device = accelerator_in_use()
    if device is not None:
        device.companions = [other for other in accelerators_with_memory() if other.index != device.index]
    return device


def _read(stopwatch: Timeline, context: Context | None, iteration: OpenIteration | None) -> int:
    """The record's figure, where there is one, so that the caller and the files agree."""
    stopwatch.read()
    stopwatch.release()
    if context is not None and iteration is not None:
        guarded(context.tracker.pending.collect)()
        if iteration.device_ns is not None:
            return iteration.device_ns
    host_ns, device_ns = stopwatch.durations()
    return host_ns if device_ns is None else device_ns


@contextlib.contextmanager
def _iteration(context: Context | None, phase: str, flags: int) -> Iterator[OpenIteration | None]:
    if context is None:
        yield None
        return
    owner, finished = object(), False
    try:
        yield context.marked.begin(owner, phase, flags)
        finished = True
    finally:
        context.marked.end(owner, finished)


@contextlib.contextmanager
def _range(device: Device, name: str, payload: int | None = None) -> Iterator[None]:
    vendor_range = start_range(device, name, payload)
    try:
        yield
    finally:
        if vendor_range is not None:
            vendor_range.end()


@contextlib.contextmanager
def _collecting(device: Device) -> Iterator[None]:
    device.vendor_profiler(True)
    try:
        yield
    finally:
        device.vendor_profiler(False)


def _barrier() -> None:
    if not distributed():
        return
    device = accelerator_in_use()
    if device is not None and str(dist.get_backend()).startswith("nccl"):
        dist.barrier(device_ids=[device.index])  # or NCCL guesses the device from the rank
    else:
        dist.barrier()


def _slowest(times_ns: list[int], device: Device) -> list[int]:
    if not distributed():
        return times_ns
    on_host = not isinstance(device, Accelerator) or backend_of(dist.group.WORLD, torch.device("cpu")) is not None
    # Integers, because HCCL cannot reduce float64 and float32 would round them.
    times = torch.tensor(times_ns, dtype=torch.int64, device="cpu" if on_host else device.label)
    dist.all_reduce(times, op=dist.ReduceOp.MAX)
    return times.tolist()
