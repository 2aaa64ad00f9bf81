"""On Ascend, a thread of torch-npu launches the work that the job queues. An idle device may be waiting for either."""

from __future__ import annotations

from time import perf_counter_ns
from typing import Any

from rankprof.hooks.core.guard import guarded
from rankprof.hooks.core.patches import wrap_call
from rankprof.hooks.core.upstream import loaded
from rankprof.hooks.devices.ascend import Ascend
from rankprof.hooks.iterations.context import Context
from rankprof.hooks.timing.marks import Mark
from rankprof.hooks.timing.timeline import Timeline

_WAKING_NS = 500_000  # a launching thread that had nothing to do may take this long to record an event


class LaunchingThread:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._follow_restarts()
        context.recorder.on_device.append(self._follow_restarts)

    def _follow_restarts(self) -> None:
        """After a fault, a job may go on with new streams. The old ones would always seem idle."""

        @guarded
        def ended(*args: Any) -> None:
            if isinstance(device := self._context.recorder.device, Ascend):
                device.renew_handles()

        self._context.patches.wrap(loaded("torch_npu._C"), "_npu_restart_device", wrap_call(lambda *args: True, ended))

    def look(self, device: Ascend, stream: Any, timeline: Timeline, edge: Mark) -> tuple[bool | None, Mark | None]:
        """Whether the device waits for the job. If it waits for the launching thread, the last edge that it passed."""
        if not (is_idle := device.is_idle(stream)) or edge.is_passed():
            return is_idle, None
        tracker, next_ns = self._context.tracker, edge.host_ns
        timelines = [*(each.timeline for each in (*tracker.pending.copy(), *tracker.open)), timeline]
        for earlier in (one for each in reversed(timelines) for one in each.parts.edges[::-1]):
            if earlier.is_passed():
                return (True, None) if perf_counter_ns() - next_ns < _WAKING_NS else (False, earlier)
            next_ns = earlier.host_ns
        return True, None
