"""`sweep.csv`: a row for each config, whether it ran or not."""

from __future__ import annotations

from rankprof.analysis.comparing.sweep import ConfigResult, SweepReport
from rankprof.exporters.files.csv_text import cell

NAME = "sweep.csv"
_HEAD = "config,status,iteration_ms,tokens_per_s,peak_memory_mb,reason,samples_per_s,reserved_memory_mb\n"


def figures(each: ConfigResult, form: str = "") -> list[str]:
    """The iteration's ms, tokens per second, the peak's MiB, samples per second, and the reserved MiB."""
    rates = {} if each.phase is None else each.phase.rates
    values = (
        each.phase and each.phase.step_ns,
        rates.get("tokens"),
        each.peak_bytes,
        rates.get("samples"),
        each.reserved_bytes,
    )
    return [
        "" if value is None else format(value / scale, form) for value, scale in zip(values, (1e6, 1, 2**20, 1, 2**20))
    ]


def render(sweep: SweepReport) -> str:
    rows = (
        [each.layout.label, each.status, *figures(each)[:3], cell(each.reason), *figures(each)[3:]]
        for each in sweep.results
    )
    return _HEAD + "".join(",".join(row) + "\n" for row in rows)
