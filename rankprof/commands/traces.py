"""What the commands that read kernel traces share."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import subprocess
import sys
from collections.abc import Iterator

from rankprof.analysis.kernel_report import RankKernels, RankTables
from rankprof.analysis.mapping import Mapper
from rankprof.analysis.runs.run import Run
from rankprof.analysis.traces import ascend
from rankprof.analysis.traces.captures import latest_sources, read_captures
from rankprof.analysis.traces.diagnosis import nothing_read
from rankprof.analysis.traces.model import TraceError
from rankprof.analysis.traces.ranks import TraceSet, read_ranks
from rankprof.analysis.traces.sources import DUMP, Source, Sources, is_run
from rankprof.analysis.wording import ranks
from rankprof.commands import BadInput, user_path
from rankprof.text import say

_ANALYSE = "import sys; from torch_npu.profiler.profiler import analyse; analyse(sys.argv[1])"


@contextlib.contextmanager
def as_bad_input() -> Iterator[None]:
    try:
        yield
    except TraceError as error:
        raise BadInput(str(error)) from None


@contextlib.contextmanager
def or_traces(paths: list[str]) -> Iterator[None]:
    """Around opening a run. Its errors name only records, and the user may have meant traces."""
    try:
        yield
    except BadInput as error:
        if all(os.path.exists(user_path(path)) and not is_run(user_path(path)) for path in paths):
            raise BadInput(f"{error}; and no kernel trace or Flight Recorder dump was found there") from None
        raise


def _say_notes(traces: TraceSet) -> None:
    missing = [f"there is no trace of {ranks(traces.missing_ranks)}"] if traces.missing_ranks else []
    for note in (*traces.notes, *missing):
        say(note)


def _without_dumps(sources: Sources) -> list[Source]:
    found = [each for each in sources.found if each.format != DUMP]
    if sources.found and not found:
        raise BadInput(f"{sources.found[0].path} is a Flight Recorder dump, which has no kernels; try rankprof report")
    return found


def kernels_in(sources: Sources, mapper: Mapper) -> list[RankKernels]:
    with as_bad_input():
        traces = read_ranks(_without_dumps(sources), mapper)
        if not traces.kernels.ranks:
            raise nothing_read([*sources.problems, *traces.errors])
    _say_notes(traces._replace(notes=[*sources.problems, *traces.errors, *traces.notes]))
    if not any(each.is_whole for each in traces.kernels.ranks):
        raise BadInput(f"{traces.kernels.ranks[0].path} is truncated, so it cannot be compared with another trace")
    return traces.kernels.ranks


def tables_in(sources: Sources, config: str | None, mapper: Mapper) -> tuple[dict[str, list[RankTables]], list[str]]:
    """The tables by config, and one line for each trace that gave none."""
    by_config: dict[str, list[Source]] = {}
    for source in _without_dumps(sources):
        by_config.setdefault(config or source.config, []).append(source)
    tables, errors = {}, [*sources.problems]
    for name, own in by_config.items():
        with as_bad_input():
            traces = read_ranks(own, mapper, with_tables=True)
        _say_notes(traces)
        tables[name] = traces.tables
        errors += traces.errors
        errors += (f"{each.path} has no kernels, so it has no rows" for each in traces.kernels.ranks if not each.time)
        if any(each.steps > 1 for each in traces.kernels.ranks if each.time):
            say(f"{name}: step_trace_time_summary.csv has each trace's last step, and the other tables have all steps")
    return tables, errors


def captured(run: Run, mapper: Mapper, with_tables: bool = False, request: int | None = None) -> TraceSet:
    """A capture that cannot be read gets a warning, as the run has its other figures."""
    traces = read_captures(run, mapper, with_tables, request)
    for note in (*traces.errors, *traces.notes):
        say(f"warning: {note}")
    return traces


def analyse_ascend_captures(run: Run, request: int | None = None) -> None:
    """A rank leaves Ascend's raw data, since analysing it would hold up the job. Only the vendor's code reads that."""
    raw = [
        each.path for each in latest_sources(run, [], request) if each.path.is_dir() and ascend.is_unanalysed(each.path)
    ]
    for path in raw if raw and importlib.util.find_spec("torch_npu") else ():
        say(f"analysing {path} with torch_npu")
        # If it fails, reading the folder says that it is still raw.
        subprocess.run(
            [sys.executable, "-c", _ANALYSE, str(path)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
