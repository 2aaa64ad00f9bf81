"""The thread that samples the training thread's stack. It is the only thread of ours that calls the device."""

from __future__ import annotations

import contextlib
import ctypes
import os
import platform
import random
import struct
import sys
import threading
import time
from time import perf_counter_ns
from typing import Any, Callable, NamedTuple

from rankprof.hooks.core.guard import guard, guarded_cleanup
from rankprof.hooks.core.patches import Patches, wrap_call
from rankprof.hooks.core.stacks import frame_reader, frames_of_thread, threads_of_autograd
from rankprof.hooks.core.upstream import loaded
from rankprof.hooks.devices.accelerator import Accelerator
from rankprof.hooks.devices.ascend import Ascend
from rankprof.hooks.devices.base import Device
from rankprof.hooks.iterations.context import Context
from rankprof.hooks.stacks.budget import Budget
from rankprof.hooks.stacks.causes import Causes
from rankprof.hooks.stacks.launching import LaunchingThread
from rankprof.hooks.stacks.switch_interval import SwitchInterval
from rankprof.hooks.timing.marks import Mark
from rankprof.hooks.timing.stack_samples import TakenSample
from rankprof.hooks.timing.timeline import Timeline
from rankprof.schema import BACKWARD, RECOMPUTE

_LOOK_EVERY_S = 0.2  # for an iteration that is overdue
_OVERDUE_SAVED, _OVERDUE_EVERY_NS = 20, 5 * 10**9  # so many overdue iterations are sampled, and then one in this time
_GROWTH = 200  # in an iteration that goes on and on, the period grows to this fraction of its age
_GROWTH_IF_OVERDUE = 10
_SOON_NS = 6_000_000  # the period outside any iteration, and the most by which a first period may have begun already
# The switch interval is short for this long before a sample. Until it is, we may wait for Python's lock for far longer
# than an interval: each time that the training thread lets go of the lock and takes it back, our timeout starts anew.
_SHORT_BEFORE_NS = 50_000_000
_MOST_LOOKS = 4  # in a row, before they are turned into samples
_SCHED_SETATTR = {"x86_64": 314, "aarch64": 274}  # the system call's number
_SLICE_NS = 100_000


def _ask_for_short_slices() -> None:
    """On a busy core, Linux would let the training thread run on until it blocks, and samples would lean to the calls
    that block. From 6.12 on, a thread that asks for short time slices is run as soon as it wakes.
    """
    number = _SCHED_SETATTR.get(platform.machine())
    if sys.platform == "linux" and number is not None and os.sched_getscheduler(0) == os.SCHED_OTHER:
        # Its size, the policy, flags, the niceness, a priority, and the slice.
        attributes = struct.pack("IIQiIQ16x", 48, os.SCHED_OTHER, 0, os.getpriority(os.PRIO_PROCESS, 0), 0, _SLICE_NS)
        ctypes.CDLL(None).syscall(number, 0, attributes, 0)


class _Look(NamedTuple):
    """What must be read at the moment of a sample."""

    fields: tuple[Any, ...]  # of the training thread's frames
    at_ns: int
    timelines: list[Timeline]  # that want the sample
    edges: list[Mark]  # at which the part that each is in began
    is_idle: bool | None  # for want of work from the job's threads
    starved_at: Mark | None
    cpu_ns: int | None
    loader_idle_share: float


class StackSampler:
    """Time is cut into periods, and each gets a sample at a random moment, so that no loop can keep in step with us."""

    def __init__(self, context: Context) -> None:
        self._tracker, self._causes = context.tracker, Causes(context.models)
        self._loaders, self._launching = context.loaders, LaunchingThread(context)
        self.switch_interval = SwitchInterval(context.patches)
        self._chance, self._budget = random.Random().random, Budget()
        self._thread: threading.Thread | None = None
        self._alarm = threading.Lock()  # released to wake the thread
        self._alarm.acquire()
        self._is_waiting, self._stopped = True, False
        self._woken_ns = self._overdue_ns = 0
        self._cpu_clock: int | None = None  # the training thread's
        self._prepared: Device | None = None
        self._asking = threading.Lock()  # held while the device is asked
        self._graph_captures = 0
        self._patches = Patches()
        context.patches.on_undo(self._patches.undo)
        self._follow_graph_captures()
        context.recorder.on_device.append(self._follow_graph_captures)
        context.tracker.on_sampling = self._wake
        context.tracker.on_move.append(self._follow_this_thread)
        context.tracker.on_begin.append(self._iteration_begins)

    # On the job's threads

    def _iteration_begins(self, iteration: object) -> None:
        """Threads that compete for Python's lock must be known before the first sample."""
        if self._thread is None:
            self.switch_interval.look_at_threads(threading.get_ident())
        self._follow_this_thread()

    def _follow_this_thread(self) -> None:
        if hasattr(time, "pthread_getcpuclockid"):
            self._cpu_clock = time.pthread_getcpuclockid(threading.get_ident())

    def _wake(self) -> None:
        if not self._is_waiting or self._stopped:
            return
        self._woken_ns = perf_counter_ns()
        self.switch_interval.shorten()
        if self._thread is None:
            self._thread = threading.Thread(target=self._run, name="rankprof-stacks", daemon=True)
            self._thread.start()
        self._ring_alarm()

    def _ring_alarm(self) -> None:
        with contextlib.suppress(RuntimeError):  # the lock is released already
            self._alarm.release()

    def forget_thread(self) -> None:
        self.switch_interval.restore()
        self._thread, self._is_waiting, self._asking, self._prepared = None, True, threading.Lock(), None

    def stop(self) -> None:
        self._stopped = True
        self._ring_alarm()
        if self._thread is not None:
            self._thread.join(0.5)

    def _follow_graph_captures(self) -> None:
        """A query from any thread spoils a capture."""

        def begins(*args: Any, **kwargs: Any) -> None:
            with contextlib.nullcontext() if guard.disabled else self._asking:
                self._graph_captures += 1

        def ended(*args: Any) -> None:
            self._graph_captures = max(0, self._graph_captures - 1)

        for graph in (loaded("torch.cuda", "CUDAGraph"), loaded("torch_npu.npu", "NPUGraph")):
            self._patches.wrap(graph, "capture_begin", wrap_call(begins))
            self._patches.wrap(graph, "capture_end", wrap_call(lambda *args, **kwargs: True, ended))

    # On the sampling thread

    @guarded_cleanup
    def _run(self) -> None:
        with contextlib.suppress(OSError):
            _ask_for_short_slices()
        while not (self._stopped or guard.disabled):
            overdue = None if self._tracker.sampled else self._overdue()
            if self._tracker.sampled or overdue is not None:
                self._is_waiting = False
                try:
                    self._sample_while_wanted(overdue)
                finally:
                    self.switch_interval.restore()
                self._is_waiting = True
            else:
                self.switch_interval.restore()
                self._alarm.acquire(timeout=_LOOK_EVERY_S)

    def _overdue(self) -> Timeline | None:
        """A rare pause would escape the chosen iterations, so the rest of an overdue iteration is sampled too."""
        timeline, innermost, now_ns = self._tracker.newest, self._tracker.open[-1:], perf_counter_ns()
        if timeline is None or not innermost or self._overdue_ns > now_ns:
            return None
        if not innermost[0].phase.sampler.is_overdue(now_ns - timeline.start.host_ns):
            return None
        self._overdue_ns = max(self._overdue_ns, now_ns - _OVERDUE_SAVED * _OVERDUE_EVERY_NS) + _OVERDUE_EVERY_NS
        return timeline

    def _wanted(self, overdue: Timeline | None) -> list[Timeline]:
        if self._stopped or guard.disabled:
            return []
        return self._tracker.sampled if overdue is None else [overdue] * (self._tracker.newest is overdue)

    def _period_ns(self, timeline: Timeline, is_overdue: bool) -> int:
        usual_ns = _SOON_NS
        for iteration in self._tracker.open[-1:]:
            sampler = iteration.phase.sampler
            usual_ns = max(
                sampler.stack_period_ns, self._budget.least_period_ns(sampler.stack_budget(iteration.number))
            )
        age_ns = perf_counter_ns() - timeline.start.host_ns
        return max(usual_ns, age_ns // (_GROWTH_IF_OVERDUE if is_overdue else _GROWTH))

    def _sample_while_wanted(self, overdue: Timeline | None) -> None:
        now_ns, cpu_ns, moment = perf_counter_ns(), self._cpu_ns(), self._chance()
        start_ns = self._woken_ns if overdue is None and now_ns - self._woken_ns < _SOON_NS else now_ns
        while wanted := self._wanted(overdue):
            own_cpu_ns = time.thread_time_ns()
            self.switch_interval.look_at_threads(wanted[-1].thread)
            period_ns, read_frames = self._period_ns(wanted[-1], overdue is not None), frame_reader(wanted[-1].thread)
            self._sleep_until(start_ns + int(moment * period_ns))
            looks = self._looks(read_frames, overdue, period_ns)
            self.switch_interval.relax()
            for look in looks:
                periods, moment = self._periods_passed(look.at_ns - start_ns, period_ns)
                running = None
                if look.cpu_ns is not None and cpu_ns is not None and look.cpu_ns >= cpu_ns:  # or the thread is another
                    running = (look.cpu_ns - cpu_ns) / (look.at_ns - now_ns)
                self._add_sample(look, periods, period_ns, running)
                start_ns, now_ns, cpu_ns = start_ns + periods * period_ns, look.at_ns, look.cpu_ns
            if looks:
                self._budget.note((time.thread_time_ns() - own_cpu_ns) // len(looks), looks[-1].is_idle, running)

    def _looks(
        self, read_frames: Callable[[], tuple[Any, ...]], overdue: Timeline | None, period_ns: int
    ) -> list[_Look]:
        """A look that follows a long call which held Python's lock stands for all of that call, so it comes before we
        can lose the lock again. Asking the device lets go of the lock, and another such call may run meanwhile.
        """
        looks: list[_Look] = []
        while not looks or (perf_counter_ns() - looks[-1].at_ns > 2 * period_ns and len(looks) < _MOST_LOOKS):
            fields = frames_of_thread(looks[-1].timelines[-1].thread) if looks else read_frames()
            at_ns, wanted = perf_counter_ns(), self._wanted(overdue)
            if not wanted:
                break
            edges, cpu_ns = [each.parts.edges[-1] for each in wanted], self._cpu_ns()
            is_idle, starved_at = self._ask_device(wanted[-1], edges[-1])
            loader_idle_share = self._loaders.idle_share(self.switch_interval.other_threads)
            looks.append(_Look(fields, at_ns, wanted, edges, is_idle, starved_at, cpu_ns, loader_idle_share))
        return looks

    def _add_sample(self, look: _Look, periods: int, period_ns: int, running_share: float | None) -> None:
        fields, part, ns = look.fields, look.edges[-1].part, periods * period_ns
        used_ns = None if running_share is None else round(min(running_share, 1) * ns)
        if part in (BACKWARD, RECOMPUTE) and look.timelines[-1].device.asynchronous:
            fields, used_ns = sum(map(frames_of_thread, threads_of_autograd()[:1]), ()) + fields, None
        stack, cause, _ = self._causes.describe(fields, part, is_late=periods > 1)
        for timeline, edge in zip(look.timelines, look.edges):
            seen = look.is_idle, used_ns, look.loader_idle_share, look.starved_at
            timeline.samples.append(TakenSample(look.at_ns, ns, periods > 1, edge, stack, cause, *seen))

    def _periods_passed(self, elapsed_ns: int, period_ns: int) -> tuple[int, float]:
        """A sample stands for each period whose moment has passed. The next one's moment is a share of the period."""
        (periods, rest_ns), moment = divmod(elapsed_ns, period_ns), self._chance()
        if periods > 0 and moment * period_ns > rest_ns:
            return periods, moment
        return max(periods, 0) + 1, self._chance()

    def _sleep_until(self, due_ns: int) -> None:
        if due_ns - perf_counter_ns() > 2 * _SHORT_BEFORE_NS:
            self.switch_interval.restore()
            self._sleep(due_ns - _SHORT_BEFORE_NS)
        self.switch_interval.shorten()
        self._sleep(due_ns)

    def _sleep(self, until_ns: int) -> None:
        while not self._stopped and (left_ns := until_ns - perf_counter_ns()) > 0:
            self._alarm.acquire(timeout=left_ns / 1e9)

    def _cpu_ns(self) -> int | None:
        with contextlib.suppress(OSError):  # the thread has ended
            return None if self._cpu_clock is None else time.clock_gettime_ns(self._cpu_clock)
        return None

    def _ask_device(self, timeline: Timeline, edge: Mark) -> tuple[bool | None, Mark | None]:
        """Whether it is idle for want of work from the job; or else the edge at which a launching thread leaves it."""
        device, number = timeline.device, timeline.start.stream if edge.stream is None else edge.stream
        if not isinstance(device, Accelerator) or device.companions or number is None:
            return None, None
        with self._asking, contextlib.suppress(RuntimeError):  # the job will meet its device's error itself
            if self._graph_captures or self._tracker.waits_for_a_thread:
                return None, None
            if self._prepared is not device:
                device.prepare_thread()
                self._prepared = device
            stream = device.numbered_stream(number)[0]
            if isinstance(device, Ascend):
                return self._launching.look(device, stream, timeline, edge)
            return device.is_idle(stream), None
        return None, None
