"""Signs of life while no iteration ends. They are made on the writer's thread, so they make no device call."""

from __future__ import annotations

from rankprof.hooks.comms.groups import Groups
from rankprof.hooks.loop import Loop
from rankprof.schema import Heartbeat

EVERY_NS = 2_000_000_000
_MAX_OPEN = 32


class Pulse:
    def __init__(self, loop: Loop, groups: Groups | None) -> None:
        self._loop, self._groups = loop, groups
        self._ended = -1
        self._moved_ns = self._beat_ns = 0

    def beat(self) -> Heartbeat | None:
        loop = self._loop
        now_ns = loop.recorder.now_ns()
        if loop.ended != self._ended:
            self._ended, self._moved_ns, self._beat_ns = loop.ended, now_ns, now_ns
        if now_ns - self._beat_ns < EVERY_NS:
            return None
        self._beat_ns = now_ns
        names = [f"{turn.phase.name} {turn.number}" for turn in list(loop.open)]
        names += [scope.name for thread in list(loop.threads.states.values()) for scope in list(thread.scopes)]
        issued = {} if self._groups is None else self._groups.issued()
        return Heartbeat(now_ns, now_ns - self._moved_ns, [name[:200] for name in names[:_MAX_OPEN]], issued)
