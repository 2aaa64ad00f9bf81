"""Explains the peak: where it came, and what the memory held. Running out of memory gets the same snapshot.

The peak is charged to the interval in which the counter last rose. Reading the counter costs tens of microseconds, so
it is read at parts' and modules' edges only in iterations that have detail, or that follow a rise. Explaining a peak
takes milliseconds, so one that only creeps up, as in a job that keeps its losses, is not explained anew.
"""

from __future__ import annotations

import re
import weakref
from typing import Any, Callable

from rankprof.hooks.core.errors import JobErrors, identity
from rankprof.hooks.core.guard import guarded
from rankprof.hooks.core.models import Models
from rankprof.hooks.core.optimizers import Optimizers
from rankprof.hooks.devices.base import Device, Memory
from rankprof.hooks.iterations.allocations import Allocations
from rankprof.hooks.iterations.gradients import Gradients
from rankprof.hooks.iterations.memory_breakdown import Copies, MemoryBreakdown, find_copies, measure_breakdown
from rankprof.hooks.iterations.tracker import IterationTracker
from rankprof.hooks.timing.iteration import OpenIteration
from rankprof.hooks.timing.sampling import EARLY_ITERATIONS
from rankprof.hooks.timing.timeline import in_backward
from rankprof.schema import BACKWARD, DECODE, GENERATION, INFERENCE, RETRIED, SPAN, TRAIN, MemorySnapshot

_WRITE_EVERY_NS = 10**9
_CREEP = 0.002  # of the memory
_MOST_BACKWARDS = 8  # in an iteration, that each have a breakdown of their own
_MAX_FAILURES_WRITTEN = 20
_UNITS = {"bytes": 0, "KiB": 10, "MiB": 20, "GiB": 30}
_REQUEST = re.compile(r"[Tt]ried to allocate ([\d.]+) (bytes|KiB|MiB|GiB)")

# An allocator's observer cannot be removed, so one is attached for the life of the process.
_observed: set[type] = set()
_listening: weakref.WeakSet[Peaks] = weakref.WeakSet()


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    # Older torch-npu builds, NCCL and torch's CPU allocator raise a plain RuntimeError.
    phrases = ("out of memory", "can't allocate memory")
    return isinstance(error, RuntimeError) and any(phrase in str(error) for phrase in phrases)


def _on_failed_request(index: int, request_bytes: int, *_: int) -> None:
    for peaks in list(_listening):
        peaks.request_failed(request_bytes, index)


class Peaks:
    def __init__(self, tracker: IterationTracker, models: Models, optimizers: Optimizers, errors: JobErrors) -> None:
        self._tracker, self._recorder, self._models, self._optimizers = tracker, tracker.recorder, models, optimizers
        self.gradients = Gradients(tracker)
        self.backward_module: str | None = None  # the innermost module whose backward is running
        self.following = False  # the counter is read at the edges of this iteration's parts and modules
        # Each is from the start of an iteration or of its nth backward, with the bytes allocated at that start.
        self._breakdowns: dict[int, tuple[int, MemoryBreakdown]] = {}
        self._backwards = self._start_bytes = 0  # of this iteration
        self._peak_bytes = self._explained_bytes = 0
        self._snapshot: MemorySnapshot | None = None
        self._written: MemorySnapshot | None = None
        self._incomplete = self._rose = False
        self._before_backward: tuple[int, MemoryBreakdown] | None = None
        self._resting_bytes = 0  # allocated between iterations, beyond what the breakdown counts
        self._mapped_at_rest = self._mapped_at_peak = 0
        self._peak_is_moving, self._cached_at_rest, self._cached_before_backward = False, 0, 0
        self._written_ns = -_WRITE_EVERY_NS
        self._copies: Copies | None = None  # None until we have searched for them
        self.on_failure: list[Callable[[], None]] = []  # they run before a failed request is written
        self._failures = 0
        self._allocations = Allocations(self._recorder)
        self._retries: int | None = None  # the allocator's count at the last iteration's end
        self.failure: MemorySnapshot | None = None
        self._last_error: object = None
        self._unclaimed = False  # the observer saw a failure whose exception we have yet to meet
        self._recorder.on_device.append(self._device_found)
        tracker.on_begin.append(self._iteration_begins)
        tracker.on_end.append(self._iteration_ended)
        errors.observers.append(self._saw_error)

    def _device_found(self) -> None:
        device = self._recorder.device
        self._peak_bytes = self._resting_bytes = 0
        self._snapshot = None
        _listening.add(self)
        if type(device) not in _observed and device.observe_failed_requests(_on_failed_request):
            _observed.add(type(device))

    # Following the counter

    def _iteration_begins(self, iteration: OpenIteration) -> None:
        # On the CPU a reading is slow, and cannot say how much memory a module keeps.
        on_device = self._recorder.device.asynchronous
        self.following = self._rose or (iteration.detailed and (on_device or iteration.number < EARLY_ITERATIONS))
        # Asking the C allocator what it has cached can take milliseconds, so we ask only while the peak is moving.
        self._peak_is_moving = self._rose or iteration.number < 2
        self._rose, self._backwards = False, 0
        self.backward_module = self._last_error = None
        if iteration.number == 1 and iteration.phase.name == TRAIN:
            self._search_for_copies()
        if self.following and not self._tracker.open:
            if self._peak_is_moving:
                self._cached_at_rest = self._device.cached_bytes()
            reading = self._recorder.memory.read(self._recorder.device, fresh=True)
            self._start_bytes = reading.allocated_bytes or 0
            breakdown = self._usual_breakdown()
            beyond_bytes = self._start_bytes - sum(breakdown)
            # It is negative while weights that are mapped from a file have yet to be read. They are counted already.
            self._resting_bytes, self._mapped_at_rest = (
                max(0, beyond_bytes),
                reading.mapped_bytes - min(0, beyond_bytes),
            )
            if self._note(reading, None, None, None):  # the peak came before the first iteration, or between two
                self._complete(breakdown)

    def calls_taken_back(self) -> None:
        """A peak in a model's calls before training stays the peak, but those calls are no iterations after all."""
        if self._snapshot is not None and self._snapshot.phase == INFERENCE and self._recorder.header is None:
            self._snapshot = self._snapshot._replace(phase=None, iteration=None)

    def _search_for_copies(self) -> None:
        if self._copies is not None:
            return
        without_bytes = self._breakdown().parameter_bytes
        self._copies = find_copies(self._models, self._optimizers, self.gradients, self._device.label)
        self._breakdowns.clear()
        # Until now they were counted as other memory.
        moved_bytes = min(self._resting_bytes, self._breakdown().parameter_bytes - without_bytes)
        self._resting_bytes -= moved_bytes
        if (old := self._snapshot) is not None and old.parameter_bytes and (old.other_bytes or 0) >= moved_bytes > 0:
            other_bytes = (old.other_bytes or 0) - moved_bytes
            self._snapshot = old._replace(parameter_bytes=old.parameter_bytes + moved_bytes, other_bytes=other_bytes)

    def at_module_edge(self) -> int | None:
        """Call this before a module opens or closes. Returns the allocated bytes, where an allocator counts them."""
        timeline = self._tracker.newest
        if not self.following or timeline is None or not timeline.reaches_device():
            return None
        if timeline.part in (DECODE, GENERATION) and not self._peak_is_moving:  # or it is read twice for each token
            return None
        reading = self._read_at_edge(timeline.part)
        return reading.allocated_bytes if self._recorder.device.asynchronous else None

    def leave_part(self, part: str, following: str) -> None:
        """Call this only while `following`."""
        if not (innermost := self._tracker.open[-1:]):
            return
        reading = self._read_at_edge(part)
        self._allocations.part_ended(innermost[0], part, reading.allocations)
        allocated_bytes, before = reading.allocated_bytes or 0, self._before_backward
        if self._incomplete:
            # Gradients grow all through a backward. The peak is nearer to whichever end of it held more.
            self._complete(before[1] if before is not None and before[0] > allocated_bytes else None)
        if following == BACKWARD and before is None:
            self._backwards = min(self._backwards + 1, _MOST_BACKWARDS)
            self._before_backward = allocated_bytes, self._usual_breakdown()
            if self._peak_is_moving:
                self._cached_before_backward = self._device.cached_bytes()
        elif part == BACKWARD and not in_backward():
            self._before_backward = None

    def _read_at_edge(self, part: str) -> Memory:
        reading = self._recorder.memory.read(self._recorder.device, fresh=True)
        for iteration in self._tracker.open[-1:]:  # another thread's backward may come between two iterations
            self._note(reading, iteration, part, self._module())
        return reading

    def _iteration_ended(self, iteration: OpenIteration) -> None:
        reading = iteration.memory
        if self.following:
            self._allocations.iteration_ended(iteration)
        self._allocations.so_far = reading.allocations
        if reading.retries != self._retries:
            iteration.flags |= RETRIED * (self._retries is not None)
            self._retries = reading.retries
        self._note(reading, iteration, iteration.timeline.part if self.following else None, None)
        if self._incomplete:
            self._complete(None)
        self._before_backward = None
        if self._recorder.now_ns() - self._written_ns >= _WRITE_EVERY_NS:
            self._write(reading)

    def _module(self) -> str | None:
        scopes = self._tracker.threads.mine().scopes
        return next((scope.name for scope in reversed(scopes) if scope.kind != SPAN), self.backward_module)

    @property
    def _device(self) -> Device:
        """The device whose peak is highest."""
        return self._recorder.memory.highest or self._recorder.device

    def _breakdown(self, device: Device | None = None) -> MemoryBreakdown:
        return measure_breakdown(
            self._models, self._optimizers, self.gradients, self._copies or [], (device or self._device).label, set()
        )

    def _usual_breakdown(self) -> MemoryBreakdown:
        """It visits every parameter, so it is kept while iterations start with about as much in the allocator."""
        known = self._breakdowns.get(self._backwards) if self._recorder.device.asynchronous else None
        if known is None or abs(self._start_bytes - known[0]) > (0 if self._peak_is_moving else _CREEP * known[0]):
            known = self._breakdowns[self._backwards] = self._start_bytes, self._breakdown()
        return known[1]

    def _creeps(self, peak_bytes: int, iteration: OpenIteration | None) -> bool:
        """Whether a rise is too small to move the peak. If so, it counts as other memory."""
        old, rise_bytes = self._snapshot, peak_bytes - self._peak_bytes
        if rise_bytes >= _CREEP * self._peak_bytes:
            return False
        if not self._recorder.device.asynchronous:  # resident memory creeps up by pages
            return True
        is_stale = peak_bytes >= (1 + _CREEP) * self._explained_bytes
        if old is None or old.part is None or (self.following and (self._rose or is_stale)):
            return False
        self._rose |= is_stale
        other_bytes, number = (old.other_bytes or 0) + rise_bytes, old.iteration
        if iteration is not None and iteration.phase.name == old.phase:
            number = iteration.number
        self._snapshot = old._replace(iteration=number, allocated_bytes=peak_bytes, other_bytes=other_bytes)
        return True

    def _note(self, reading: Memory, iteration: OpenIteration | None, part: str | None, module: str | None) -> bool:
        peak_bytes = reading.peak_bytes
        if peak_bytes is None or peak_bytes <= self._peak_bytes:
            return False
        creeps, self._peak_bytes = self._creeps(peak_bytes, iteration), peak_bytes
        if creeps:
            return False
        self._explained_bytes, self._mapped_at_peak = peak_bytes, reading.mapped_bytes
        self._snapshot = _snapshot_at(iteration, part, module, peak_bytes, reading)
        self._incomplete = self._rose = True
        return True

    def _complete(self, breakdown: MemoryBreakdown | None) -> None:
        assert self._snapshot is not None
        self._snapshot = self._divided(self._snapshot, breakdown or self._breakdown(), self._mapped_at_peak)
        self._incomplete = False

    def _divided(self, snapshot: MemorySnapshot, breakdown: MemoryBreakdown, mapped_bytes: int) -> MemorySnapshot:
        if self.gradients.were_unreadable:  # another thread trains too, and its share of the rest is not known
            return snapshot
        rest = max(0, (snapshot.allocated_bytes or 0) - sum(breakdown))
        # Activations reuse memory that the allocator had cached, and by the end of backward it is cached again.
        cached_bytes = self._cached_before_backward if snapshot.part == BACKWARD else self._device.cached_bytes()
        reused_bytes = min(self._resting_bytes, max(0, self._cached_at_rest - cached_bytes))
        read_in_bytes = max(0, mapped_bytes - self._mapped_at_rest)  # weights, code or data, and no activations
        other = (
            min(rest, self._resting_bytes - reused_bytes + read_in_bytes) if snapshot.iteration is not None else rest
        )
        return snapshot._replace(**breakdown._asdict(), activation_bytes=rest - other, other_bytes=other)

    def _write(self, reading: Memory) -> None:
        recorder = self._recorder
        self._written_ns = recorder.now_ns()
        recorder.set_fact("allocator_retries", reading.retries)
        if self._snapshot is not None and self._snapshot is not self._written:
            self._snapshot = self._written = self._with_device(self._snapshot)
            recorder.set_fact("peak", self._snapshot._asdict())

    def _with_device(self, snapshot: MemorySnapshot, device: Device | None = None) -> MemorySnapshot:
        used_bytes, total_bytes = (device or self._device).whole_memory()
        return snapshot._replace(device_used_bytes=used_bytes, device_total_bytes=total_bytes)

    def close(self, reading: Memory | None) -> None:
        _listening.discard(self)
        if reading is not None:
            self._note(reading, None, None, None)
        if self._incomplete:
            self._complete(None)
        self._write(reading or self._recorder.memory.read(self._recorder.device))
        self._write_failure()

    # Running out of memory

    def _saw_error(self, error: BaseException) -> None:
        """Handles the failed allocations that no observer reports: on the CPU, in NCCL, and in older torch-npu."""
        if not is_out_of_memory(error) or identity(error) == self._last_error:
            return
        self._last_error = identity(error)
        if not self._unclaimed:
            self._recorder.find_device()
            asked = _REQUEST.search(str(error))
            self.request_failed(round(float(asked[1]) * 2 ** _UNITS[asked[2]]) if asked else None)
        self._unclaimed = False

    @guarded
    def request_failed(self, request_bytes: int | None, index: int | None = None) -> None:
        tracker, recorder = self._tracker, self._recorder
        self._unclaimed = True
        self._search_for_copies()
        reading = recorder.memory.read(recorder.device, fresh=True)
        holding = recorder.device, *recorder.memory.others
        device = next((each for each in holding if each.indices[:1] == (index,)), self._device)
        reading = reading if device is self._device else device.memory()
        iteration = tracker.open[-1] if tracker.open else None
        part = None if iteration is None else tracker.threads.mine().part
        snapshot = _snapshot_at(iteration, part, self._module(), reading.allocated_bytes, reading)
        snapshot = self._with_device(self._divided(snapshot, self._breakdown(device), reading.mapped_bytes), device)
        self.failure = snapshot._replace(iteration=tracker.current_number, request_bytes=request_bytes)
        self._failures += 1
        if self._failures <= _MAX_FAILURES_WRITTEN and (iteration is not None or recorder.header is not None):
            recorder.open()
            for action in self.on_failure:
                action()
            self._write_failure()
            recorder.flush()  # the launcher may kill this rank as soon as another has failed

    def _write_failure(self) -> None:
        if self.failure is not None:
            fact: dict[str, Any] = {**self.failure._asdict(), "count": self._failures}
            self._recorder.set_fact("out_of_memory", fact)


def _snapshot_at(
    iteration: OpenIteration | None, part: str | None, module: str | None, size: int | None, reading: Memory
) -> MemorySnapshot:
    phase, number = (None, None) if iteration is None else (iteration.phase.name, iteration.number)
    return MemorySnapshot(phase, number, part, module, size, reading.reserved_bytes)
