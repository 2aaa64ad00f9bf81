"""Writes a run's exports from inside its job, from the ranks' digests.

A scheduler's SIGTERM ends a rank at once, and we leave that so. Rank 0 therefore keeps the exports up to date as the
job runs. They are written for the last time by the last rank to close or, if a signal ended the ranks, by the launcher.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import time
from array import array
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Callable

import orjson

from rankprof import provisional
from rankprof.analysis.record import Record, read_header
from rankprof.analysis.results import Results, results_from
from rankprof.analysis.run import Run
from rankprof.analysis.throughput import Throughput, Totals, throughput_from
from rankprof.analysis.timings import PhaseTimings
from rankprof.analysis.totals import RankTotals
from rankprof.digests import Pace, times_path
from rankprof.export import lay_out
from rankprof.files import replace
from rankprof.hooks.guard import guard, guarded_cleanup
from rankprof.hooks.writer import FLUSH_EVERY_S
from rankprof.schema import DIGEST_FOLDER, RECORD_PATTERN

Pause = Callable[[], None]

_WORK_AT_ONCE_S = 0.001
_REST_S = 0.02


class GiveUp(Exception):
    """A `Pause` raises this to end an export, which leaves the remaining files as they were."""


def results_in(folder: Path, pause: Pause, keep_progress: bool = False) -> Results | None:
    """None if a rank that has a record has no digest. `pause` is called between short spells of work."""
    names = sorted(path.name for path in folder.glob(RECORD_PATTERN))
    if not names or not all((folder / DIGEST_FOLDER / name).exists() for name in names):
        return None
    records, totals = [], {}
    for name in names:
        records.append(_read_digest(folder, name))
        totals[records[-1].rank] = RankTotals.from_fact(records[-1].fact("totals", dict) or {})
        pause()
    run = Run(records)
    run.phases = list(dict.fromkeys(name for record in records for name in record.texts("timed_phases")))
    timings = functools.partial(_timings, run, pause, keep_progress)
    return results_from(run, totals, timings, functools.partial(_throughput, run, totals))


def write(results: Results, folder: Path, pause: Pause) -> None:
    """The two tables come first, and are small."""
    provisional.write({path: _encoded(text, pause) for path, text in lay_out([results]).files.items()}, folder)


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


def _timings(run: Run, pause: Pause, keep_progress: bool, name: str, records: list[Record]) -> PhaseTimings:
    """It goes on from the last merge that was kept, so its work does not grow with the run."""
    folder, size = records[0].path.parent, array("q").itemsize
    paths = {each.rank: times_path(folder, each.rank, each.texts("timed_phases").index(name)) for each in records}
    captured = [range(first - 1, last + 2) for phase, first, last in run.captured if phase == name]
    kept = paths[records[0].rank].with_suffix(".merged")
    conditions = [list(paths), [[each.start, each.stop] for each in captured]]

    def read(rank: int, start: int, stop: int) -> array[int]:
        with paths[rank].open("rb") as file:
            file.seek(start * size)
            return array("q", file.read((stop - start) * size))

    timings = _kept_merge(kept, name, conditions) or PhaseTimings(name, paths)
    timings.merge(range(min(path.stat().st_size for path in paths.values()) // size), read, captured, pause)
    if keep_progress:
        state = [conditions, list(timings.sums_ns.items()), timings.gated, timings.merged, timings.warmups]
        replace(kept, [orjson.dumps(state), b"\n", timings.places.tobytes(), timings.slowest_ns.tobytes()])
    return timings


def _kept_merge(path: Path, name: str, conditions: object) -> PhaseTimings | None:
    """None if there is none, or if the phase's ranks or captures have changed since."""
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        earlier, sums_ns, *counts = orjson.loads(file.readline())
        if earlier == conditions:
            timings, both = PhaseTimings(name, ()), array("q", file.read())
            timings.sums_ns, (timings.gated, timings.merged, timings.warmups) = dict(sums_ns), counts
            timings.places, timings.slowest_ns = both[: len(both) // 2], both[len(both) // 2 :]
            return timings
    return None


def _throughput(run: Run, totals: dict[int, RankTotals], phase: str) -> Throughput:
    """The ranks' sums cover the same iterations only if their counts are the same."""
    own = {each: totals[each.rank].phases[phase] for each in run.records if phase in totals[each.rank].phases}
    if len({each.count for each in own.values()}) > 1:
        return Throughput(None, None)
    sums = {record: Totals(each.time_ns, each.tokens, each.flops) for record, each in own.items()}
    return throughput_from(sums, run.label, complete=not run.missing_ranks)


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
        while not self._ended.wait(max(FLUSH_EVERY_S, pace.wait_s)) and not guard.shut:
            began_s = self._rested_at_s = time.thread_time()
            # The writer has warned of any trouble with the disk, and the next turn may do better.
            with contextlib.suppress(OSError, ValueError, GiveUp):
                folder = self._folder()
                if folder is not None and (results := results_in(folder, self._pause, keep_progress=True)):
                    write(results, folder, self._pause)
            pace.done(time.thread_time() - began_s)

    def _pause(self) -> None:
        if time.thread_time() - self._rested_at_s > _WORK_AT_ONCE_S:
            self._ended.wait(_REST_S)
            self._rested_at_s = time.thread_time()
        if self._ended.is_set():
            raise GiveUp

    def stop(self) -> None:
        self._ended.set()
        self._thread.join(FLUSH_EVERY_S)
