"""Tells whether the workers or threads that fetch batches ahead have time to spare.

A rank that never waits for a batch may have a quick loader, or one that is as slow as its peers' and only ahead of
them. Its waits look the same in both cases, but only a quick loader is idle for some of the time.
"""

from __future__ import annotations

import contextlib
import queue
import weakref
from types import CodeType
from typing import Any

from rankprof.hooks.core.stacks import innermost_codes
from rankprof.hooks.core.upstream import loaded

_MOST_LOADERS = 8
_PUT = queue.Queue.put.__code__


class Loaders:
    def __init__(self) -> None:
        # By the queue of finished batches: the number of workers, and of batches that they have been asked for.
        # Holding a loader's iterator, even for a moment, could make our thread the one that stops its workers.
        self._requested: dict[weakref.ref[Any], tuple[int, int]] = {}
        self._executor_threads: set[int] = set()
        self._seen_at_work: set[int] = set()  # any threads

    def fetched(self, attributes: dict[str, Any]) -> None:
        """Call this with those of a DataLoader's iterator, when it has given a batch."""
        if "_data_queue" in attributes and "_tasks_outstanding" in attributes:
            if len(self._requested) > _MOST_LOADERS:
                self._requested = {key: counts for key, counts in self._requested.items() if key() is not None}
            counts = attributes["_num_workers"], attributes["_tasks_outstanding"]
            self._requested[weakref.ref(attributes["_data_queue"])] = counts

    def idle_share(self, threads: set[int | None]) -> float:
        """Of the workers of the busiest DataLoader at this moment, or else of the job's threads that do not train.

        It is zero if none is seen to be idle.
        """
        shares = []
        for key, (workers, requested) in self._requested.copy().items():
            with contextlib.suppress(NotImplementedError):  # macOS cannot tell a queue's size
                if (finished := key()) is not None:
                    shares.append(1 - min(workers, max(0, requested - finished.qsize())) / workers)
        if shares or not threads:
            return min(shares, default=0)
        codes = {thread: pair for thread, pair in innermost_codes().items() if thread in threads}
        waits_for_room = any(caller is _PUT for _, caller in codes.values())
        return 1 if waits_for_room else self._of_executors(codes)

    def _of_executors(self, codes: dict[int, tuple[CodeType, CodeType | None]]) -> float:
        """Libraries leave idle executors about, so only threads that have been seen at work count."""
        waiting = getattr(loaded("concurrent.futures.thread", "_worker"), "__code__", None)
        idle = {thread for thread, (code, _) in codes.items() if code is waiting}
        self._executor_threads = (self._executor_threads | idle) & codes.keys()
        self._seen_at_work = (self._seen_at_work | (codes.keys() - idle)) & codes.keys()
        working = self._executor_threads & self._seen_at_work
        return len(working & idle) / max(len(working), 1)
