"""Writes a run's exports from inside its job, from the ranks' digests.

A scheduler's SIGTERM ends a rank at once, and we leave that so. Rank 0 therefore keeps the exports up to date as the
job runs. They are written for the last time by the last rank to close or, if a signal ended the ranks, by the launcher.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Callable

import orjson

from rankprof.analysis.record import Record, read_header
from rankprof.analysis.results import Results, results_from
from rankprof.analysis.run import Run
from rankprof.analysis.throughput import Throughput, Totals, throughput_from
from rankprof.analysis.timings import MergeSums, PhaseTimings
from rankprof.analysis.totals import RankTotals
from rankprof.export import lay_out
from rankprof.files import replace
from rankprof.hooks.core.guard import guard, guarded_cleanup
from rankprof.hooks.record.writer import FLUSH_EVERY_S
from rankprof.int_file import ITEM_BYTES, IntFile
from rankprof.job import provisional
from rankprof.job.digests import Pace, times_path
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
    """It goes on from the last merge that was kept, so neither its work nor its memory grows with the run."""
    folder = records[0].path.parent
    paths = {each.rank: times_path(folder, each.rank, each.texts("timed_phases").index(name)) for each in records}
    count = min(path.stat().st_size for path in paths.values()) // ITEM_BYTES
    captured = [range(first - 1, last + 2) for phase, first, last in run.captured if phase == name]
    kept = paths[records[0].rank].with_suffix(".merged")
    conditions = [list(paths), [[each.start, each.stop] for each in captured]]
    sums = _kept_sums(kept, conditions) or MergeSums(dict.fromkeys(paths, 0))
    columns = [IntFile(kept.with_suffix(suffix), sums.timed) for suffix in (".places", ".slowest")]

    def store_and_pause() -> None:
        for column in columns if keep_progress else ():
            column.flush()
        pause()

    timings = PhaseTimings(name, sums, *columns)
    timings.merge(range(count), lambda rank, part: IntFile(paths[rank], count)[part], captured, store_and_pause)
    if keep_progress:
        store_and_pause()
        replace(kept, [orjson.dumps([conditions, {**vars(sums), "by_rank_ns": list(sums.by_rank_ns.items())}])])
    return timings


def _kept_sums(path: Path, conditions: object) -> MergeSums | None:
    """None if there are none, or if the phase's ranks or captures have changed since."""
    with contextlib.suppress(FileNotFoundError):
        earlier, fields = orjson.loads(path.read_bytes())
        if earlier == conditions:
            return MergeSums(**{**fields, "by_rank_ns": dict(fields["by_rank_ns"])})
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
        while not self._ended.wait(max(FLUSH_EVERY_S, pace.wait_s)) and not guard.disabled:
            began_s = self._rested_at_s = time.thread_time()
            # The writer has warned of any trouble with the disk, and the next turn may do better.
            with contextlib.suppress(OSError, ValueError, GiveUp):
                self._refresh()
            pace.done(time.thread_time() - began_s)

    def _refresh(self) -> None:
        folder = self._folder()
        if folder is not None and (results := results_in(folder, self._pause, keep_progress=True)):
            write(results, folder, self._pause)

    def _pause(self) -> None:
        if time.thread_time() - self._rested_at_s > _WORK_AT_ONCE_S:
            self._ended.wait(_REST_S)
            self._rested_at_s = time.thread_time()
        if self._ended.is_set():
            raise GiveUp

    def stop(self) -> None:
        self._ended.set()
        self._thread.join(FLUSH_EVERY_S)
