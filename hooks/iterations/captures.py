"""Brackets chosen iterations for the vendor's profiler, as a variable or a request in the run's folder asks."""

from __future__ import annotations

import collections
import math
import os
import time
from pathlib import Path
from typing import Any, Callable

from rankprof.files import replace
from rankprof.hooks.core.guard import guarded, guarded_cleanup
from rankprof.hooks.core.patches import Patches, wrap_call
from rankprof.hooks.core.upstream import CAPTURES, has, losses
from rankprof.hooks.devices.ranges import Range, capture_ranges
from rankprof.hooks.devices.vendor_profilers import (
    VendorProfiler,
    job_is_profiling,
    starts_of_other_profilers,
    vendor_profiler_for,
)
from rankprof.hooks.iterations.slowdown import SlowdownWatch
from rankprof.hooks.iterations.tracker import IterationTracker
from rankprof.hooks.timing.iteration import OpenIteration
from rankprof.redaction import own_secrets, redact_message
from rankprof.schema import CAPTURE_FOLDER, CAPTURE_REQUEST, TRAIN, Capture, Request, parse_request
from rankprof.settings import AUTO_CAPTURE
from rankprof.text import say

_MAX_REQUEST_BYTES = 1 << 23
_MOST_KEPT = 1000
_AUTO_ITERATIONS = 3
_AUTO_LEAD_NS = 2.7e9  # for the request to be written and to reach the peer, so that both start together
_AUTO_CLAIM = "capture-auto"  # the rank that makes this file asks for the run's one automatic capture


def _ask(request: Request, folder: Path) -> None:
    """Writes the request as the command would, unless another rank has asked."""
    try:
        (folder / _AUTO_CLAIM).touch(exist_ok=False)
        replace(folder / CAPTURE_REQUEST, [request.encode()])
    except FileExistsError:
        return
    except OSError as error:
        say(f"no capture of the slowdown, as {folder} cannot be written: {error.strerror}")
        return
    whose, last = " and ".join(f"rank {rank}" for rank in request.ranks), request.first + request.iterations - 1
    say(f"iterations have turned slower, so {whose} will capture iterations {request.first}-{last}")


class Captures:
    def __init__(self, tracker: IterationTracker, patches: Patches) -> None:
        self._recorder, self._phases, self._patches = tracker.recorder, tracker.phases.by_name, patches
        recorder = tracker.recorder
        self.requests: collections.deque[Request] = collections.deque()
        self._captures: list[Capture] = []
        self._profiler: VendorProfiler | None = None
        self._request_seen: tuple[int, int] | None = None
        self.disturbed: list[range] = []  # iterations that a capture on any rank was asked to cover, or borders
        self._to_ask: Request | None = None  # for the writer's thread, as the job must not wait for the disk
        self._iteration_range = Range()
        self._watches: dict[str, SlowdownWatch] | None = {} if recorder.settings.capture == AUTO_CAPTURE else None
        if wanted := recorder.settings.capture:
            self.requests.append(Request(0, wanted[0], wanted[1] - wanted[0] + 1, ()))
            self._expect(self.requests[0])
        recorder.periodic.append(self._poll)
        tracker.on_begin.append(self._iteration_begins)

    def _expect(self, request: Request) -> None:
        self.disturbed = [
            *self.disturbed[-_MOST_KEPT:],
            range(request.first - 1, request.first + request.iterations + 1),
        ]

    def _poll(self, folder: Path) -> None:
        """Looks for a new request. It runs on the writer's thread."""
        if (own := self._to_ask) is not None:
            self._to_ask = None
            _ask(own, folder)
        path = f"{folder}/{CAPTURE_REQUEST}"
        if not os.access(path, os.F_OK):
            return
        try:
            # Whatever is there, opening it must not block.
            with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
                status = os.fstat(file.fileno())
                if (status.st_ino, status.st_mtime_ns) == self._request_seen:
                    return
                self._request_seen = status.st_ino, status.st_mtime_ns
                request = parse_request(file.read(_MAX_REQUEST_BYTES) or b"")
        except OSError:
            return
        header = self._recorder.header
        if request is None:
            say(f"ignoring {path}, which is not a list of numbers from rankprof capture")
            return
        self._expect(request)
        if header is not None and (not request.ranks or header.rank in request.ranks):
            self.requests.append(request)

    def _iteration_begins(self, iteration: OpenIteration) -> None:
        """Once the job has had a training iteration, a request's numbers count only those."""
        if not self.requests and self._profiler is None and self._watches is None:
            return
        phase, number = iteration.phase.name, iteration.number
        if (TRAIN in self._phases and phase != TRAIN) or self._recorder.device.capturing():
            return
        if self._watches is not None:
            self._watch(iteration, self._watches)
        if self._profiler is not None:
            running = self._captures[-1]
            if phase != running.phase:
                return
            if number <= running.last:
                self._mark(phase, number)
                return
            self.stop()
        # The request from the variable may be far ahead, and must not hold up a later one.
        due = next((request for request in list(self.requests) if request.first <= number), None)
        if due is not None:
            self.requests.remove(due)
            self._recorder.open()  # a trace needs the run's folder
            self._start(due, phase, number)

    def _mark(self, phase: str, number: int) -> None:
        self._iteration_range.end()
        self._iteration_range = capture_ranges.start(f"{phase}_iter_{number}", self._recorder.settings.markers)

    def _watch(self, iteration: OpenIteration, watches: dict[str, SlowdownWatch]) -> None:
        """Asks for a capture of this rank and its neighbour, once a slowdown has lasted."""
        header, phase = self._recorder.header, iteration.phase
        if header is None:
            return
        watch = watches.get(phase.name) or watches.setdefault(phase.name, SlowdownWatch(phase))
        if not watch.should_ask(header.rank, self.disturbed):
            return
        self._watches = None
        # A neighbour is the likeliest to share the host, and so the folder, and to do the same work.
        peer = header.rank ^ 1 if header.rank ^ 1 < header.world_size else max(0, header.rank - 1)
        first = iteration.number + 1 + math.ceil(_AUTO_LEAD_NS / watch.pace_ns)
        self._to_ask = Request(time.time_ns() // 1000, first, _AUTO_ITERATIONS, tuple(sorted({header.rank, peer})))

    def _start(self, request: Request, phase: str, number: int) -> None:
        capture = Capture(request.id, phase, number, number + request.iterations - 1)
        self._recorder.memory.capture_begins()
        if not has(CAPTURES) or job_is_profiling():
            self._recorder.memory.capture_ended()
            self._note(capture._replace(refusal=losses().get(CAPTURES, "the job is profiling itself")))
            return
        profiler = vendor_profiler_for(self._recorder.device)
        self._note(capture._replace(tool=profiler.name))
        extras = *request.extras, *self._recorder.settings.capture_with
        if not self._attempt(lambda: profiler.start(self._path(), extras)):
            self._recorder.memory.capture_ended()
        else:
            self._profiler = profiler
            capture_ranges.begin(self._recorder.device if profiler.path is None else None, profiler.hides_annotations)
            self._mark(phase, number)
            if number < 2:  # the job's own peak is still rising, and could not be told from the profiler's
                self._recorder.memory.lose_to_capture()
            for owner, name in starts_of_other_profilers():
                self._patches.wrap(owner, name, wrap_call(self._yield_to_job))

    @guarded
    def _yield_to_job(self, *args: Any, **kwargs: Any) -> None:
        """A second profiler would raise, or spoil the first."""
        if self._profiler is not None:
            self.stop()
            say("the capture ends early, as the job is starting a profiler of its own")

    def _path(self) -> Path:
        writer, header, capture = self._recorder.writer, self._recorder.header, self._captures[-1]
        if writer is not None and writer.folder is None:
            self._recorder.flush()
        if writer is None or writer.folder is None or header is None:
            raise OSError("the run has no folder")
        return writer.folder / CAPTURE_FOLDER / f"rank-{header.rank:05d}-from-{capture.first}"

    @guarded_cleanup
    def stop(self) -> None:
        profiler, self._profiler = self._profiler, None
        if profiler is not None:
            capture_ranges.finish()
        if profiler is not None and self._attempt(profiler.stop):
            path = None if profiler.path is None else f"{CAPTURE_FOLDER}/{profiler.path.name}"
            self._note(self._captures.pop()._replace(done=True, path=path))
        self._recorder.memory.capture_ended()

    def disown(self) -> None:
        capture_ranges.forget()
        self._profiler = None

    def _attempt(self, action: Callable[[], None]) -> bool:
        try:
            action()
        except (OSError, RuntimeError, AssertionError) as error:
            refusal = redact_message(f"{type(error).__name__}: {error}", own_secrets())
            self._note(self._captures.pop()._replace(refusal=refusal[:300]))
            return False
        return True

    def _note(self, capture: Capture) -> None:
        if capture.refusal is not None:
            say(f"no capture from iteration {capture.first}: {capture.refusal}")
        self._captures = [*self._captures[-_MOST_KEPT:], capture]
        self._recorder.set_fact("captures", [each._asdict() for each in self._captures])
