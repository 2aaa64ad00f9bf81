"""`peak_memory.csv`: a row for each config and rank."""

from __future__ import annotations

from rankprof.analysis.report import Report
from rankprof.exporters.files.csv_text import cell

NAME = "peak_memory.csv"


def render(reports: list[Report]) -> str | None:
    peaks = ((each.config, rank, own) for each in reports for rank, own in each.ranks.items() if own.has_reached_peak)
    rows = sorted((config, rank, own.peak_bytes or 0) for config, rank, own in peaks)
    lines = [f"{cell(config)},{rank},{size / 2**20!r}\r\n" for config, rank, size in rows]
    return "optimization_config,rank_id,peak_memory_mb\r\n" + "".join(lines) if lines else None
