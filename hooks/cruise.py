"""A shorter way through detected iterations on the CPU that have no detail.

A hook runs after the job's work has pushed it out of the caches, so its cost goes by how much code it touches. While
the job only fetches, runs forward and backward, and steps, those calls are merely logged, and each iteration is summed
from the log. The timeline falls behind meanwhile. Any guarded hook first lands the cruise, which brings it up to date.
"""

from __future__ import annotations

import sys
from threading import get_ident
from time import perf_counter_ns
from typing import Any, Callable

from rankprof.hooks.counts import Counts
from rankprof.hooks.detection import Detection
from rankprof.hooks.devices import accelerator_in_use
from rankprof.hooks.devices.cpu import Cpu
from rankprof.hooks.guard import guard, guarded_aside, unguarded
from rankprof.hooks.loop import Loop
from rankprof.hooks.marks import Mark
from rankprof.hooks.sampling import Sampler
from rankprof.hooks.timeline import Timeline
from rankprof.hooks.turns import Cut, Turn
from rankprof.schema import BACKWARD, DATA, FORWARD, PARTS

_MAX_CALLS = 2000  # in the log
_LOOK_AHEAD = 128  # iterations, for the next that gets detail
_MAX_HOLD = 256  # iterations that a job which never gets far waits for its next try
_PLACES = {part: place for place, part in enumerate(PARTS)}
_NO_PARTS = (0,) * len(PARTS)


class Cruise:
    """The thread's open parts and scopes, and the iteration's number, stay true throughout, for the heartbeat."""

    # These are set at each take-off.
    turn: Turn  # one serves the whole cruise
    _cpu: Cpu
    _sampler: Sampler
    _cut: Cut  # stands in the loop for each of ours

    def __init__(self, loop: Loop, detection: Detection) -> None:
        self._loop, self._recorder, self._detection = loop, loop.recorder, detection
        self._requests = loop.captures.requests
        self.on_land: list[Callable[[], None]] = []
        self.thread: int | None = None  # the one that is cruising
        self.tally_lingers = False  # `Reductions` need not hear of each backward
        self._parts: list[tuple[Any, str]] = []  # that thread's
        self._log: list[tuple[Any, str, int, int]] = []  # each call's owner, part, beginning and end
        self._began_ns = 0  # the open part
        self._before_ns = _NO_PARTS  # the parts of this iteration that came before the take-off
        self._reading = self._memory = loop.last_memory  # as the device gave it, and as it is recorded
        self._first = self._last = 0  # iterations: that of the take-off, and the last that is known to have no detail
        self._hold = self._held_until = 0
        loop.cruise_lands, loop.cruise_settles = self.land, self._settle

    def take_off(self) -> None:
        """Call this last in a hook."""
        loop, device = self._loop, self._recorder.device
        if not isinstance(device, Cpu) or len(loop.open) != 1 or loop.cut is not None or loop.peaks.following:
            return
        turn = loop.open[0]
        timeline = turn.timeline
        if timeline.detailed or not turn.detected or turn.flags or turn.number < self._held_until:
            return
        if loop.quick_thread != get_ident():  # this is another thread, or calls get vendor ranges
            return
        before_ns = timeline.parts.on_the_host(timeline.start, perf_counter_ns())
        if before_ns is None or turn.thread.parts or turn.thread.scopes or not self._detection.batch_is_known:
            return
        self.turn, self._parts, self._before_ns, self._log = turn, turn.thread.parts, before_ns, []
        self._cut = Cut(timeline.start, timeline, loop.last_memory, False)
        self._cpu, self._sampler, self._first, self._last = device, turn.phase.sampler, turn.number, turn.number
        self.thread, guard.catch_up = get_ident(), self._land_if_mine

    # Where these return False, the caller goes the general way.

    @unguarded
    def enter(self, owner: object, part: str, follows_update: bool = False) -> bool:
        """Begins a part that is inside no other. With `follows_update`, it makes a cut final."""
        if self.thread != get_ident() or self._parts or len(self._log) >= _MAX_CALLS:
            return False
        if self._loop.cut is not None and not (follows_update and self._go_on()):
            return False
        if part is BACKWARD:
            self.turn.worked = True
        self._began_ns = perf_counter_ns()
        self._parts.append((owner, part))
        return True

    @unguarded
    def leave(self, owner: object) -> bool:
        if self.thread != get_ident() or not self._parts or self._parts[0][0] is not owner:
            return False
        self._log.append((owner, self._parts.pop()[1], self._began_ns, perf_counter_ns()))
        return True

    @unguarded
    def place_cut(self) -> bool:
        """Call this once the optimizer's part has been left."""
        loop, turn = self._loop, self.turn
        if not turn.worked or self._sampler.may_burst or self._requests or len(sys.modules) != loop.modules_seen:
            return False
        if not (turn.number < self._last and self._cpu.still_reads(self._reading)) and not self._do_chores():
            return False
        loop.cut = self._cut
        return True

    @guarded_aside
    def _do_chores(self) -> bool:
        """Returns whether the next iteration may be cruised too."""
        number = self.turn.number
        if number >= self._last:
            self._last = self._sampler.next_wanted(number + 1, _LOOK_AHEAD) - 1
        self._reading = self._cpu.memory()
        self._memory = self._recorder.memory.read(self._cpu)
        return number < self._last and self._loop.peaks.stays(self._memory) and accelerator_in_use() is None

    @guarded_aside
    def _go_on(self) -> bool:
        loop, turn, sums_ns = self._loop, self.turn, list(self._before_ns)
        for _, part, began_ns, ended_ns in self._log:
            sums_ns[_PLACES[part]] += ended_ns - began_ns
        phase, start_ns = turn.phase, turn.timeline.start.host_ns
        turn.memory, turn.device_ns = self._memory, ended_ns - start_ns
        phase.latest = turn.summary(start_ns - self._recorder.origin_ns, ended_ns - start_ns, tuple(sums_ns))
        self._recorder.write(phase.latest)
        self._sampler.watch(ended_ns - start_ns, phase.count)
        turn.timeline.restart(ended_ns)
        turn.number, turn.counts, turn.worked = phase.count, Counts(), False
        phase.count += 1
        loop.ended += 1
        loop.cut, self._log, self._before_ns = None, [], _NO_PARTS
        return True

    @unguarded
    def _settle(self) -> bool:
        return self.thread == get_ident() and self._go_on()

    # Landing

    def _land_if_mine(self) -> None:
        """Other threads' hooks leave an iteration's timeline alone."""
        if self.thread == get_ident():
            self.land()

    def land(self) -> None:
        if self.thread is None:
            return
        self.stop()
        loop, turn, log, self._log = self._loop, self.turn, self._log, []
        for owner, part, began_ns, ended_ns in log:
            edge = self._replay(owner, part, began_ns)
            turn.timeline.parts.edges.append(Mark(ended_ns, ended_ns))
            if part is DATA:
                self._detection.fetched(owner[0], edge, exhausted=False)
        for owner, part in self._parts:
            self._replay(owner, part, self._began_ns)
        if loop.cut is not None:
            end, following = turn.timeline.parts.edges[-1], Timeline(self._cpu, False)
            following.restart(end.host_ns)
            following.thread = turn.timeline.thread
            loop.cut = Cut(end, following, self._memory, turn.counts.given)
        for action in self.on_land:
            action()
        self._hold = min(2 * self._hold + 1, _MAX_HOLD) if turn.number <= self._first + 1 else 0
        self._held_until = turn.number + self._hold

    def _replay(self, owner: Any, part: str, began_ns: int) -> Mark:
        edge = Mark(began_ns, began_ns)
        edge.part = part
        self.turn.timeline.parts.edges.append(edge)
        if part is DATA:
            owner[1] = edge
        elif part is FORWARD and owner.model is not None:
            self._detection.batch_is_trained_on()
            self.turn.worked = True
        return edge

    def stop(self) -> None:
        self.thread = guard.catch_up = None
