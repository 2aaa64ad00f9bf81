"""Captures a few iterations of each config in a sweep, and joins the kernel tables of all configs."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from pathlib import Path

from rankprof.analysis.runs.folders import find_runs
from rankprof.analysis.runs.run import Run
from rankprof.commands.long_work import long_work
from rankprof.commands.traces import analyse_ascend_captures, captured
from rankprof.export import lay_out_kernels
from rankprof.settings import Settings, parse_range
from rankprof.text import say


def capture_variables(iterations: int, env: Mapping[str, str]) -> dict[str, str]:
    """For one iteration that follows the timed ones. The iteration before a capture is not timed either."""
    try:
        warmup = parse_range(env.get("RANKPROF_WARMUP", ""))[0]
    except ValueError:
        warmup = Settings().warmup
    return {
        "RANKPROF_CAPTURE": str(warmup + iterations + 1),
        "RANKPROF_CAPTURE_WITH": env.get("RANKPROF_CAPTURE_WITH") or "shapes",
    }


def has_answered(run: Run | None) -> bool:
    """Whether every rank has written its capture, or has said why it cannot."""
    return run is not None and all(any(each.done or each.refusal for each in record.captures) for record in run.records)


def kernel_files(folders: Iterable[Path], expected: bool) -> dict[Path, Iterable[str]]:
    """`folders` has one run for each config. Those with no capture add nothing."""
    tables = {}
    with long_work() as mapper:
        for run in (run for folder in folders for run in find_runs([folder], mapper).runs):
            analyse_ascend_captures(run)
            tables[run.config] = captured(run, mapper, with_tables=True).tables
            if expected and not tables[run.config]:
                say(f"{run.config} has no kernel tables: its job ended before the capture, or the capture failed")
    return lay_out_kernels(tables, with_peaks=False)
