"""Each rank's digest: what the exports need of its record, in a form that is quick to read however long the run.

A digest is a record without its bulk. It has the header, the facts, the incidents, each phase's last iteration, the
rank's totals and the end. Beside it lies a file of packed times for each phase. They are kept in a hidden folder of
the run until the job has written its exports for the last time.
"""

from __future__ import annotations

import contextlib
import os
import socket
import time
from pathlib import Path
from typing import Callable

import msgspec
import numpy as np

from rankprof.analysis.figures.details import DetailReader
from rankprof.analysis.figures.totals import PhaseTotals
from rankprof.analysis.runs.traffic import ITERATIONS_LOOKED_AT, traffic_in
from rankprof.analysis.tables.iterations import Iterations
from rankprof.files import replace
from rankprof.hooks.record.encoder import Encoder
from rankprof.int_file import IntFile
from rankprof.schema import (
    CAPTURED,
    DIGEST_FOLDER,
    GATED,
    TRAIN,
    UNFINISHED,
    UNTIMED,
    Detail,
    End,
    Fact,
    Header,
    Incident,
    Iteration,
    Line,
    Summary,
    record_name,
)

_MOST_INCIDENTS = 100
# Iterations at once. Past 500 values numpy lets go of Python's lock, and the writer would wait for it after each call.
_FEWEST_SUMMED, _MOST_SUMMED = 100, 500
_LONGEST_NS = (1 << 53) - 1
FLAG_BITS = 8


def _packed(iteration: Summary) -> int:
    """The low byte has the flags, with `GATED` inverted, so that the ranks' flags can be joined with `or`."""
    time_ns, flags = iteration[4], iteration[5] % (1 << FLAG_BITS)
    return int(flags | UNFINISHED if time_ns is None else min(time_ns, _LONGEST_NS) << FLAG_BITS | flags ^ GATED)


def times_path(folder: Path, rank: int, phase_number: int) -> Path:
    return folder / DIGEST_FOLDER / f"rank-{rank:05d}.{phase_number}.times"


def launcher_mark(launcher_pid: int) -> str:
    """The start of the name of a file that tells a launcher which runs are its own."""
    return f"launcher-{socket.gethostname()}-{launcher_pid}-"


class Pace:
    """Says when to repeat a task: within a small share of the time, or ten times that while the run is young."""

    def __init__(self, usual_s: float, share: float) -> None:
        self._usual_s, self._share = usual_s, share
        self._began = self._due = time.monotonic()

    @property
    def wait_s(self) -> float:
        return self._due - time.monotonic()

    def done(self, cpu_s: float) -> None:
        now = time.monotonic()
        within_share_s = cpu_s / self._share
        while_young_s = max((now - self._began) / 4, within_share_s / 10)
        self._due = now + min(while_young_s, max(self._usual_s, within_share_s))


class DigestWriter:
    """It is given each line on the writer's thread, as that goes to the record."""

    def __init__(self, folder: Path, header: Header, disturbed: Callable[[], list[range]]) -> None:
        """`disturbed` gives the iterations that a capture on any rank may have slowed."""
        self._folder, self._rank, self._disturbed = folder, header.rank, disturbed
        self._on_cpu = header.device == "cpu"
        self._totals: dict[str, PhaseTotals] = {}  # by phase
        self._details = DetailReader(header.rank)
        self._head = Encoder().encode(header)
        self._facts: dict[str, bytes] = {}
        self._incidents: list[Incident] = []
        self._end: list[End] = []
        self._new: list[Summary] = []  # iterations that have not been looked at
        self._unsummed: dict[str, list[Summary]] = {}  # by phase; it is cheaper to add many to the totals at once
        self._latest: dict[str, Summary] = {}  # by phase, in the order of their lines
        self._times: dict[str, IntFile] = {}  # by phase
        self._traffic_phase: str | None = None
        self._pace = Pace(usual_s=10, share=1e-4)
        self._urgent, self._changed = True, False
        self._peak_bytes = 0  # as last written
        self._path = folder / DIGEST_FOLDER / record_name(header.rank)
        self._path.parent.mkdir(exist_ok=True)
        if header.rank == 0 or os.environ.get("LOCAL_RANK") == "0":
            self._path.with_name(f"{launcher_mark(os.getppid())}{header.rank}").touch()

    def add(self, line: Line) -> Fact | None:
        """Returns a fact that it has learnt from the line, for the record."""
        if type(line) is tuple or type(line) is Iteration:
            self._new.append(line)
        elif type(line) is Detail:
            return self._add_detail(line)
        elif type(line) is Fact:
            self._facts[line.key], self._urgent = Encoder().encode(line), True
        elif type(line) is Incident:
            self._incidents, self._urgent = [*self._incidents[-_MOST_INCIDENTS:], line], True
        elif type(line) is End:
            self._end, self._urgent = [line], True
        return None

    def _add_detail(self, detail: Detail) -> Fact | None:
        self._take_new()
        iteration = Iteration._make(self._latest[detail.phase]) if detail.phase in self._latest else None
        if iteration is None or iteration.number != detail.number:  # its line was dropped
            return None
        self._details.add(iteration, detail)
        if detail.number >= ITERATIONS_LOOKED_AT or detail.dropped or iteration.flags & UNFINISHED:
            return None
        if detail.phase == TRAIN or self._traffic_phase in (None, detail.phase):
            self._traffic_phase = detail.phase
            return Fact("traffic", traffic_in(detail.rows)._asdict())
        return None

    def _take_new(self) -> None:
        by_phase: dict[str, list[Summary]] = {}
        for each in self._new:
            by_phase.setdefault(each[0], []).append(each)
        disturbed = self._disturbed()
        for phase, iterations in by_phase.items():
            self._urgent |= phase not in self._latest
            self._append_times(phase, iterations)
            if disturbed and (phase == TRAIN or TRAIN not in self._latest):
                iterations = [_unless_disturbed(each, disturbed) for each in iterations]
            timed_ns = [each[4] for each in iterations if each[4] is not None and not each[5] & UNTIMED]
            self._details.count(phase, np.array(timed_ns, float))
            self._unsummed.setdefault(phase, []).extend(iterations)
            self._latest[phase], self._changed = iterations[-1], True
        if self._new:  # a reader takes the last line for the rank's latest iteration
            self._latest[self._new[-1][0]] = self._latest.pop(self._new[-1][0])
        self._new.clear()
        if sum(map(len, self._unsummed.values())) >= _FEWEST_SUMMED:
            self._sum()

    def _sum(self) -> None:
        for phase, iterations in self._unsummed.items():
            totals = self._totals.setdefault(phase, PhaseTotals())
            for start in range(0, len(iterations), _MOST_SUMMED):
                totals.add(Iterations.of_summaries(iterations[start : start + _MOST_SUMMED]))
        self._unsummed.clear()

    def _append_times(self, phase: str, iterations: list[Summary]) -> None:
        """An iteration's place in the file is its number."""
        if phase not in self._times:
            self._times[phase] = IntFile(times_path(self._folder, self._rank, len(self._times)))
        by_number = {each[1]: _packed(each) for each in iterations}
        numbers = range(len(self._times[phase]), iterations[-1][1] + 1)
        self._times[phase].extend([by_number.get(number, UNFINISHED) for number in numbers])

    def flush(self) -> None:
        """If the disk fails, nothing is lost, and the next call tries again."""
        self._take_new()
        for times in self._times.values():
            times.flush()
        self._urgent |= self._peak_has_risen()
        if self._urgent or (self._changed and self._pace.wait_s <= 0):
            self._write()

    def _peak_has_risen(self) -> bool:
        """On the CPU the peak creeps up by pages, which can wait for the next turn."""
        peak_bytes = Iteration._make(next(reversed(self._latest.values()))).peak_bytes if self._latest else None
        if peak_bytes is None or peak_bytes <= self._peak_bytes * (1.001 if self._on_cpu else 1):
            return False
        self._peak_bytes = peak_bytes
        return True

    def _write(self) -> None:
        began_s, encoder = time.thread_time(), Encoder()
        self._sum()
        totals = msgspec.to_builtins((self._totals, self._details.totals()))
        facts = Fact("totals", totals), Fact("timed_phases", list(self._times))
        lines: list[Line] = [*facts, *self._latest.values(), *self._incidents, *self._end]
        replace(self._path, [self._head, *self._facts.values(), *map(encoder.encode, lines)])
        self._urgent = self._changed = False
        self._pace.done(time.thread_time() - began_s)

    def close(self, whole: bool) -> None:
        """A digest that lacks some of its record is removed, so that nothing is worked out from it."""
        if not whole or self._urgent:
            with contextlib.suppress(OSError):
                self._path.unlink()


def _unless_disturbed(iteration: Summary, disturbed: list[range]) -> Summary:
    if any(iteration[1] in each for each in disturbed):
        return (*iteration[:5], iteration[5] | CAPTURED, *iteration[6:])
    return iteration
