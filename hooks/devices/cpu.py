"""The CPU: the host's clock, and the process's resident memory."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import platform
import re
import resource
import sys
import time

from rankprof.hooks.devices.base import Device, Memory

_SCOPE = getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)  # either gives the process's peak
# A reading costs more than all the rest of an iteration's bookkeeping. Asking if the peak has risen costs far less.
_READ_EVERY_S = 5.0
_SLACK_BYTES = 4 << 20  # between the kernel's two counts of one peak


class _MallocInfo(ctypes.Structure):
    _fields_ = ("others", ctypes.c_size_t * 8), ("free_bytes", ctypes.c_size_t), ("releasable", ctypes.c_size_t)


class Cpu(Device):
    label = "cpu"

    def __init__(self) -> None:
        self._reading = Memory(None, None, None)
        self._stale_at = 0.0
        self._peak_seen: int | None = None

    def memory(self, fresh: bool = False) -> Memory:
        now, peak = time.monotonic(), resource.getrusage(_SCOPE).ru_maxrss
        if fresh or peak != self._peak_seen or now >= self._stale_at:
            self._reading, self._stale_at = _read(), now + _READ_EVERY_S
            # Linux's ru_maxrss survives exec. While it is the launcher's, it says nothing of this process.
            self._peak_seen = peak if peak << 10 < (self._reading.peak_bytes or 0) + _SLACK_BYTES else None
        return self._reading

    def cached_bytes(self) -> int:
        """The C allocator keeps much of an iteration's activations resident for the next."""
        mallinfo = getattr(ctypes.CDLL(None), "mallinfo2", None)  # glibc has it from 2.33 on
        if mallinfo is None:
            return 0
        mallinfo.restype = _MallocInfo
        return int(mallinfo().free_bytes)

    def hardware(self) -> str | None:
        with contextlib.suppress(OSError), open("/proc/cpuinfo", "rb") as file:
            if found := re.search(rb"^model name\s*: (.+)", file.read(2048), re.MULTILINE):
                return found[1].decode(errors="replace")
        return f"{platform.machine()} CPU"


@functools.cache
def _status_file() -> int:
    """The file stays open, since opening it takes longer than reading it."""
    return os.open("/proc/self/status", os.O_RDONLY)


os.register_at_fork(after_in_child=_status_file.cache_clear)


def _read() -> Memory:
    if sys.platform == "darwin":
        return Memory(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, None, None)
    try:
        status = os.pread(_status_file(), 1 << 16, 0)
    except OSError:
        status = b""
    mapped_bytes = _size(status, b"\nRssFile:") or 0
    return Memory(_size(status, b"\nVmHWM:"), _size(status, b"\nVmRSS:"), None, mapped_bytes=mapped_bytes)


def _size(status: bytes, field: bytes) -> int | None:
    start = status.find(field)
    return None if start < 0 else int(status[start + len(field) : status.index(b"kB", start)]) << 10
