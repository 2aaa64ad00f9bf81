"""The CPU: the host's clock, and the process's resident memory."""

from __future__ import annotations

import contextlib
import platform
import re
import sys
import time

from rankprof.hooks.devices.base import Device, Memory

# A reading costs more than all the rest of an iteration's bookkeeping.
_READ_EVERY_S = 0.01
_FIELD = re.compile(rb"^(VmHWM|VmRSS):\s*(\d+) kB", re.MULTILINE)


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


def _read() -> Memory:
    if sys.platform == "darwin":
        import resource

        return Memory(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, None, None)
    # Linux's ru_maxrss survives exec, so it could be the launcher's.
    try:
        with open("/proc/self/status", "rb", buffering=0) as status:
            sizes = {name: int(kib) << 10 for name, kib in _FIELD.findall(status.read())}
    except OSError:
        sizes = {}
    return Memory(sizes.get(b"VmHWM"), sizes.get(b"VmRSS"), None)
