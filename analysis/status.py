"""How a run stands, from its records and the time now."""

from __future__ import annotations

import os
import socket
import time

from rankprof.analysis.record import Record
from rankprof.schema import CRASHED, FINISHED, HUNG, OUT_OF_MEMORY, RUNNING

# A live rank writes every few seconds. The rest allows for hosts' clocks and for a shared disk's caches.
_SILENT_NS = 60 * 10**9
_MIN_HANG_NS = 30 * 10**9
_HANG_ITERATIONS = 10


def status_of(records: list[Record]) -> str:
    ended = sorted((record.header.wall_ns + record.end.at_ns, record.end.status) for record in records if record.end)
    abnormal = [status for _, status in ended if status != FINISHED]
    if abnormal:
        return OUT_OF_MEMORY if OUT_OF_MEMORY in abnormal else abnormal[0]
    unended = [record for record in records if record.end is None]
    if not unended:
        return FINISHED
    if not all(map(_alive, unended)):
        return CRASHED
    return HUNG if all(map(_stalled, unended)) else RUNNING


def _alive(record: Record) -> bool:
    header = record.header
    if header.host == socket.gethostname() and not _exists(header.pid):
        return False
    last_ns = max((iteration.at_ns + iteration.host_ns for iteration in record.iterations[-2:]), default=0)
    if record.heartbeat is not None:
        last_ns = max(last_ns, record.heartbeat.at_ns)
    return time.time_ns() - header.wall_ns - last_ns < _SILENT_NS


def _exists(pid: int) -> bool:
    if os.name != "posix":
        return True
    try:
        os.kill(max(pid, 1), 0)
    except (ProcessLookupError, OverflowError):
        return False
    except PermissionError:
        pass
    return True


def _stalled(record: Record) -> bool:
    """Until an iteration has ended, there is no telling a hang from a long compile."""
    if record.heartbeat is None or not record.iterations:
        return False
    longest_ns = max(iteration.host_ns for iteration in record.iterations)
    return record.heartbeat.idle_ns > max(_MIN_HANG_NS, _HANG_ITERATIONS * longest_ns)
