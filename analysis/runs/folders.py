"""Finds the records that some paths stand for, and sorts them into runs."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from rankprof.analysis.mapping import Mapper, one_by_one
from rankprof.analysis.readers.decoder import RecordError
from rankprof.analysis.readers.record import Record, read_header
from rankprof.analysis.runs.rank_status import last_line_ns
from rankprof.analysis.runs.run import Run
from rankprof.schema import RECORD_PATTERN, Header, latest_link


class Found(NamedTuple):
    runs: list[Run]
    errors: list[str]  # one line for each path or file that could not be used


class Follower:
    """Reads each byte of a growing run once, and holds only its latest iterations."""

    def __init__(self, keep: int) -> None:
        self._keep = keep
        self._records: dict[Path, Record] = {}

    def header(self, path: Path) -> Header:
        return self._records[path].header if path in self._records else read_header(path)

    def record(self, path: Path, header: Header) -> Record:
        if path in self._records:
            self._records[path].read_on()
        if path not in self._records or self._records[path].started_again:
            self._records[path] = Record(path, header, self._keep)
        return self._records[path]

    def forget_all_but(self, run: Run) -> None:
        self._records = {record.path: record for record in run.records}


def find_runs(
    paths: Iterable[str | os.PathLike[str]], mapper: Mapper = one_by_one, follower: Follower | None = None
) -> Found:
    """Files join one run only if their run ids and world sizes are the same, whichever folders they are in."""
    header_of, record_of = (read_header, Record) if follower is None else (follower.header, follower.record)
    errors: list[str] = []
    by_run: dict[tuple[str, int], dict[int, tuple[Path, Header]]] = {}
    for given in paths:
        try:
            files = _files(Path(os.path.expanduser(given)))
        except RecordError as error:
            errors.append(str(error))
            continue
        except OSError as error:
            errors.append(f"{given} cannot be read: {error.strerror}")
            continue
        for path in files:
            try:
                header = header_of(path)
                _add(by_run.setdefault((header.run_id, header.world_size), {}), path, header)
            except RecordError as error:
                errors.append(str(error))
    runs = []
    for chosen in ([ranks[rank] for rank in sorted(ranks)] for ranks in by_run.values()):
        size_bytes = sum(path.stat().st_size for path, _ in chosen if path.exists())
        records = list(mapper("reading records", lambda file: record_of(*file), chosen, size_bytes))
        runs.append(Run(_with_ranks_still_starting(records)))
    return Found(runs, errors)


def _add(ranks: dict[int, tuple[Path, Header]], path: Path, header: Header) -> None:
    if header.rank in ranks:
        other_path, other = ranks[header.rank]
        if other != header:
            raise RecordError(f"{path} is left out: {other_path} is another record of rank {header.rank} in its run")
        if other_path.stat().st_size >= path.stat().st_size:  # two copies, taken at different times
            return
    ranks[header.rank] = path, header


def _files(path: Path) -> list[Path]:
    if not path.exists():
        raise RecordError(f"{path} does not exist")
    if not path.is_dir():
        return [path]
    files = _records_in(path) or _records_in(latest_link(path)) or _newest_run(path)
    if not files:
        raise RecordError(f"{path} holds no rankprof record ({RECORD_PATTERN}), and no folder of them")
    return files


def _with_ranks_still_starting(records: list[Record]) -> list[Record]:
    """A rank that has yet to train keeps a short record in a folder beside the run's, if it fails or peers wait."""
    first, present = records[0], {record.rank for record in records}
    launch = first.fact("launch", str)
    if len(present) == first.header.world_size or launch is None or not re.fullmatch(r"[\w-]{1,64}", launch):
        return records
    # Launches across hosts may have the same name. Their folders are then numbered, and their times tell them apart.
    began_ns = first.header.wall_ns + min(0, first.fact("process_start_ns", int) or 0)
    ended_ns, starting = max(map(last_line_ns, records)), {}
    for path in sorted(first.path.parent.resolve().parent.glob(f"{launch}*/{RECORD_PATTERN}")):
        with contextlib.suppress(RecordError):
            header = read_header(path)
            if header.rank not in present and header.world_size == first.header.world_size:
                record = Record(path, header._replace(run_id=first.header.run_id))
                if header.wall_ns < ended_ns and last_line_ns(record) > began_ns:
                    starting[header.rank] = record
    return sorted([*records, *starting.values()], key=lambda record: record.rank)


def _records_in(folder: Path) -> list[Path]:
    return sorted((folder.resolve() if folder.is_symlink() else folder).glob(RECORD_PATTERN))


def _newest_run(root: Path) -> list[Path]:
    """For a folder that has lost its link, as copies often do."""

    def started_ns(files: list[Path]) -> int:
        for file in files:
            with contextlib.suppress(RecordError):
                return read_header(file).wall_ns
        return 0

    runs = [files for folder in sorted(root.iterdir()) if folder.is_dir() and (files := _records_in(folder))]
    return max(runs, key=started_ns, default=[])
