"""Follows Python's full garbage collections. A young collection is too short to be worth two events."""

from __future__ import annotations

import collections
import gc
import sys
import time
from threading import get_ident
from types import FrameType
from typing import Any

from rankprof.hooks.core.bytecode import names_before
from rankprof.hooks.core.guard import guarded, inside_hook, tracing
from rankprof.hooks.core.interruptions import pass_on_interruptions
from rankprof.hooks.core.patches import Function, Patches
from rankprof.hooks.core.stacks import calling_stack
from rankprof.hooks.iterations.parts import Parts
from rankprof.hooks.iterations.tracker import IterationTracker
from rankprof.schema import GC, Collection

_OLDEST_GENERATION = 2
_MOST_COLLECTING_STACKS, _MOST_UNWRITTEN = 20, 64
_LEAST_NS = 20_000_000  # a report names no shorter pause
_MOST_TRIES, _RETRY_S = 50, 0.001


class GarbageCollections:
    """A collection is a part of the iteration, if we can mark it. We cannot on another thread, or inside one of our
    hooks, where the timeline may be half changed. It stops the job all the same, so it then gets a line of its own.
    """

    def __init__(self, tracker: IterationTracker, parts: Parts, patches: Patches) -> None:
        self._tracker, self._recorder, self._parts = tracker, tracker.recorder, parts
        self._asked_for: collections.Counter[tuple[str, ...]] = collections.Counter()  # by stack
        self._unmarked_since_ns: int | None = None
        self._unwritten: collections.deque[Collection] = collections.deque(maxlen=_MOST_UNWRITTEN)
        self._collecting_thread: int | None = None
        patches.wrap(gc, "collect", self._never_skipped)
        tracker.on_end.append(self._iteration_ended)
        gc.callbacks.append(self._on_collection)
        patches.on_undo(lambda: gc.callbacks.remove(self._on_collection))
        pass_on_interruptions(patches, lambda: parts.leave(self))

    def _never_skipped(self, original: Function) -> Function:
        """Python's `gc.collect` does nothing while another thread is in a collection. Our threads start some, and lose
        the GIL in their callbacks. The job may be about to need the memory, so its call is made again.
        """

        def collect(generation: int = _OLDEST_GENERATION) -> Any:
            if tracing() or self._collecting_thread == get_ident():  # a finalizer may call it
                return original(generation)
            for _ in range(_MOST_TRIES):
                before = gc.get_stats()
                found = original(generation)
                if found or gc.get_stats()[generation:] != before[generation:]:
                    break
                time.sleep(_RETRY_S)
            return found

        return collect

    def _on_collection(self, stage: str, details: dict[str, Any]) -> None:
        self._collecting_thread = get_ident() if stage == "start" else None
        if details["generation"] != _OLDEST_GENERATION:
            return
        may_mark = self._tracker.timeline is not None and not inside_hook()
        if stage == "start":
            mark = self._parts.enter(self, GC) if may_mark else None
            self._unmarked_since_ns = self._recorder.now_ns() if mark is None and self._tracker.open else None
            if may_mark:
                self._note_if_asked_for(sys._getframe().f_back)
            return
        if may_mark:
            self._parts.leave(self)
        since_ns = self._unmarked_since_ns
        if since_ns is not None and (ns := self._recorder.now_ns() - since_ns) >= _LEAST_NS:
            self._unwritten.append(Collection(since_ns, ns))

    def _iteration_ended(self, iteration: object) -> None:
        while self._unwritten:
            self._recorder.write(self._unwritten.popleft())

    @guarded
    def _note_if_asked_for(self, caller: FrameType | None) -> None:
        """Python starts most collections itself. This notes those for which the job calls `gc.collect`."""
        while caller is not None and caller.f_globals.get("__name__") in (__name__, Patches.__module__):  # our wrapper
            caller = caller.f_back
        if caller is None or "collect" not in names_before(caller.f_code, caller.f_lineno, caller.f_lasti):
            return
        asked, stack = self._asked_for, calling_stack()
        if stack in asked or len(asked) < _MOST_COLLECTING_STACKS:
            asked[stack] += 1
            if asked[stack] & (asked[stack] - 1) == 0:
                fact = [{"stack": each, "count": count} for each, count in asked.most_common()]
                self._recorder.set_fact("asked_collections", fact)
