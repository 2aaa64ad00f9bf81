"""Counts the allocations in each part. Most kernels allocate their result, so that is about how many are launched.

Stack samples miss short kernels. From these counts, a report knows how much of the idle time they could fill.
"""

from __future__ import annotations

import collections

from rankprof.hooks.record.recorder import Recorder
from rankprof.hooks.timing.iteration import OpenIteration


class Allocations:
    """It covers the iterations in which the allocator is read at the parts' edges anyway."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.so_far: int | None = None  # the allocator's count at the last reading, or None if it keeps no count
        self._counts: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)  # by phase
        self._iterations = collections.Counter[str]()
        self._means: dict[str, dict[str, int] | None] = {}

    def part_ended(self, iteration: OpenIteration, part: str, so_far: int | None) -> None:
        if so_far and self.so_far and iteration.number:  # a first iteration also allocates the optimizer's state
            self._counts[iteration.phase.name][part] += max(0, so_far - self.so_far)  # the job may reset the count
        self.so_far = so_far

    def iteration_ended(self, iteration: OpenIteration) -> None:
        self.part_ended(iteration, iteration.timeline.part, iteration.memory.allocations)
        phase = iteration.phase.name
        count = self._iterations[phase] = self._iterations[phase] + bool(iteration.number)
        if count and count & (count - 1) == 0 and iteration.timeline.device.asynchronous:
            means = {part: round(total / count) for part, total in self._counts[phase].items() if total}
            self._means = {**self._means, phase: means if self.so_far else None}
            self._recorder.set_fact("allocations", self._means)
