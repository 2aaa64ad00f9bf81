"""Finds the lines that hold a device's memory, from the stacks that the allocator keeps while its history is on.

The history costs microseconds for each allocation. It is on throughout if `RANKPROF_MEMORY_HISTORY` asks for that.
Otherwise it is on for two iterations once memory keeps growing: what those still hold a little later is the leak.
"""

from __future__ import annotations

import collections
from typing import Any

from rankprof.hooks.core.guard import guarded, tolerating
from rankprof.hooks.core.patches import Patches, wrap_call
from rankprof.hooks.core.stacks import HOOKS_FOLDER, frame_text
from rankprof.hooks.devices.accelerator import Accelerator
from rankprof.hooks.iterations.context import Context
from rankprof.hooks.timing.iteration import OpenIteration
from rankprof.schema import TRAIN

_RISES = 2  # from iteration 2 to 4, 4 to 8 and so on
_LEAST_RISE_BYTES = 1 << 18
_RECORDED, _SETTLING = 2, 2  # iterations
_MOST_SEARCHES = 3
_MOST_STACKS, _MOST_FRAMES = 100, 32


class MemoryLines:
    def __init__(self, context: Context) -> None:
        self._recorder, self._patches = context.recorder, Patches()
        self._requested = context.recorder.settings.memory_history
        self._recording: Accelerator | None = None
        self._allocated_bytes: int | None = None
        self._rises = self._searches = 0
        self._began: int | None = None  # the iteration after which a search began
        context.patches.on_undo(self._stop)
        context.tracker.on_end.append(self._iteration_ended)
        context.peaks.on_failure.append(self._ran_out)
        if self._requested:
            context.recorder.on_device.append(self._start)

    def _start(self) -> None:
        """A history that the job keeps itself serves as well, and is left alone."""
        device = self._recorder.device
        if not isinstance(device, Accelerator) or self._recording is not None or device.capturing():
            return
        with tolerating("the lines that hold memory"):
            if device.start_memory_history():
                self._recording = device
                self._patches.wrap(
                    device.native(), f"_{device.kind}_record_memory_history", wrap_call(self._taken_over)
                )

    @guarded
    def _taken_over(self, *args: Any, **kwargs: Any) -> None:
        self._recording = None

    def _stop(self) -> None:
        device, self._recording = self._recording, None
        self._patches.undo()
        if device is not None:
            device.stop_memory_history()

    def _iteration_ended(self, iteration: OpenIteration) -> None:
        number, size_bytes = iteration.number, iteration.memory.allocated_bytes
        if iteration.phase.name != TRAIN or size_bytes is None or not self._recorder.device.asynchronous:
            return
        if self._began is not None:
            if number - self._began == _RECORDED and not self._requested:
                self._stop()
            elif number - self._began >= _RECORDED + _SETTLING:
                self._began = None
                self._write("leak_lines")
        elif number >= 2 and number & (number - 1) == 0:
            rose = self._allocated_bytes is not None and size_bytes - self._allocated_bytes >= _LEAST_RISE_BYTES
            self._allocated_bytes, self._rises = size_bytes, self._rises + 1 if rose else 0
            if self._rises >= _RISES and self._searches < _MOST_SEARCHES:
                self._began, self._searches = number, self._searches + 1
                self._start()

    def _ran_out(self) -> None:
        if self._requested:
            self._write("memory_lines")

    def _write(self, key: str) -> None:
        device = self._recorder.device
        if not isinstance(device, Accelerator) or device.capturing():
            return
        held: collections.Counter[tuple[str, ...]] = collections.Counter()
        with tolerating("the lines that hold memory"):
            for size_bytes, frames in device.held_blocks():
                own = [each for each in frames if not each["filename"].startswith(HOOKS_FOLDER)][:_MOST_FRAMES]
                held[tuple(frame_text(each["filename"], each["line"], each["name"]) for each in own[::-1])] += (
                    size_bytes
                )
        unknown_bytes = held.pop((), 0)
        if held:
            stacks = [{"stack": stack, "count": size_bytes} for stack, size_bytes in held.most_common(_MOST_STACKS)]
            self._recorder.set_fact(key, {"count": unknown_bytes + sum(held.values()), "stacks": stacks})
