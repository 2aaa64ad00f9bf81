"""Peak memory. The counter is the job's: we never reset it, and lose nothing when the job does."""

from __future__ import annotations

import functools
import sys
from typing import Any

import torch

from rankprof.hooks.core.guard import guarded
from rankprof.hooks.core.patches import Function, Patches
from rankprof.hooks.devices import ACCELERATORS, accelerator_family
from rankprof.hooks.devices.accelerator import Accelerator
from rankprof.hooks.devices.base import Device, Memory
from rankprof.hooks.devices.cpu import Cpu


class PeakMemory:
    def __init__(self, patches: Patches) -> None:
        self._patches = patches
        self._peaks: dict[str, int] = {}
        # What an earlier profile left on a device's counter. Any peak up to this is hidden behind it.
        self._floors: dict[str, int] = {}
        self._started = False
        self._capture_bytes = 0  # by how much captures have raised the CPU's peak
        self._before_capture: int | None = None  # the CPU's peak, while a capture runs
        self.others: list[Device] = []  # further devices that hold a model
        self.highest: Device | None = None  # whose peak was the highest at the last reading
        self.follow_resets()

    def follow_resets(self) -> None:
        """Call this again when a device is found: its extension may have been imported since."""
        for family in ACCELERATORS:
            if family.native() is not None:
                wrapper = functools.partial(self._wrapper, (family,))
                self._patches.wrap(family.native(), f"_{family.kind}_resetPeakMemoryStats", wrapper)
        wrapper = functools.partial(self._wrapper, ACCELERATORS)
        self._patches.wrap(torch._C, "_accelerator_resetPeakStats", wrapper)

    def _wrapper(self, families: tuple[type[Accelerator], ...], original: Function) -> Function:
        def reset(*args: Any, **kwargs: Any) -> Any:
            self._before_reset(families, *args)
            return original(*args, **kwargs)

        return reset

    @guarded
    def _before_reset(self, families: tuple[type[Accelerator], ...], index: object = None) -> None:
        family = next((family for family in families if family.initialized()), None)
        if family is None or not isinstance(index, int):
            return
        label = f"{family.kind}:{index}"
        if label in self._floors and not self._started:
            del self._floors[label]  # the job clears what the earlier profile left
        else:
            self._note(label, family.memory_of(index))

    def follow_earlier_profile(self) -> None:
        peaks = {Cpu.label: Cpu().memory(fresh=True).peak_bytes}
        if (family := accelerator_family()) is not None:
            for index in range(family.api().device_count()):
                peaks[f"{family.kind}:{index}"] = family.memory_of(index).peak_bytes
        self._floors = {label: peak_bytes for label, peak_bytes in peaks.items() if peak_bytes}

    def capture_begins(self) -> None:
        """On the CPU a profiler's buffers are in the same memory as the job's, so the peak is held until it stops."""
        self._before_capture = self._read(Cpu(), fresh=True).peak_bytes

    def lose_to_capture(self) -> None:
        self._floors[Cpu.label] = sys.maxsize

    @property
    def is_lost_to_capture(self) -> bool:
        return self._floors.get((self.highest or Cpu).label) == sys.maxsize

    def capture_ended(self) -> None:
        if self._before_capture is not None:
            self._capture_bytes = (Cpu().memory().peak_bytes or 0) - self._before_capture
        self._before_capture = None

    def _note(self, label: str, reading: Memory) -> None:
        if reading.peak_bytes is not None and reading.peak_bytes > self._peaks.get(label, -1):
            self._peaks[label] = reading.peak_bytes

    def peaks_of(self, devices: list[Device]) -> dict[str, int]:
        """By label, as of the last reading."""
        return {
            each.label: self._peaks[each.label]
            for each in devices
            if each.label in self._peaks and not self.is_hidden(each)
        }

    def is_hidden(self, device: Device) -> bool:
        """Whether an earlier profile's peak, or a capture's, hides this one's."""
        return device.label in self._floors and self._peaks.get(device.label, 0) <= self._floors[device.label]

    def read(self, device: Device, fresh: bool = False) -> Memory:
        """The reading of the device whose peak is highest, with this profile's peak in place of the counter's."""
        self._started = True
        reading = self._read(device, fresh)
        for other in self.others:
            theirs = self._read(other, fresh)
            if self._peaks.get(other.label, 0) > self._peaks.get(device.label, 0):
                device, reading = other, theirs
        self.highest = device
        peak_bytes = None if self.is_hidden(device) else self._peaks.get(device.label)
        return reading if peak_bytes == reading.peak_bytes else reading._replace(peak_bytes=peak_bytes)

    def _read(self, device: Device, fresh: bool) -> Memory:
        reading = device.memory(fresh)
        if not device.asynchronous and reading.peak_bytes and (self._before_capture or self._capture_bytes):
            reading = reading._replace(peak_bytes=self._before_capture or reading.peak_bytes - self._capture_bytes)
        self._note(device.label, reading)
        if device.label in self._floors and (reading.allocated_bytes or 0) >= self._floors[device.label]:
            del self._floors[device.label]  # this profile holds as much as the earlier one ever did
        return reading
