"""Counts DDP's reductions, so that ranks agree on each collective's place, and a hang shows who is behind.

The hook in the dispatcher is slow. So between samples it comes off, and the process group's own counter says how many
reductions a backward had. That counter also counts operations that we do not, so we trust it only while nothing else
uses the group.
"""

from __future__ import annotations

from threading import get_ident
from typing import Any

from rankprof.hooks.comms.dispatcher import Dispatcher, OperatorHook
from rankprof.hooks.comms.groups import KnownGroup
from rankprof.hooks.comms.transfers import Transfers

_OPERATOR = "allreduce_"


class Reductions:
    def __init__(self, transfers: Transfers, dispatcher: Dispatcher, hook: OperatorHook) -> None:
        self._transfers, self._tracker, self._dispatcher, self._hook = transfers, transfers.tracker, dispatcher, hook
        self.pinned = False  # the hook stays on
        self._group: KnownGroup | None = None
        self._hooked = False
        self._counter_agrees = False  # the counter and the hook have agreed over a backward

    def prepare(self, model: Any) -> bool:
        """Puts the hook on or takes it off, after a forward. Returns False if it is needed and cannot be had."""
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
            # The hook must not be removed while another thread may be inside it.
            self.pinned = bool(self._transfers.issuing_threads - {get_ident()})
            if not self.pinned:
                self._dispatcher.unhook(_OPERATOR)
                self._hooked = False
        return True

    def _hook_on(self) -> bool:
        self._hooked = self._dispatcher.hook(_OPERATOR, self._hook)
        self._transfers.dispatcher_is_hooked |= self._hooked
        return self._hooked

    def backward_begins(self) -> None:
        if self._group is not None and not self.pinned:
            self._group.start_baseline(self._interrupted)

    def backward_ends(self) -> None:
        if self._group is not None and self._group.baseline is not None:
            by_counter, by_hook = self._group.end_baseline(add=not self._hooked)
            if self._hooked and (by_counter or by_hook):
                self._counter_agrees = True
                self.pinned |= by_counter != by_hook

    def _interrupted(self) -> None:
        """The job uses the group during a backward, and backends differ in how they count its operations."""
        self.backward_ends()
        self.pinned = True
        self._hook_on()
