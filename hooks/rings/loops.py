"""Finds a ring whose loop is in no `autograd.Function`.

We cannot see such a loop begin, so its pass starts at its first transfer. It ends when the function that made all its
exchanges returns. A pipeline's stages exchange too, but they run a forward or a backward in between.
"""

from __future__ import annotations

import functools
import itertools
from time import perf_counter_ns

from rankprof.hooks.comms.thread_state import CommThread
from rankprof.hooks.core.guard import guarded
from rankprof.hooks.core.stacks import calling_frames, on_return, qualified_name
from rankprof.hooks.iterations.tracker import IterationTracker
from rankprof.hooks.rings import steps
from rankprof.hooks.rings.call import AttentionCall, AttentionFunction, suggests_attention
from rankprof.hooks.timing.marks import AssumedStart, Mark
from rankprof.hooks.timing.timeline import Timeline, in_backward

_MAX_FRAMES = 12
_SEVERAL_PASSES = "a function runs several ring passes in a row, which only `ring_pass` markers can tell apart"


class LoopCall(AttentionCall):
    def __init__(self, timeline: Timeline, position: int) -> None:
        super().__init__(
            AttentionFunction("", ""), "bwd" if timeline.part == "backward" else "fwd", timeline, _no_argument
        )
        self.position, self._part_changes = position, timeline.part_changes
        self.recomputed = self.direction == "fwd" and in_backward()
        self.returns: list[object] = []

    @property
    def is_open(self) -> bool:
        return self.timeline.end is None and self.timeline.part_changes == self._part_changes


def _no_argument(name: str) -> None:
    return None


class LoopFinder:
    def __init__(self, tracker: IterationTracker, thread: CommThread) -> None:
        self._tracker, self._thread = tracker, thread
        tracker.on_end.append(lambda iteration: self._finish_if_over())

    def follow(self, timeline: Timeline, position: int) -> LoopCall:
        """Call this for a send or receive outside any pass. `position` is that of its row in the timeline."""
        self._finish_if_over()
        call: LoopCall | None = self._thread.loop_call
        if call is None:
            call = self._thread.loop_call = LoopCall(timeline, position)
            frames = (
                each
                for each in calling_frames()
                if not str(each.f_globals.get("__name__")).startswith(("rankprof.hooks", "torch."))
            )
            for frame in itertools.islice(frames, _MAX_FRAMES):
                call.returns.append(on_return(frame, functools.partial(self._returned, call, qualified_name(frame))))
        return call

    def forget(self) -> None:
        if (call := self._thread.loop_call) is not None:
            self._thread.loop_call = None
            call.returns.clear()

    @guarded
    def _returned(self, call: LoopCall, name: str, _: object) -> None:
        if call is self._thread.loop_call and call.is_open:
            self._finish(call, named=suggests_attention(name, name.rpartition(".")[2]))

    def _finish_if_over(self) -> None:
        """The loop's function has gone on to other work, so we do not know when its last step ended."""
        call = self._thread.loop_call
        if call is not None and not call.is_open:
            if call.comm_events:
                call.exit = Mark(perf_counter_ns())
                call.exit.stream = call.comm_events[0].start.stream
                self._finish(call, named=False)
            self.forget()

    def _finish(self, call: LoopCall, named: bool) -> None:
        """A ring of two exchanges only once, as a halo exchange does, so its function's name must say what it is."""
        events = call.comm_events
        rounds = steps.ring_rounds(events, steps.exchanges(events), "")
        group = rounds[0].issues[0].group if rounds else None
        if group is None or len({each.route for each in rounds}) > 1:
            return
        count, size = len(rounds), len(group.group.ranks)
        repeats = len({events[each.first].site for each in rounds}) < count and size > 2
        if count > size and repeats and named:
            self._tracker.recorder.note_unmeasured(_SEVERAL_PASSES)
        elif (named or repeats) and (count == size or size % (count + 1) == 0):  # the ring may be part of the group
            call.kind.attends, call.entry, call.parent = True, AssumedStart(events[0].start), events[0].rows[0].parent
            call.finish()
            self.forget()
