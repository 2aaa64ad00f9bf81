"""`peak_memory.csv`: a row for each config and rank."""

from __future__ import annotations

from rankprof.analysis.results import Results
from rankprof.exporters.csv_text import cell

NAME = "peak_memory.csv"


def render(runs: list[Results]) -> str | None:
    rows = sorted((each.run.config, rank, size) for each in runs for rank, size in each.peak_bytes.items())
    lines = [f"{cell(config)},{rank},{size / 2**20!r}\r\n" for config, rank, size in rows]
    return "optimization_config,rank_id,peak_memory_mb\r\n" + "".join(lines) if lines else None
