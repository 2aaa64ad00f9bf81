"""The CPU: the host's clock, and the process's resident memory."""

from __future__ import annotations

import contextlib
import functools
import os
import platform
import re
import sys
import time

from rankprof.hooks.devices.base import Device, Memory

# A reading costs more than all the rest of an iteration's bookkeeping.
_READ_EVERY_S = 0.01


class Cpu(Device):
    label = "cpu"

    def __init__(self) -> None:
        self._reading = Memory(None, None, None)
        self._stale_at = 0.0

    def memory(self, fresh: bool = False) -> Memory:
        now = time.monotonic()
        if fresh or now >= self._stale_at:
            self._reading, self._stale_at = _read(), now + _READ_EVERY_S
        return self._reading

    def hardware(self) -> str | None:
        with contextlib.suppress(OSError), open("/proc/cpuinfo", "rb") as file:
            if found := re.search(rb"^model name\s*: (.+)", file.read(2048), re.MULTILINE):
                return found[1].decode(errors="replace")
        return f"{platform.machine()} CPU"


@functools.cache
def _status_file() -> int:
    """It stays open, since opening it takes longer than reading it."""
    return os.open("/proc/self/status", os.O_RDONLY)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_status_file.cache_clear)


def _read() -> Memory:
    if sys.platform == "darwin":
        import resource

        return Memory(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, None, None)
    # Linux's ru_maxrss survives exec, so it could be the launcher's.
    try:
        status = os.pread(_status_file(), 1 << 16, 0)
    except (OSError, AttributeError):  # Windows has neither
        status = b""
    return Memory(_size(status, b"\nVmHWM:"), _size(status, b"\nVmRSS:"), None)


def _size(status: bytes, field: bytes) -> int | None:
    start = status.find(field)
    return None if start < 0 else int(status[start + len(field) : status.index(b"kB", start)]) << 10
