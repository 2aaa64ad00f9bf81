"""`rankprof compare`, as text or Markdown."""

from __future__ import annotations

import re

from rankprof.analysis.comparing.changes import Change
from rankprof.analysis.comparing.comparison import NO_REGRESSION, REGRESSION, Comparison
from rankprof.analysis.wording import size_text, time_text
from rankprof.exporters.terminal import console
from rankprof.text import one_line

_HEAD = ["", "base", "new", "change", "95% interval"]
_STYLES = {REGRESSION: "bold red", NO_REGRESSION: "bold green"}


def _amount(value: float, unit: str) -> str:
    if unit == "per_s":
        return f"{value:,.{int(value < 1000)}f}" if value < 1e9 else f"{value:.3g}"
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
    if comparison.phase is not None:
        counts = " and ".join(str(run["iterations"]) for run in comparison.runs)
        notes.append(f"times are of {comparison.phase}, over {counts} iterations, each on its slowest rank")
    return notes


def text(comparison: Comparison) -> list[str]:
    verdict = console.text(comparison.verdict, _STYLES.get(comparison.outcome, "bold"))
    table = [console.table(_HEAD, _rows(comparison))] * bool(comparison.totals)
    return console.lines_of(
        [verdict, "", *table, "", *(console.text(f"note: {note}", "dim") for note in _notes(comparison))]
    )


def markdown(comparison: Comparison) -> list[str]:
    def plain(words: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|&~$@#!]|:(?=//)|(?<=www)\.", lambda found: f"&#{ord(found[0])};", one_line(words))

    table = ["| " + " | ".join(map(plain, row)) + " |" for row in (_HEAD, *_rows(comparison))]
    table.insert(1, "|---|--:|--:|--:|--:|")
    notes = [f"- {plain(note[0].upper() + note[1:])}" for note in _notes(comparison)]
    return [f"**{plain(comparison.verdict)}**", "", *(table if comparison.totals else []), "", *notes]
