"""`rankprof compare`, as text, Markdown or JSON."""

from __future__ import annotations

import re
from typing import Any

from rankprof.analysis.comparison import NO_REGRESSION, REGRESSION, Change, Comparison
from rankprof.analysis.timings import FEWEST_ITERATIONS
from rankprof.exporters.memory_text import size_text
from rankprof.exporters.tables import aligned
from rankprof.exporters.wording import time_text
from rankprof.text import one_line

VERSION = 1
_HEAD = ["", "base", "new", "change", "95% interval"]


def verdict(comparison: Comparison) -> str:
    threshold = f"{comparison.threshold * 100:g}%"
    causes = " and ".join(f"{each.name} {each.share or 0:+.1%}" for each in comparison.causes)
    if comparison.failed:
        return f"Regression: the new run's status is {comparison.new.status}."
    if comparison.outcome == REGRESSION:
        return f"Regression: {causes}, past the threshold of {threshold}."
    if comparison.outcome == NO_REGRESSION:
        return f"No regression past the threshold of {threshold}."
    if comparison.phase is None:
        return "Too little data to decide: the runs have no phase in common."
    if min(comparison.iterations) < FEWEST_ITERATIONS:
        counts = "{} and {} iterations after warm-up".format(*comparison.iterations)
        return f"Too little data to decide: the runs have {counts}, and it takes {FEWEST_ITERATIONS}."
    return f"Too little data to decide: {causes}, but the noise reaches across {threshold}. Run more iterations."


def _amount(value: float, unit: str) -> str:
    if unit == "per_s":
        return f"{value:,.0f}" if value < 1e9 else f"{value:.3g}"
    return time_text(value) if unit == "ns" else size_text(round(value))


def _row(change: Change, relative: bool) -> list[str]:
    def signed(difference: float) -> str:
        return f"{difference / change.base:+.1%}" if relative and change.base else f"{difference / 1e6:+.2f} ms"

    exact = change.interval is None or change.unit == "bytes"
    interval = "" if exact else " to ".join(map(signed, change.interval or ()))
    return [
        change.name,
        *(_amount(value, change.unit) for value in change[2:4]),
        signed(change.new - change.base),
        interval,
    ]


def _rows(comparison: Comparison) -> list[list[str]]:
    return [*(_row(each, True) for each in comparison.totals), *(_row(each, False) for each in comparison.places)]


def _notes(comparison: Comparison) -> list[str]:
    notes = [f"the runs differ in {what}: {base} against {new}"[:300] for what, base, new in comparison.differences]
    if any(each.what == "tokens per iteration" for each in comparison.differences):
        notes.append("so speed is judged by tokens per second")
    if comparison.phase is not None:
        notes.append("times are of {}, over {} and {} iterations".format(comparison.phase, *comparison.iterations))
    return notes


def text(comparison: Comparison) -> list[str]:
    table = ["", *aligned([_HEAD, *_rows(comparison)])] if comparison.totals else []
    return [verdict(comparison), *table, "", *(f"note: {one_line(note)}" for note in _notes(comparison))]


def markdown(comparison: Comparison) -> list[str]:
    def plain(words: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|&~$@#!]|:(?=//)|(?<=www)\.", lambda found: f"&#{ord(found[0])};", one_line(words))

    table = ["| " + " | ".join(map(plain, row)) + " |" for row in (_HEAD, *_rows(comparison))]
    table.insert(1, "|---|--:|--:|--:|--:|")
    notes = [f"- {plain(note[0].upper() + note[1:])}" for note in _notes(comparison)]
    return [f"**{plain(verdict(comparison))}**", "", *(table if comparison.totals else []), "", *notes]


def json_object(comparison: Comparison) -> dict[str, Any]:
    return {
        "version": VERSION,
        "outcome": comparison.outcome,
        "verdict": verdict(comparison),
        "threshold_percent": round(comparison.threshold * 100, 6),
        "phase": comparison.phase,
        **{
            side: {"run_id": run.id, "config": run.config, "status": run.status, "iterations": count}
            for side, run, count in zip(("base", "new"), comparison[:2], comparison.iterations)
        },
        "changes": list(map(_object, comparison.totals)),
        "places": list(map(_object, comparison.places)),
        "differences": [each._asdict() for each in comparison.differences],
    }


def _object(change: Change) -> dict[str, Any]:
    scale = 1e6 if change.unit == "ns" else 1
    return {
        "name": change.name,
        "unit": "ms" if change.unit == "ns" else change.unit,
        "base": change.base / scale,
        "new": change.new / scale,
        "percent": None if change.share is None else round(change.share * 100, 3),
        "interval": None if change.interval is None else [each / scale for each in change.interval],
    }
