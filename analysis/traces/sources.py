"""Finds the traces and dumps that some paths stand for, and tells them apart by their content."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from rankprof.analysis.traces import ascend
from rankprof.analysis.traces.chrome import read_chrome
from rankprof.analysis.traces.model import Trace, TraceError
from rankprof.analysis.traces.unpacking import check_packing, start_of
from rankprof.schema import RECORD_PATTERN

CHROME, ASCEND, DUMP = "chrome", "ascend", "dump"
_DEPTH = 3  # of folders below the one that is given
_START_BYTES = 1 << 16
_PACKED_TIMES = 12  # about how much a gzipped trace unpacks
_LABEL = re.compile(r"(?:^|[-_])(?:dp|tp|pp|cp)\d+(?:[-_]|$)")
_RANK_IN_NAME = re.compile(r"rank[-_]?(\d{1,7})(?!\d)", re.IGNORECASE)


class Source(NamedTuple):
    """One rank's file or folder."""

    path: Path
    format: str
    config: str  # the nearest folder that is named like a config, or else the one that was given
    rank: int | None = None  # if a run's record tells it
    on_cpu: bool = False  # the job is known to have no accelerator, so its operators are its work

    @property
    def size_bytes(self) -> int:
        files = [self.path] if self.path.is_file() else [*self.path.glob("*"), *self.path.glob(f"{ascend.OUTPUT}/*")]
        return sum(
            each.stat().st_size * (_PACKED_TIMES if each.suffix == ".gz" else 1) for each in files if each.is_file()
        )


class Sources(NamedTuple):
    found: list[Source]
    others: list[str]  # the paths that hold no trace: runs, or mistakes
    problems: list[str]  # one line for each file that looks like a trace and cannot be used


def find_sources(paths: Iterable[str]) -> Sources:
    sources, seen = Sources([], [], []), set()
    for given in paths:
        path, problems = Path(os.path.expanduser(given)), len(sources.problems)
        found = [] if is_run(path) else list(sources_in(path, sources.problems))
        if not found and len(sources.problems) == problems:
            sources.others.append(given)
        for each in found:
            if each.path.resolve() not in seen:
                seen.add(each.path.resolve())
                sources.found.append(each)
    return sources


def is_run(path: Path) -> bool:
    if not os.path.isdir(path):
        return path.match(RECORD_PATTERN)
    return any(path.glob(RECORD_PATTERN)) or any(path.glob(f"*/{RECORD_PATTERN}"))


def sources_in(path: Path, problems: list[str], config: str | None = None, depth: int = 0) -> Iterator[Source]:
    try:
        if depth == 0 and path.exists():  # the rank's number is in the folder around Ascend's files
            path = path.parent if path.name == ascend.KERNELS or path.parent.name == ascend.OUTPUT else path
            path = path.parent if path.name == ascend.OUTPUT else path
        holder = Path(os.path.abspath(path)).parent
        if path.is_file():
            if (kind := _format(path, is_given=depth == 0)) is not None:
                yield Source(path, kind, config or holder.name or "trace")
        elif path.is_dir() and ascend.is_rank_folder(path):
            yield Source(path, ASCEND, config or holder.name or "trace")
        elif path.is_dir() and depth <= _DEPTH and not any(path.glob(RECORD_PATTERN)):
            name = Path(os.path.abspath(path)).name
            for child in sorted(each for each in path.iterdir() if not each.name.startswith(".")):
                yield from sources_in(child, problems, name if not config or _LABEL.search(name) else config, depth + 1)
    except TraceError as error:
        problems.append(str(error))
    except OSError as error:
        problems.append(f"{path} cannot be read: {error.strerror}")


def _format(path: Path, is_given: bool) -> str | None:
    start = start_of(path, _START_BYTES).removeprefix(b"\xef\xbb\xbf").lstrip()
    if start.startswith(b"PK\x03\x04") or start[257:262] == b"ustar":
        if is_given:
            raise TraceError(f"{path} is a zip or tar archive; unpack it, and give the folder")
        return None
    if start.startswith(b"SQLite format 3\0"):
        return ASCEND if is_given or path.match(ascend.DATABASES) else None
    if re.match(rb"\x80[\x02-\x05]", start):
        return DUMP if is_given or re.search(rb"entries|pg_config|profiling_name", start) else None
    if start.startswith(b"{") and re.search(
        rb'"(traceEvents|schemaVersion|deviceProperties|distributedInfo)"\s*:', start
    ):
        return CHROME
    keys = rb"pg_status|pg_config|profiling_name|collective_seq_id" + rb"|entries" * is_given
    if start.startswith((b"{", b"[")) and re.search(rb'"(%b)"\s*:' % keys, start):
        return DUMP
    if start.startswith(b"[") and re.search(rb'"ph"\s*:', start):
        return CHROME
    if path.suffix == ".gz" and (is_given or path.name.endswith(".json.gz")):
        check_packing(path)
    if not start and path.name.endswith((".json", ".json.gz")):
        raise TraceError(f"{path} is empty or blank, so it is not a trace")
    return None


def read_trace(source: Source) -> Trace:
    try:
        trace = (ascend.read_ascend if source.format == ASCEND else read_chrome)(source.path).finish()
    except OSError as error:
        raise TraceError(f"{source.path} cannot be read: {error.strerror}") from None
    if not len(trace.events.start_ns) and not len(trace.ranges.start_ns):
        raise TraceError("; ".join([f"{source.path} has no kernels and no PyTorch operators", *trace.notes.warnings]))
    if source.rank is not None:
        trace.notes.rank = source.rank
    elif trace.notes.rank is None and (named := _RANK_IN_NAME.search(source.path.name)):
        trace.notes.rank = int(named[1])
    return trace
