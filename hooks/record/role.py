"""What this process is for, in a job whose processes do different work, and when it started."""

from __future__ import annotations

import contextlib
import os
import time
from typing import NamedTuple

from rankprof import settings
from rankprof.hooks.core.upstream import loaded
from rankprof.hooks.record.identity import start_ticks

# This is Linux's number for it. `time` lacks the name where Python was built for an old glibc, as conda's is.
_CLOCK_BOOTTIME = 7


class Role(NamedTuple):
    name: str | None
    ray_job: str | None


def find_role() -> Role:
    """Ray's public way to ask would start Ray in a process that has only imported it."""
    given, worker = settings.role(), loaded("ray._private.worker", "global_worker")
    with contextlib.suppress(AttributeError, AssertionError):
        for actor in list(worker.actors.values()) if worker.connected else ():
            return Role(given or type(actor).__name__, str(worker.current_job_id.hex()))
    return Role(given, None)


def process_age_ns() -> int | None:
    """psutil adds the time of booting, which it knows only to a second."""
    ticks = start_ticks(os.getpid())
    if ticks is None:
        return None
    return time.clock_gettime_ns(_CLOCK_BOOTTIME) - int(ticks) * 10**9 // os.sysconf("SC_CLK_TCK")
