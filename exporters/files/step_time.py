"""`step_time_summary.csv`: a row for each config."""

from __future__ import annotations

from rankprof.analysis.report import Report
from rankprof.exporters.files.csv_text import cell

NAME = "step_time_summary.csv"


def render(reports: list[Report]) -> str | None:
    whole = ((each.config, each.main.step_ns) for each in reports if each.main is not None and not each.main.unheard)
    rows = sorted((config, ns) for config, ns in whole if ns is not None)
    lines = [f"{cell(config)},{round(ns) / 1e6!r}\n" for config, ns in rows]
    return "optimization_config,iteration_time_ms\n" + "".join(lines) if lines else None
