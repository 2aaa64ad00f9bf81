"""Counts DDP's reductions, so that ranks agree on each collective's place, and a hang shows who is behind.

The dispatcher's tap is slow. So between samples it comes off, and the process group's own counter says how many a
backward had. It also counts operations that we do not, so it is trusted only while nothing else uses the group.
"""

from __future__ import annotations

from threading import get_ident
from typing import Any

import torch.distributed as dist

from rankprof.hooks.comms.dispatcher import Dispatcher, Tap
from rankprof.hooks.comms.groups import KnownGroup
from rankprof.hooks.comms.transfers import Transfers
from rankprof.hooks.cruise import Cruise
from rankprof.hooks.guard import guarded_aside
from rankprof.hooks.patches import Patches, between
from rankprof.schema import BACKWARD

_OPERATOR = "allreduce_"


class Reductions:
    def __init__(
        self, transfers: Transfers, dispatcher: Dispatcher, tap: Tap, cruise: Cruise, patches: Patches
    ) -> None:
        self._transfers, self._loop, self._dispatcher, self._tap = transfers, transfers.loop, dispatcher, tap
        self._cruise = cruise
        self.pinned = False  # the tap stays on
        self.settled_on: int | None = None  # the group's id, while on the CPU its counter alone will do
        self._group: KnownGroup | None = None
        self._tapped = False
        self._counter_agrees = False  # with the tap, over a backward
        cruise.on_land.append(self._stop_lingering)
        patches.wrap(dist, "_verify_params_across_processes", between(self._used_from_cpp, lambda *_: None))

    def prepare(self, model: Any) -> bool:
        """Puts the tap on or takes it off, after a forward. False if it is needed and cannot be had."""
        loop, group = self._loop, self._transfers.groups.get(model.process_group)
        if self._group is None:
            self._group, self.pinned = group, not group.has_counter()
        # In a graph's capture, and in a rank that has joined, reductions come outside any backward that we see.
        if group is not self._group or model._join_config.enable or loop.recorder.device.capturing():
            self.pinned = True
        if loop.detail is not None or self.pinned or not self._counter_agrees:
            self.pinned |= not self._tap_on()
            return self._tapped
        if self._tapped:
            self._tap_off()
        if not (self._tapped or loop.recorder.device.asynchronous):
            self.settled_on = id(model.process_group)
        return True

    def _tap_on(self) -> bool:
        self.settled_on, self._tapped = None, self._dispatcher.tap(_OPERATOR, self._tap)
        self._transfers.dispatcher_is_tapped |= self._tapped
        return self._tapped

    def _tap_off(self) -> None:
        """It must not go while another thread may be in it."""
        threads = self._loop.threads
        self.pinned = any(each.has_issued and each is not threads.mine() for each in list(threads.states.values()))
        if not self.pinned:
            self._dispatcher.untap(_OPERATOR)
            self._tapped = False

    @guarded_aside
    def backward_begins(self) -> None:
        if self._group is not None and not self.pinned:
            self._stop_lingering()
            self._group.start_tally(self._interrupted)

    @guarded_aside
    def backward_ends(self) -> None:
        """Reading the counter is much of a cruise's cost. If only DDP uses the group, one tally lasts until landing."""
        group = self._group
        if group is not None and group.tally is not None:
            if group.was_idle and self.settled_on is not None and self._cruise.thread == get_ident():
                self._cruise.tally_lingers = True
            else:
                self._end_tally()

    def _end_tally(self) -> None:
        self._cruise.tally_lingers = False
        if self._group is not None and self._group.tally is not None:
            by_counter, by_tap = self._group.end_tally(add=not self._tapped)
            if self._tapped and (by_counter or by_tap):
                self._counter_agrees = True
                self.pinned |= by_counter != by_tap

    def _stop_lingering(self) -> None:
        if self._cruise.tally_lingers and self._cruise.turn.thread.part != BACKWARD:
            self._end_tally()
        self._cruise.tally_lingers = False

    @guarded_aside
    def _used_from_cpp(self, *args: Any, **kwargs: Any) -> None:
        self._stop_lingering()

    @guarded_aside
    def _interrupted(self) -> None:
        """The job uses the group during a tally, and backends differ in how they count its operations."""
        self._stop_lingering()
        if self._group is not None and self._group.tally is not None:
            self._end_tally()
            self.pinned = True
            self._tap_on()
