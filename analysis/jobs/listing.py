"""The runs that lie in one folder. Until one is opened, only a header of it has been read."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import NamedTuple

from rankprof.analysis.mapping import Mapper
from rankprof.analysis.readers.decoder import RecordError
from rankprof.analysis.readers.record import Record, read_header
from rankprof.analysis.report import RunEntry
from rankprof.analysis.runs.folders import find_runs
from rankprof.analysis.runs.rank_status import last_line_ns
from rankprof.analysis.runs.run import Run
from rankprof.schema import RECORD_PATTERN, SIGTERM_SUFFIX, TRAIN, UNFINISHED, Header

_LAST_WRITE_NS = 3 * 10**9  # a live rank says what time it is more often than this


class Listed(NamedTuple):
    folder: Path
    files: list[Path]
    header: Header

    def open(self, mapper: Mapper, only_one_rank: bool = False) -> Run:
        runs, errors = find_runs(self.files[:1] if only_one_rank else self.files, mapper)
        if not runs:
            raise RecordError(errors[0])
        return runs[0]


def listed_in(root: Path, errors: list[str]) -> list[Listed]:
    """Oldest first. `root` may also be a run's own folder, which stands for the folder that holds it."""
    if not root.is_dir():
        raise RecordError(f"{root} {'is not a folder' if root.exists() else 'does not exist'}")
    root, found = root.resolve().parent if any(root.glob(RECORD_PATTERN)) else root, []
    try:
        folders = sorted(each for each in root.iterdir() if not each.is_symlink() and os.path.isdir(each))
    except OSError as error:
        raise RecordError(f"{root} cannot be read: {error.strerror}") from None
    for folder in folders:
        for file in (files := sorted(folder.glob(RECORD_PATTERN))):
            try:
                found.append(Listed(folder, files, read_header(file)))
                break
            except RecordError as error:
                errors.append(str(error))
    return sorted(found, key=lambda each: each.header.wall_ns)


def beside(run: Run) -> list[Listed]:
    """The other runs in the folder that holds this one."""
    folder = run.records[0].path.parent.resolve()
    with contextlib.suppress(RecordError, OSError):
        if folder.name == run.id:  # otherwise it is a copy, among folders of any kind
            return [each for each in listed_in(folder, []) if each.header.run_id != run.id]
    return []


def start_ns(run: Run) -> int:
    """In Unix time, as is the next. It is when the first of its processes started."""
    return min(each.header.wall_ns + min(0, each.fact("process_start_ns", int) or 0) for each in run.records)


def end_ns(run: Run) -> int:
    return max(map(_end_ns, run.records))


def _end_ns(record: Record) -> int:
    """A killed rank leaves no last line. Its file's time then counts only if it fits, since a copy has a later one."""
    said_ns, files_ns = last_line_ns(record), [record.modified_ns]
    with contextlib.suppress(OSError):
        files_ns.append(record.path.with_suffix(SIGTERM_SUFFIX).stat().st_mtime_ns)
    return max([said_ns, *(ns for ns in files_ns if record.end is None and ns < said_ns + _LAST_WRITE_NS)])


def role_of(run: Run) -> str | None:
    names = dict.fromkeys(name for each in run.records if (name := each.fact("role", str)))
    return ", ".join(names) or None


def entry_of(run: Run) -> RunEntry:
    phase = TRAIN if TRAIN in run.phases else next(iter(run.phases), None)
    tables = (each.phases[phase] for each in run.records if phase in each.phases)
    iterations = max((int((table["flags"] & UNFINISHED == 0).sum()) for table in tables), default=0)
    times = start_ns(run), end_ns(run) - start_ns(run)
    return RunEntry(
        run.id, run.status, *times, run.world_size, run.config, run.workload["script"], role_of(run), phase, iterations
    )
