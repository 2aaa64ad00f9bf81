"""`rankprof compare`, as text or Markdown."""

from __future__ import annotations

from rankprof.analysis.comparing.changes import Change
from rankprof.analysis.comparing.comparison import NO_REGRESSION, REGRESSION, Comparison, Verdict
from rankprof.analysis.kernel_report import KernelComparison
from rankprof.analysis.wording import size_text, time_text
from rankprof.exporters.kernel_sections import comparison_block
from rankprof.exporters.markdown import plain, table_lines
from rankprof.exporters.terminal import console
from rankprof.exporters.terminal.kernels import kernel_tables

_HEAD = ["", "base", "new", "change", "95% interval"]
_MOST_KERNELS = 15  # of each kind of change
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
    notes = [
        f"The runs differ in {what}: {base} against {new}"[:300] + "." for what, base, new in comparison.differences
    ]
    if comparison.phase is not None:
        base, new = (run["iterations"] for run in comparison.runs)
        counts = f"{base} {comparison.phase} iterations of the base run and {new} of the new one"
        notes.append(f"The times come from {counts}, each on its slowest rank.")
    if comparison.places:
        notes.append("The last rows are the parts of an iteration whose time changed by more than chance explains.")
    return notes


def text(comparison: Comparison) -> list[str]:
    verdict = console.text(comparison.verdict, _STYLES.get(comparison.outcome, "bold"))
    table = [console.table(_HEAD, _rows(comparison))] * bool(comparison.totals)
    notes = (console.text(f"note: {note}", "dim") for note in _notes(comparison))
    return [*console.lines_of([verdict, "", *table, "", *notes]), *_kernels_text(comparison.kernels)]


def traces_text(verdict: Verdict, kernels: KernelComparison) -> list[str]:
    return [
        *console.lines_of([console.text(verdict.text, _STYLES.get(verdict.outcome, "bold"))]),
        *_kernels_text(kernels),
    ]


def _kernels_text(kernels: KernelComparison | None) -> list[str]:
    return [] if kernels is None else console.lines_of(["", *kernel_tables([comparison_block(kernels, _MOST_KERNELS)])])


def markdown(comparison: Comparison) -> list[str]:
    table = table_lines(_HEAD, _rows(comparison)) if comparison.totals else []
    notes = [f"- {plain(note)}" for note in _notes(comparison)]
    return [f"**{plain(comparison.verdict)}**", "", *table, "", *notes, *_kernels_markdown(comparison.kernels)]


def traces_markdown(verdict: Verdict, kernels: KernelComparison) -> list[str]:
    return [f"**{plain(verdict.text)}**", *_kernels_markdown(kernels)]


def _kernels_markdown(kernels: KernelComparison | None) -> list[str]:
    if kernels is None:
        return []
    title, sections = comparison_block(kernels, _MOST_KERNELS)
    return ["", f"{title}.", *(line for section in sections for line in ("", *table_lines(*section)))]
