"""Opens one run for a program."""

from __future__ import annotations

import os
import warnings
from typing import Any

from rankprof.analysis.api_tables import table_of
from rankprof.analysis.figures.engine import report_from, totals_of
from rankprof.analysis.readers.decoder import RecordError
from rankprof.analysis.runs.folders import Found, find_runs
from rankprof.analysis.runs.run import Run
from rankprof.analysis.wording import listed, ranks
from rankprof.text import one_line


class LoadedRun(Run):
    """What `rankprof.load` gives. `docs/api.md` says which of its attributes are public."""

    @property
    def throughput(self) -> dict[str, dict[str, float | None]]:
        """For each phase, the whole job's `tokens_per_s` and `flops_per_s`."""
        phases = report_from(totals_of(self)).phases
        return {phase.name: {f"{name}_per_s": phase.rates[name] for name in ("tokens", "flops")} for phase in phases}

    def table(self, name: str) -> dict[str, list[Any]]:
        """A dict of equally long columns, ready for `pandas.DataFrame`. What was not measured is None."""
        names, rows = table_of(self, name)
        columns: dict[str, list[Any]] = {column: [] for column in names}
        for row in rows:
            for column, value in zip(columns.values(), row):
                column.append(value)
        return columns


def only_run(found: Found) -> Run:
    runs, errors = found
    if not runs:
        raise RecordError(one_line("; ".join(errors)))
    if len(runs) > 1:
        named = listed([f"{run.id} ({run.records[0].path})" for run in runs])
        raise RecordError(one_line(f"these are {len(runs)} different runs, which are never merged: {named}"))
    return runs[0]


def load_one(paths: list[str | os.PathLike[str]]) -> LoadedRun:
    found = find_runs(paths)
    run, errors = only_run(found), found.errors
    missing = [f"no record of {ranks(run.missing_ranks)}"] if run.missing_ranks else []
    for problem in (*errors, *run.damage, *missing):
        warnings.warn(one_line(problem), stacklevel=3)
    return LoadedRun(run.records)
