"""Ranges for the vendor's profiler: NVTX on CUDA, MSTX on Ascend."""

from __future__ import annotations

from typing import Any, NamedTuple

from rankprof.hooks.devices.base import Device
from rankprof.text import one_line


class Range(NamedTuple):
    device: Device
    handle: Any

    def end(self) -> None:
        self.device.range_end(self.handle)


def start_range(device: Device, name: str, payload: int | None = None) -> Range | None:
    handle = device.range_start(one_line(name), payload)
    return None if handle is None else Range(device, handle)
