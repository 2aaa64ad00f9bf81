"""A lock for hooks that run on the job's threads. It cannot hang the job."""

from __future__ import annotations

import threading
from typing import Any, Callable, TypeVar

T = TypeVar("T")
_PATIENCE_S = 1.0


class BoundedLock:
    """It is re-entrant. Its holder may be stuck, or lost in a fork, so a thread that has waited long replaces it."""

    def __init__(self) -> None:
        self._lock = threading.RLock()

    def run(self, action: Callable[..., T], *args: Any) -> T:
        lock = self._lock
        if not lock.acquire(timeout=_PATIENCE_S):
            self._lock = threading.RLock()
            return action(*args)
        try:
            return action(*args)
        finally:
            lock.release()
