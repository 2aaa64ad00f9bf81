"""A sweep's result: a table, the winner, and `sweep.csv`."""

from __future__ import annotations

from rankprof.analysis.sweep_results import Standing, by_tokens, winner
from rankprof.exporters.csv_text import cell
from rankprof.exporters.memory_text import size_text
from rankprof.exporters.tables import aligned
from rankprof.exporters.wording import time_text

NAME = "sweep.csv"


def _figures(each: Standing, form: str) -> list[str]:
    scaled = (each.iteration_ns, 1e6), (each.tokens_per_s, 1), (each.peak_bytes, 2**20)
    return ["" if value is None else format(value / scale, form) for value, scale in scaled]


def csv(standings: list[Standing]) -> str:
    rows = ([cell(each.config), each.status, *_figures(each, ""), cell(each.reason)] for each in standings)
    return "config,status,iteration_ms,tokens_per_s,peak_memory_mb,reason\n" + "".join(
        ",".join(row) + "\n" for row in rows
    )


def text(standings: list[Standing], limit_bytes: int | None) -> list[str]:
    rows = [["config", "status", "iteration ms", "tokens/s", "peak MiB", ""]]
    for each in standings:
        over = each.iteration_ns is not None and not each.fits(limit_bytes)
        rows.append([each.config, each.status, *_figures(each, ",.1f"), "over the limit" if over else each.reason])
    return [*aligned(rows, left=(0, 1, 5)), "", _verdict(standings, limit_bytes)]


def _verdict(standings: list[Standing], limit_bytes: int | None) -> str:
    best, within = winner(standings, limit_bytes), "" if limit_bytes is None else f" within {size_text(limit_bytes)}"
    if best is None:
        return f"No config ran{within}."
    if by_tokens(standings):
        return f"Fastest{within}: {best.config}, at {best.tokens_per_s:,.0f} tokens/s."
    pace = f"{time_text(best.iteration_ns or 0)} per iteration"
    return f"Fastest{within}: {best.config}, at {pace}. Tokens were not counted, so this assumes equal batches."
