"""Writes a run's exports from inside its job, from the ranks' digests.

A scheduler's SIGTERM ends a rank at once, and we leave that so. Rank 0 therefore keeps the exports up to date as the
job runs. They are written for the last time by the last rank to close or, if a signal ended the ranks, by the launcher.
"""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Callable

import msgspec

from rankprof.analysis.figures.details import DetailTotals
from rankprof.analysis.figures.engine import Totals, report_from
from rankprof.analysis.figures.phases import Measured
from rankprof.analysis.figures.totals import PhaseTotals
from rankprof.analysis.readers.record import Record, read_header
from rankprof.analysis.report import Report
from rankprof.analysis.runs.run import Run
from rankprof.export import lay_out
from rankprof.hooks.core.guard import guard, guarded_cleanup
from rankprof.hooks.record.writer import FLUSH_EVERY_S
from rankprof.job import provisional
from rankprof.job.digests import Pace
from rankprof.job.merging import merged_timings
from rankprof.schema import DIGEST_FOLDER, RECORD_PATTERN

Pause = Callable[[], None]
_RankTotals = tuple[dict[str, PhaseTotals], DetailTotals]

_WORK_AT_ONCE_S = 0.001
_REST_S = 0.02


class GiveUp(Exception):
    """A `Pause` raises this to end an export, which leaves the remaining files as they were."""


FAILURES = (OSError, ValueError, msgspec.DecodeError, GiveUp)  # an export that ends in these is no error of ours


def report_in(folder: Path, pause: Pause, keep_progress: bool = False) -> Report | None:
    """None if a rank that has a record has no digest. `pause` is called between short spells of work."""
    names = sorted(path.name for path in folder.glob(RECORD_PATTERN))
    if not names or not all((folder / DIGEST_FOLDER / name).exists() for name in names):
        return None
    records, own, details = [], {}, {}
    for name in names:
        records.append(record := _read_digest(folder, name))
        own[record.rank], details[record.rank] = msgspec.convert(record.fact("totals", list), _RankTotals)
        pause()
    run, phases = Run(records), {}
    for phase in dict.fromkeys(name for record in records for name in record.texts("timed_phases")):
        timings = merged_timings(run, phase, pause, keep_progress)
        # A rank's running totals are of the merged iterations only if it has timed no others.
        totals = {rank: own[rank][phase] for rank in timings.ranks}
        phases[phase] = Measured(
            timings, totals if {each.count for each in totals.values()} == {len(timings.places)} else {}
        )
    return report_from(Totals(run, own, phases, details))


def write(report: Report, folder: Path, pause: Pause) -> None:
    """The two tables come first, and are small."""
    provisional.write({path: _encoded(text, pause) for path, text in lay_out([report]).files.items()}, folder)


def _read_digest(folder: Path, name: str) -> Record:
    path = folder / DIGEST_FOLDER / name
    digest = Record(path, read_header(path))
    digest.path = folder / name  # what has become of the rank is told from its record's file
    digest.modified_ns = digest.path.stat().st_mtime_ns
    return digest


def _encoded(text: Iterable[str], pause: Pause) -> Iterator[bytes]:
    if isinstance(text, str):
        yield text.encode()
        return
    for piece in text:
        yield piece.encode()
        pause()


class Refresher:
    """Rank 0's thread. It works in short spells, so that it never keeps Python's lock from training for long."""

    def __init__(self, folder: Callable[[], Path | None]) -> None:
        self._folder = folder
        self._ended = threading.Event()
        self._rested_at_s = 0.0  # by the thread's CPU time
        self._thread = threading.Thread(target=self._run, name="rankprof-exports", daemon=True)
        self._thread.start()

    @guarded_cleanup
    def _run(self) -> None:
        pace = Pace(usual_s=20, share=5e-4)
        while not self._ended.wait(max(FLUSH_EVERY_S, pace.wait_s)) and not guard.disabled:
            began_s = self._rested_at_s = time.thread_time()
            # The writer has warned of any trouble with the disk, and the next turn may do better.
            with contextlib.suppress(*FAILURES):
                self._refresh()
            pace.done(time.thread_time() - began_s)

    def _refresh(self) -> None:
        folder = self._folder()
        if folder is not None and (report := report_in(folder, self._pause, keep_progress=True)):
            write(report, folder, self._pause)

    def _pause(self) -> None:
        if time.thread_time() - self._rested_at_s > _WORK_AT_ONCE_S:
            self._ended.wait(_REST_S)
            self._rested_at_s = time.thread_time()
        if self._ended.is_set():
            raise GiveUp

    def stop(self) -> None:
        self._ended.set()
        self._thread.join(FLUSH_EVERY_S)
