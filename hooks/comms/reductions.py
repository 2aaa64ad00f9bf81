"""Counts DDP's reductions, so that ranks agree on each collective's place, and a hang shows who is behind.

The dispatcher's tap is slow. So between samples it comes off, and the process group's own counter says how many a
backward had. It also counts operations that we do not, so it is trusted only while nothing else uses the group.
"""

from __future__ import annotations

from threading import get_ident
from typing import Any

import torch.distributed as dist

from rankprof.hooks.comms.dispatcher import Dispatcher, OperatorHook
from rankprof.hooks.comms.groups import KnownGroup
from rankprof.hooks.comms.transfers import Transfers
from rankprof.hooks.cruise import Cruise
from rankprof.hooks.core.guard import guarded
from rankprof.hooks.core.patches import Patches, wrap_call
from rankprof.schema import BACKWARD

_OPERATOR = "allreduce_"


class Reductions:
    def __init__(
        self, transfers: Transfers, dispatcher: Dispatcher, hook: OperatorHook, cruise: Cruise, patches: Patches
    ) -> None:
        self._transfers, self._tracker, self._dispatcher, self._hook = transfers, transfers.tracker, dispatcher, hook
        self._cruise = cruise
        self.pinned = False  # the tap stays on
        self.settled_on: int | None = None  # the group's id, while on the CPU its counter alone will do
        self._group: KnownGroup | None = None
        self._hooked = False
        self._counter_agrees = False  # with the tap, over a backward
        cruise.on_land.append(self._stop_lingering)
        patches.wrap(dist, "_verify_params_across_processes", wrap_call(self._used_from_cpp, lambda *_: None))

    def prepare(self, model: Any) -> bool:
        """Puts the tap on or takes it off, after a forward. False if it is needed and cannot be had."""
        tracker, group = self._tracker, self._transfers.groups.get(model.process_group)
        if self._group is None:
            self._group, self.pinned = group, not group.has_counter()
        # In a graph's capture, and in a rank that has joined, reductions come outside any backward that we see.
        if group is not self._group or model._join_config.enable or tracker.recorder.device.capturing():
            self.pinned = True
        if tracker.detail is not None or self.pinned or not self._counter_agrees:
            self.pinned |= not self._hook_on()
            return self._hooked
        if self._hooked:
            self._hook_off()
        if not (self._hooked or tracker.recorder.device.asynchronous):
            self.settled_on = id(model.process_group)
        return True

    def _hook_on(self) -> bool:
        self.settled_on, self._hooked = None, self._dispatcher.hook(_OPERATOR, self._hook)
        self._transfers.dispatcher_is_hooked |= self._hooked
        return self._hooked

    def _hook_off(self) -> None:
        """It must not go while another thread may be in it."""
        threads = self._tracker.threads
        self.pinned = any(each.has_issued and each is not threads.mine() for each in list(threads.states.values()))
        if not self.pinned:
            self._dispatcher.unhook(_OPERATOR)
            self._hooked = False

    @guarded
    def backward_begins(self) -> None:
        if self._group is not None and not self.pinned:
            self._stop_lingering()
            self._group.start_baseline(self._interrupted)

    @guarded
    def backward_ends(self) -> None:
        """Reading the counter is much of a cruise's cost. If only DDP uses the group, one tally lasts until landing."""
        group = self._group
        if group is not None and group.baseline is not None:
            if group.was_idle and self.settled_on is not None and self._cruise.thread == get_ident():
                self._cruise.tally_lingers = True
            else:
                self._end_baseline()

    def _end_baseline(self) -> None:
        self._cruise.tally_lingers = False
        if self._group is not None and self._group.baseline is not None:
            by_counter, by_hook = self._group.end_baseline(add=not self._hooked)
            if self._hooked and (by_counter or by_hook):
                self._counter_agrees = True
                self.pinned |= by_counter != by_hook

    def _stop_lingering(self) -> None:
        if self._cruise.tally_lingers and self._cruise.iteration.thread.part != BACKWARD:
            self._end_baseline()
        self._cruise.tally_lingers = False

    @guarded
    def _used_from_cpp(self, *args: Any, **kwargs: Any) -> None:
        self._stop_lingering()

    @guarded
    def _interrupted(self) -> None:
        """The job uses the group during a tally, and backends differ in how they count its operations."""
        self._stop_lingering()
        if self._group is not None and self._group.baseline is not None:
            self._end_baseline()
            self.pinned = True
            self._hook_on()
