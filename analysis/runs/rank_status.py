"""What has become of one rank, from its record and the time now."""

from __future__ import annotations

import os
import re
import time
from typing import NamedTuple

from rankprof.analysis.readers.record import Record
from rankprof.schema import (
    CRASHED,
    EARLIER_EXCEPTION,
    EXCEPTION,
    FINISHED,
    INCOMPLETE,
    OUT_OF_MEMORY,
    SIGTERM_SUFFIX,
    STOPPED,
    Heartbeat,
    pid_namespace,
)

# Besides the statuses that an end line gives.
ALIVE, TERMINATED, VANISHED, CUT_OFF = "alive", "terminated", "vanished", "cut off"
_ENDS = FINISHED, STOPPED, CRASHED, OUT_OF_MEMORY

# A live rank writes every two seconds. The rest allows for a shared disk's caches.
SILENT_NS = 60 * 10**9
# A copy's file is new, however old its run. No host's clock is off by this much.
_LONG_AGO_NS = 2 * 86400 * 10**9
# A wait for a collective on Ascend ends with one of these codes, whose message need not name HCCL.
_ASCEND_TIMEOUT = r"\b(507046|107020)\b"
_TIMED_OUT = f"[Tt]ime(d )?out|failed to pass monitoredBarrier|{_ASCEND_TIMEOUT}"
_FROM_A_PEER = re.compile(
    r"Dist(Store|Network)Error|"
    r"(RuntimeError|Dist\w*Error): .*(gloo|NCCL|HCCL|Timed out waiting|Connection (closed|reset) by peer|"
    r"timeout caused pair closure|Operation timed out!|Socket (Timeout|(unexpectedly )?closed)|monitoredBarrier|"
    rf"Wait timeout|{_ASCEND_TIMEOUT})",
    re.DOTALL,
)
_FRAME = re.compile(r'^  File "(.*)", line (\w+) in (.*)$', re.MULTILINE)
# Torch raises such an error again in the training thread, with the original traceback as its message.
_PASSED_ON = re.compile(
    r"\w+: Caught \w+ in (DataLoader worker process|pin memory thread|replica)|CheckpointException: "
)
# A distributed checkpoint raises this on all ranks, with those on which it failed.
_CHECKPOINT_FAILED = re.compile(r"CheckpointException: CheckpointException ranks:\D*([\d, ]+)")
_TRACEBACK_FRAME = re.compile(r'^  File "(.*)", line (\d+), in (.*)\n(?:    .*\n)*', re.MULTILINE)
_OUR_FRAME = re.compile(
    r"(^|/)(rankprof/\w+|hooks/(comms/\w+|guard|taps|patches|probes|recompute|rings/\w+))\.py$"
    r"|(^|/)hooks/(core|iterations|training|stacks)/\w+\.py$|/rankprof/(hooks|job)/"
)


class RankStatus(NamedTuple):
    record: Record
    kind: str
    silent_ns: int  # since it last wrote
    stack: tuple[str, ...]
    error: str | None
    handling: str | None = None  # an error of its own, in whose handler it waited for its peers
    frozen_ns: int = 0  # from its last line until SIGTERM, which a rank notes even if it cannot run Python

    @property
    def rank(self) -> int:
        return self.record.rank

    @property
    def unheard_ns(self) -> int:
        """Since it last wrote to its record."""
        return self.silent_ns + self.frozen_ns

    @property
    def timed_out(self) -> bool:
        return self.kind == CUT_OFF and bool(re.search(_TIMED_OUT, self.error or ""))

    @property
    def was_killed(self) -> bool:
        """Whether it surely ended on a signal other than SIGTERM, which would have left a stack in that file."""
        return self.kind == VANISHED and self.record.path.with_suffix(SIGTERM_SUFFIX).exists()

    @property
    def position(self) -> Heartbeat | None:
        return None if self.kind == INCOMPLETE else self.record.heartbeat


def last_line_ns(record: Record) -> int:
    """When the rank last wrote, by its host's wall clock."""
    lines = [record.end, record.heartbeat, *record.host_memory[-1:], *record.incidents[-1:], *list(record.health)[-1:]]
    times_ns = [
        0,
        *(each.at_ns for each in lines if each is not None),
        *(each.at_ns + each.ns for each in record.saves),
    ]
    times_ns += (int(table["at_us"][-1] * 1000 + table["host_ns"][-1]) for table in record.phases.values())
    return record.header.wall_ns + max(times_ns)


def statuses_of(records: list[Record]) -> list[RankStatus]:
    """Ages come from the file system's clock, which is the same for every rank, unless the run is a copy.

    A copy's files are much newer than their last lines. So are a live run's if its hosts' clocks are behind, but a run
    in which a rank has failed is about to end anyway.
    """
    now_ns = time.time_ns()
    ranks = [_status_of(record, now_ns, record.modified_ns) for record in records]
    if all(one.kind in (ALIVE, FINISHED, INCOMPLETE) for one in ranks):
        return ranks
    wrote_ns = [last_line_ns(record) for record in records]
    if any(record.modified_ns < ns + SILENT_NS for record, ns in zip(records, wrote_ns)):
        return ranks
    ranks, signal_ns = [_status_of(record, now_ns, ns) for record, ns in zip(records, wrote_ns)], max(wrote_ns) + 1
    # Only the files' times told in which order the ranks got SIGTERM.
    return [
        one._replace(silent_ns=now_ns - signal_ns, frozen_ns=signal_ns - ns) if one.kind == TERMINATED else one
        for one, ns in zip(ranks, wrote_ns)
    ]


def _status_of(record: Record, now_ns: int, wrote_ns: int) -> RankStatus:
    silent_ns = now_ns - wrote_ns
    stack = () if record.heartbeat is None else record.heartbeat.stack
    if record.end is not None and record.end.status not in _ENDS:  # only a later version knows it
        return RankStatus(record, INCOMPLETE, silent_ns, (), None)
    if record.end is not None:
        return _ended(record, record.end.status, silent_ns, stack)
    if record.unreadable is not None or record.exit_status is not None:  # its end is there, or once was
        return RankStatus(record, INCOMPLETE, silent_ns, (), None)
    if (note := _sigterm_note(record)) is not None:
        return RankStatus(record, TERMINATED, now_ns - note[0], note[1], None, frozen_ns=note[0] - wrote_ns)
    if _alive(record, silent_ns):
        return RankStatus(record, ALIVE, silent_ns, stack, None)
    return RankStatus(record, OUT_OF_MEMORY if _had_just_run_out(record) else VANISHED, silent_ns, stack, None)


def _ended(record: Record, status: str, silent_ns: int, stack: tuple[str, ...]) -> RankStatus:
    """A job may answer an error with another, or with `sys.exit`. A peer's failure is still the cause of that."""
    last = [each.message for each in record.incidents if each.kind == EXCEPTION][-1:]
    earlier = [each.message for each in record.incidents if each.kind == EARLIER_EXCEPTION]
    if not last:
        return RankStatus(record, status, silent_ns, stack, None)
    if status == CRASHED and (from_a_peer := [each for each in (*earlier, *last) if _is_from_a_peer(record, each)]):
        handling = earlier[0] if earlier and earlier[0] != from_a_peer[0] else None
        return RankStatus(record, CUT_OFF, silent_ns, stack, from_a_peer[0], handling)
    error = earlier[-1] if earlier and last[0].startswith("SystemExit") else last[0]
    if _PASSED_ON.match(error):
        stack, error = _where_it_rose(stack, error)
    return RankStatus(record, status, silent_ns, stack, error)


def _is_from_a_peer(record: Record, error: str) -> bool:
    if failed := _CHECKPOINT_FAILED.match(error):
        return str(record.rank) not in re.findall(r"\d+", failed[1])
    return bool(_FROM_A_PEER.match(error))


def _where_it_rose(stack: tuple[str, ...], error: str) -> tuple[tuple[str, ...], str]:
    last_traceback = error.rpartition("Traceback (most recent call last):")[2]
    frames = list(_TRACEBACK_FRAME.finditer(last_traceback))
    if not frames or not re.match(r"[\w.]+(: |$)", cause := last_traceback[frames[-1].end() :].strip()):
        return stack, error
    return (*stack, *("{}:{} in {}".format(*each.groups()) for each in frames if not _OUR_FRAME.search(each[1]))), cause


def _sigterm_note(record: Record) -> tuple[int, tuple[str, ...]] | None:
    path = record.path.with_suffix(SIGTERM_SUFFIX)
    try:
        with path.open(errors="replace") as file:
            text, at_ns = file.read(1 << 17), os.fstat(file.fileno()).st_mtime_ns
    except OSError:
        return None
    frames = [f"{name}:{line} in {call}" for name, line, call in _FRAME.findall(text) if not _OUR_FRAME.search(name)]
    return (at_ns, tuple(reversed(frames))) if text else None


def _had_just_run_out(record: Record) -> bool:
    failure, last = record.fact(OUT_OF_MEMORY, dict), record.last
    if failure is None or type(failure.get("iteration")) is not int:
        return False
    return last is None or (last.phase == failure.get("phase") and last.number < failure["iteration"])


def _alive(record: Record, silent_ns: int) -> bool:
    if time.time_ns() - last_line_ns(record) > _LONG_AGO_NS:
        return False
    if (namespace := record.fact("pid_namespace", str)) is not None and namespace == pid_namespace():
        state = _process_state(record.header.pid)
        if state is None or state in "ZX":
            return False
        # A process that is stopped, or that holds Python's lock, writes nothing.
        return silent_ns < SILENT_NS or _holds_open(record.header.pid, record)
    return silent_ns < SILENT_NS


def _process_state(pid: int) -> str | None:
    try:
        with open(f"/proc/{pid}/stat", errors="replace") as file:
            return file.read().rpartition(")")[2].split()[0]
    except (OSError, IndexError):
        return None


def _holds_open(pid: int, record: Record) -> bool:
    """Tells the rank from a later process that was given its id."""
    try:
        return any(os.readlink(each.path) == str(record.path.resolve()) for each in os.scandir(f"/proc/{pid}/fd"))
    except OSError:
        return False
