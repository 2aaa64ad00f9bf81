"""`step_time_summary.csv`: a row for each config."""

from __future__ import annotations

from rankprof.analysis.results import Results
from rankprof.exporters.csv_text import cell

NAME = "step_time_summary.csv"


def render(runs: list[Results]) -> str | None:
    rows = sorted((each.run.config, each.iteration_ns) for each in runs if each.iteration_ns is not None)
    lines = [f"{cell(config)},{round(ns) / 1e6!r}\n" for config, ns in rows]
    return "optimization_config,iteration_time_ms\n" + "".join(lines) if lines else None
