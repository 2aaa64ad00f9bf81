"""Barrier mode. Ranks meet through the job's store, with a timeout, since a peer may never come."""

from __future__ import annotations

import contextlib
import time

from rankprof.hooks.record.recorder import Recorder
from rankprof.text import say

MIN_TIMEOUT_S = 15.0
# Added to the counters by a rank that will not come again.
_GONE = 1 << 40
BEFORE, AFTER = "before", "after"


class Barrier:
    """Each of the two meetings of an iteration has a counter of all arrivals so far."""

    def __init__(self, recorder: Recorder) -> None:
        self.on = False
        self._recorder, self._wanted = recorder, recorder.settings.barrier
        self._meetings = {BEFORE: 0, AFTER: 0}
        recorder.on_open.append(self._start)

    def _start(self) -> None:
        assert self._recorder.header is not None
        self._rank_info, self._prefix = self._recorder.rank_info, f"rankprof/{self._recorder.header.run_id}/barrier"
        self._longest_s, self._last_met = 0.0, time.monotonic()
        self.on = self._wanted and (self._rank_info.store is not None or self._rank_info.world_size == 1)
        if self._wanted and not self.on:
            say("going on without barriers: they need a process group by the first iteration")

    def meet(self, which: str, wait: bool = True) -> bool:
        """Synchronises the device, and returns whether all ranks met."""
        wait = wait and not self._recorder.device.capturing()
        if wait and self.on:
            self._recorder.device.synchronize()
        if not self.on or self._rank_info.world_size == 1:
            return self.on
        self._meetings[which] += 1
        try:
            return self._await(f"{self._prefix}/{which}", self._meetings[which] * self._rank_info.world_size, wait)
        except RuntimeError as error:
            self.on = False
            say(f"going on without barriers: the job's store has gone ({str(error).splitlines()[0]})")
            return False

    def _await(self, key: str, wanted: int, wait: bool) -> bool:
        store, began = self._rank_info.store, time.monotonic()
        self._longest_s = max(self._longest_s, began - self._last_met)
        timeout_s = max(MIN_TIMEOUT_S, 3 * self._longest_s)
        # Polling leaves the store's connection free for the job, where a blocking wait would hold it. The pause
        # grows with the job, to spare the server.
        pause_s = max(1e-4, self._rank_info.world_size * 2e-5)
        count = store.add(key, 1)
        while count % _GONE < wanted:
            waited_s = time.monotonic() - began
            if not wait:
                return False
            if count >= _GONE or waited_s > timeout_s:
                self._give_up("a rank has left its profile" if count >= _GONE else f"none came in {timeout_s:.0f} s")
                return False
            time.sleep(max(pause_s, min(waited_s / 100, 0.01)))
            count = store.add(key, 0)
        self._last_met = time.monotonic()
        return True

    def _give_up(self, cause: str) -> None:
        if self._rank_info.store.add(f"{self._prefix}/warned", 1) == 1:
            say(
                f"going on without barriers: rank {self._rank_info.rank} waited for other ranks, and {cause}. "
                "Every rank must profile the same iterations"
            )
        self.leave()

    def leave(self) -> None:
        """Turns barriers off on all ranks, from their next meeting on."""
        was_on, self.on, self._wanted = self.on, False, False
        if was_on and self._rank_info.world_size > 1:
            with contextlib.suppress(RuntimeError):  # the rank that held the store has exited
                for which in self._meetings:
                    self._rank_info.store.add(f"{self._prefix}/{which}", _GONE)
