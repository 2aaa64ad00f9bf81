"""`rankprof report --markdown`: a summary to paste into an issue. No text of the user's is read as markup."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from typing import Callable

from rankprof.analysis.kernel_report import Kernels
from rankprof.analysis.report import Diagnosis, Phase, Report, TraceReport
from rankprof.analysis.wording import counted
from rankprof.exporters import sentences
from rankprof.exporters.kernel_sections import blocks
from rankprof.text import one_line
from rankprof.version import VERSION

Filter = Callable[[str], str]

# Besides Markdown's own, GitHub reads mentions, references, bare links, emoji and formulas.
_MARKUP = re.compile(
    r"[\\`*\[\]<>|&~$@#!]|:(?=//|[\w+-]+:)|(?<=www)\.|(?<![a-zA-Z0-9])_|_(?![a-zA-Z0-9])|^[-+](?=[ -])"
)
_NUMBERED_ITEM = re.compile(r"^([0-9]+)([.)])(?= |$)")
_MOST_PHASES, _MOST_NOTES, _KERNEL_ROWS, _MOST_CHARACTERS = 3, 12, 5, 1000


def plain(words: str) -> str:
    """Gives Markdown that shows as these words, on one line."""
    escaped = _MARKUP.sub(lambda found: f"&#{ord(found[0])};", one_line(words).strip())
    return _NUMBERED_ITEM.sub(r"\1\\\2", escaped)


def table_lines(head: list[str], rows: list[list[str]], escape: Filter = plain) -> list[str]:
    table = ["| " + " | ".join(map(escape, row)) + " |" for row in (head, *rows)]
    table.insert(1, "|---|" + "--:|" * (len(head) - 1))
    return table


def render(report: Report | TraceReport, anonymous: Filter) -> list[str]:
    """Every text passes through `anonymous`, which takes out what says whose job it is."""

    def escape(words: str) -> str:
        return plain(anonymous(words)[:_MOST_CHARACTERS])

    assert report.diagnosis is not None
    paragraphs = [[f"## rankprof {VERSION} report"], *_findings(report.diagnosis, escape)]
    if isinstance(report, Report):
        paragraphs += _figures(report, escape)
    if report.kernels is not None:
        paragraphs += _kernels(report.kernels, escape)
    if report.notes:
        rest = len(report.notes) - _MOST_NOTES
        notes = [*report.notes[:_MOST_NOTES], *[f"--json gives {counted(rest, 'more note')}."] * (rest > 0)]
        paragraphs += ["### Notes"], _bullets(notes, escape)
    return [line for lines in paragraphs if lines for line in (*lines, "")][:-1]


def _bullets(lines: Iterable[str], escape: Filter) -> list[str]:
    """A line that is indented belongs to the one before it."""
    return [f"{'  ' * line.startswith(' ')}- {escape(line)}" for line in lines]


def _findings(diagnosis: Diagnosis, escape: Filter) -> Iterator[list[str]]:
    if lead := sentences.lead(diagnosis):
        yield [f"**{escape(lead)}**"]
    for finding in diagnosis.findings:
        yield [f"### Finding: {plain(finding.kind)}"]
        problem = finding.problem
        rest = (escape(each) for each in (finding.cost, finding.advice) if each not in problem)
        yield [" ".join([f"**{escape(problem)}**", *rest])]
        yield _bullets(finding.evidence, escape)


def _figures(report: Report, escape: Filter) -> Iterator[list[str]]:
    yield ["### The run"]
    whole = sentences.headline(report), *sentences.roles(report), *sentences.wall(report), *sentences.memory(report)
    yield _bullets(whole, escape)
    for phase in sorted(report.phases, key=lambda phase: phase is not report.main)[:_MOST_PHASES]:
        yield [f"**{escape(sentences.step_time(phase))}**"]
        lines = [*sentences.rates(phase)]
        if phase is report.main:
            yield _parts(phase, escape)
            lines += sentences.main_phase(report)
        yield _bullets(lines, escape)


def _parts(phase: Phase, escape: Filter) -> list[str]:
    shown = list(sentences.parts(phase))
    waits = any(part.waiting_ns for _, part in shown)
    rows = [
        [name, f"{part.ns / 1e6:.2f}", f"{part.ns / (phase.step_ns or 1):.0%}"]
        + [f"{part.waiting_ns / 1e6:.2f}" if part.waiting_ns else ""] * waits
        for name, part in shown
    ]
    head = ["part, mean of ranks", "ms", "share", *["waiting for communication, ms"] * waits]
    return table_lines(head, rows, escape) if rows else []


def _kernels(kernels: Kernels, escape: Filter) -> Iterator[list[str]]:
    for title, sections in blocks(kernels, _KERNEL_ROWS, 1):
        yield [f"### {escape(title)}"]
        yield from (table_lines(each.head, each.rows, escape) for each in sections)
