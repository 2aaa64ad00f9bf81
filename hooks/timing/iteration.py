"""What the loop keeps about a phase, and about one iteration."""

from __future__ import annotations

from typing import NamedTuple

from rankprof.hooks.timing.counts import Counts
from rankprof.hooks.devices.base import Memory
from rankprof.hooks.timing.marks import Mark
from rankprof.hooks.devices.ranges import Range
from rankprof.hooks.timing.sampling import Sampler
from rankprof.hooks.timing.threads import ThreadState
from rankprof.hooks.timing.timeline import Timeline
from rankprof.schema import TOKENS_SEEN, Detail, Summary

_NO_MEMORY = Memory(None, None, None)


class Phase:
    def __init__(self, name: str) -> None:
        self.name = name
        self.count = 0
        self.sampler = Sampler()
        self.dtype_is_of_trained: bool | None = None  # whether a trained model gave its dtype; None until any has
        self.latest: Summary | None = None  # that was finished and read
        self.latest_detail: Detail | None = None


class OpenIteration:
    """One iteration, from its beginning until it is written."""

    def __init__(self, owner: object, phase: Phase, flags: int, timeline: Timeline, thread: ThreadState) -> None:
        self.owner, self.phase, self.flags, self.timeline = owner, phase, flags, timeline
        self.number = phase.count
        self.thread, self.depth, self.quick_depth = thread, len(thread.scopes), len(thread.quick_spans)
        self.detected = self.gating = False
        self.worked = self.updated = False  # it has had a training forward or a backward; an optimizer's step
        self.on_wrong_device = False  # by its end, the job turned out to compute on another
        self.counts = Counts()
        self.vendor_range: Range | None = None
        self.memory = _NO_MEMORY
        self.device_ns: int | None = None

    def summary(self, at_ns: int, host_ns: int, parts_ns: tuple[int, ...] | None) -> Summary:
        counts, memory = self.counts, self.memory
        tokens = counts.tokens
        flags = self.flags if tokens is None or counts.given_tokens is not None else self.flags | TOKENS_SEEN
        peak, allocated, reserved, _ = memory
        name, number, device_ns = self.phase.name, self.number, self.device_ns
        return name, number, at_ns, host_ns, device_ns, flags, peak, allocated, reserved, parts_ns, tokens, counts.flops


class TentativeBoundary(NamedTuple):
    """Where a detected iteration ends, unless it turns out to go on."""

    end: Mark
    following: Timeline
    memory: Memory
    counted: bool  # the script had called `count` by then
