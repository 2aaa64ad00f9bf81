"""Opens one run for a program."""

from __future__ import annotations

import os
import warnings

from rankprof.analysis.decoder import RecordError
from rankprof.analysis.folders import Found, find_runs
from rankprof.analysis.run import Run
from rankprof.exporters.wording import listed, ranks
from rankprof.text import one_line


def only_run(found: Found) -> Run:
    runs, errors = found
    if not runs:
        raise RecordError(one_line("; ".join(errors)))
    if len(runs) > 1:
        named = listed([f"{run.id} ({run.records[0].path})" for run in runs])
        raise RecordError(one_line(f"these are {len(runs)} different runs, which are never merged: {named}"))
    return runs[0]


def load_one(paths: list[str | os.PathLike[str]]) -> Run:
    found = find_runs(paths)
    run, errors = only_run(found), found.errors
    missing = [f"no record of {ranks(run.missing_ranks)}"] if run.missing_ranks else []
    for problem in (*errors, *run.damage, *missing):
        warnings.warn(one_line(problem), stacklevel=3)
    return run
