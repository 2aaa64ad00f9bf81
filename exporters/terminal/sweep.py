"""A sweep's table, and its winner."""

from __future__ import annotations

from rankprof.analysis.comparing.sweep import NOT_RUN, SweepReport
from rankprof.exporters.files.sweep_csv import figures
from rankprof.exporters.terminal.console import lines_of, table, text

_HEAD = ["config", "status", "iteration ms", "tokens/s", "peak MiB", "samples/s", "reserved MiB", ""]
_MOST_CONFIGS = 60  # beyond that, those that were not run are only in the file


def render(sweep: SweepReport) -> list[str]:
    over = {each.layout for each in sweep.results if each.phase is not None}.difference(sweep.fitting)
    rows = (
        [
            each.layout.label,
            each.status,
            *figures(each, ",.1f"),
            "over the limit" if each.layout in over else each.reason,
        ]
        for each in sweep.results
        if each.status != NOT_RUN or len(sweep.results) <= _MOST_CONFIGS
    )
    return lines_of([table(_HEAD, rows, left=(0, 1, 7)), "", text(sweep.verdict, "bold")])
