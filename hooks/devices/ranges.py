"""Ranges for the vendor's profiler: NVTX on CUDA, MSTX on Ascend, and annotations in a capture of our own."""

from __future__ import annotations

import functools
from threading import get_ident
from typing import Callable

import torch

from rankprof.hooks.devices.base import Device
from rankprof.schema import RANGE_PREFIX
from rankprof.text import one_line

_MOST_OPEN = 10_000


class Range:
    def __init__(self, *ends: Callable[[], None]) -> None:
        self._ends = list(ends)

    def end(self) -> None:
        """It may be called more than once."""
        while self._ends:
            self._ends.pop()()


def start_range(device: Device, name: str, payload: int | None = None) -> Range | None:
    handle = device.range_start(one_line(name), payload)
    return None if handle is None else Range(functools.partial(device.range_end, handle))


class CaptureRanges:
    """Marks iterations, parts and spans while a capture runs. A process has only one profiler, and so one of these."""

    def __init__(self) -> None:
        self.on = False
        self._nsight: Device | None = None  # Nsight sees only the device's own kind of range
        self._prefix = ""
        self._open: dict[Range, None] = {}
        self._parts: dict[int, list[tuple[int, Range]]] = {}  # by thread, each with its depth

    def begin(self, nsight: Device | None, needs_prefix: bool) -> None:
        self.on, self._nsight, self._prefix = True, nsight, RANGE_PREFIX * needs_prefix

    def finish(self) -> None:
        """Call this before the profiler stops: a range that outlived it would end in the freed memory of its trace."""
        ranges = list(self._open)
        self.forget()
        for each in reversed(ranges):
            each.end()

    def forget(self) -> None:
        self.on, self._open, self._parts = False, {}, {}

    def start(self, name: str, has_device_range: bool = False) -> Range:
        own = None
        if self.on and len(self._open) < _MOST_OPEN:
            if self._nsight is None:
                own = _annotation(self._prefix + name)
            elif not has_device_range:
                own = start_range(self._nsight, name)
        if own is None:
            return Range()
        self._open[own] = None
        return Range(own.end, functools.partial(self._open.pop, own, None))

    def enter_part(self, name: str, depth: int) -> None:
        self._parts.setdefault(get_ident(), []).append((depth, self.start(name)))

    def leave_parts(self, depth: int) -> None:
        parts = self._parts.get(get_ident(), [])
        while parts and parts[-1][0] >= depth:
            parts.pop()[1].end()


def _annotation(name: str) -> Range:
    # Kineto writes names into its JSON as they are, in some versions.
    scope = torch.profiler.record_function(one_line(name).replace("\\", "/").replace('"', "'"))
    scope.__enter__()
    return Range(functools.partial(scope.__exit__, None, None, None))


capture_ranges = CaptureRanges()


def start_scope(device: Device, name: str, with_markers: bool) -> Range | None:
    """For a span or a module's call: a marker if the settings ask for those, and a range in a running capture."""
    marker = start_range(device, name) if with_markers else None
    if not capture_ranges.on:
        return marker
    captured = capture_ranges.start(name, with_markers)
    return captured if marker is None else Range(marker.end, captured.end)
