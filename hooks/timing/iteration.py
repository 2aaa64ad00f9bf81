"""What is kept about a phase, and about one iteration until it is written."""

from __future__ import annotations

from rankprof.hooks.devices.base import Memory
from rankprof.hooks.devices.ranges import Range
from rankprof.hooks.timing.counts import Counts
from rankprof.hooks.timing.marks import Mark
from rankprof.hooks.timing.sampling import Sampler
from rankprof.hooks.timing.timeline import Timeline
from rankprof.schema import TOKENS_SEEN, Detail, Summary


class Phase:
    def __init__(self, name: str, warmup: int, in_background: bool) -> None:
        self.name = name
        self.in_background = in_background  # its iterations run on a thread beside the training thread
        self.count = 0
        self.is_discarded = False  # none of its iterations is to be written
        self.loads_data = False  # until a batch has been fetched in it, its data time is unknown
        self.calls_overlap = False  # in inference, a call was left out because another thread's was running
        self.sampler = Sampler(warmup)
        self.latest: Summary | None = None  # the last iteration that the device has finished
        self.latest_detail: Detail | None = None


class OpenIteration:
    timeline: Timeline  # it is set last, so that the time does not include our own preparation
    memory = Memory(None, None, None)
    device_ns: int | None = None
    vendor_range: Range | None = None
    depths = 0, 0  # how many scopes and quick spans were open as it began
    detailed = detected = uses_barrier = False
    has_trained = False  # it has had a forward with gradients, or a backward
    has_updated = False  # it has had an optimizer's step
    on_wrong_device = False  # its events were not recorded on the device that did the work

    def __init__(self, owner: object, phase: Phase, flags: int) -> None:
        self.owner, self.phase, self.flags, self.number = owner, phase, flags, phase.count
        self.counts = Counts()

    def summary(self, at_ns: int, host_ns: int, parts_ns: tuple[int, ...] | None) -> Summary:
        """The fields of an `Iteration`, as a plain tuple."""
        counts, tokens = self.counts, self.counts.tokens
        flags = self.flags if tokens is None or counts.given_tokens is not None else self.flags | TOKENS_SEEN
        times = self.phase.name, self.number, at_ns, host_ns, self.device_ns, flags
        return *times, *self.memory[:3], parts_ns, tokens, *counts.after_tokens()


class TentativeBoundary:
    """Where a detected iteration ends, unless the job turns out to go on with it."""

    def __init__(self, end: Mark, following: Timeline, memory: Memory, step_is_due: bool, counted: bool) -> None:
        self.end, self.memory = end, memory
        self.counted = counted  # the script had called `count` by then
        self.following, self.counts = following, Counts()  # these two collect what comes after the boundary
        self.step_is_due = step_is_due  # another optimizer is expected to step in the same iteration
        self.work_followed = False  # while that step was expected
