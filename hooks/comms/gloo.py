"""Sees when a gloo send or receive really ends.

Its Work tells nobody until it is waited for, and a second wait hangs. So a helper thread does the one wait, and the
job gets a Work that waits for the helper.
"""

from __future__ import annotations

import atexit
import contextlib
import queue
import threading
from datetime import timedelta
from typing import Any, Callable

import torch.distributed as dist

from rankprof.hooks.core.guard import skip_dynamo

MAX_HELPERS = 64
# A wait that times out closes the connection, and the job's timeout must not start before the job waits.
_FOREVER = timedelta(days=3650)
_PASSED_ON = ("exception", "get_future", "is_completed", "is_success", "result", "source_rank", "_source_rank")

Around = Callable[[Any, Callable[[], Any]], Any]


class Awaited:
    """A Work that a helper waits for."""

    def __init__(self, work: Any, ended: Callable[[], None]) -> None:
        self.work, self.ended = work, ended
        self.done = threading.Event()
        self.result = False
        self.error: RuntimeError | None = None

    def run(self) -> None:
        try:
            self.result = self.work.wait(_FOREVER)
            self.ended()
        except RuntimeError as error:
            self.error = error


class HelpedWork(dist.Work):
    """What the job holds instead. It stays good after the profile has ended."""

    def __init__(self, awaited: Awaited, timeout: timedelta, around: Around) -> None:
        super().__init__()
        self._awaited, self._timeout, self._around = awaited, timeout, around
        for name in _PASSED_ON:
            if hasattr(awaited.work, name):
                setattr(self, name, getattr(awaited.work, name))

    @skip_dynamo
    def wait(self, timeout: timedelta | float = timedelta(0)) -> bool:
        limit = timeout or self._timeout
        limit_s = limit.total_seconds() if isinstance(limit, timedelta) else limit
        if not self._around(self, lambda: self._awaited.done.wait(min(limit_s, threading.TIMEOUT_MAX))):
            raise RuntimeError(f"Timed out waiting {limit_s * 1e3:.0f}ms for a send or recv operation to complete")
        if self._awaited.error is not None:
            raise self._awaited.error
        return self._awaited.result


class Helpers:
    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[Awaited | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._busy: set[Awaited] = set()

    def take(self, work: Any, timeout: timedelta, ended: Callable[[], None], around: Around) -> HelpedWork | None:
        """None if every helper is busy. `ended` is called on the helper's thread."""
        if len(self._busy) >= len(self._threads):
            if len(self._threads) >= MAX_HELPERS:
                return None
            thread = threading.Thread(target=self._serve, name="rankprof-gloo", daemon=True)
            thread.start()
            self._threads.append(thread)
        awaited = Awaited(work, ended)
        helped = HelpedWork(awaited, timeout, around)
        self._busy.add(awaited)
        self._queue.put(awaited)
        return helped

    def _serve(self) -> None:
        while (awaited := self._queue.get()) is not None:
            try:
                awaited.run()
            finally:
                self._busy.discard(awaited)
                awaited.done.set()
            del awaited  # it holds the job's tensors

    def stop(self) -> None:
        for _ in self._threads:
            self._queue.put(None)
        if self._busy:
            _unfinished.append(self)
        else:
            self._join()

    def _join(self) -> None:
        for thread in self._threads:
            thread.join(1)

    def abort(self) -> None:
        """Fails the transfers that are left, by letting a wait time out. Only a process that is exiting may."""
        for awaited in list(self._busy):
            if not awaited.done.wait(0.05):
                with contextlib.suppress(RuntimeError):
                    awaited.work.wait(timedelta(milliseconds=1))
        self._join()


_unfinished: list[Helpers] = []


@atexit.register
def _release_helpers() -> None:
    """A thread that returns from gloo while the interpreter shuts down aborts the process."""
    while _unfinished:
        _unfinished.pop().abort()
