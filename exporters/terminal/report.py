"""`rankprof report`: the verdict, and then its evidence, on one screen however many ranks there are."""

from __future__ import annotations

import itertools
import textwrap
from collections.abc import Iterable, Iterator

from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.text import Text

from rankprof.analysis.kernel_report import Kernels
from rankprof.analysis.report import Diagnosis, Part, Phase, Report, RingProfile, TraceReport
from rankprof.analysis.wording import counted
from rankprof.exporters import sentences
from rankprof.exporters.kernel_sections import blocks
from rankprof.exporters.terminal.console import PIPE_WIDTH, console, lines_of, ms, paragraph, table
from rankprof.exporters.terminal.kernels import kernel_tables

_MOST_FINDINGS = 4
_MOST_PHASES = 3
_MOST_STEPS = 4  # in each direction
_MOST_NOTES = 4
_KERNEL_ROWS, _KERNEL_ROWS_IN_RUN = 5, 3
_BAR_WIDTH = 40
_TABLE_WIDTH = 52  # without its bars
_IDLE_WIDTH = 10


def render(report: Report) -> list[str]:
    assert report.diagnosis is not None
    on = console()
    kernels = () if report.kernels is None else kernel_tables(blocks(report.kernels, _KERNEL_ROWS_IN_RUN, 1))
    return _apart(
        on, verdict(report.diagnosis), _figures(report, on), _ring(report.rings[:1]), kernels, _notes(report.notes)
    )


def render_traces(report: TraceReport) -> list[str]:
    kernels = kernel_tables(blocks(report.kernels, _KERNEL_ROWS, 1))
    return _apart(console(), verdict(report.diagnosis), kernels, _notes(report.notes))


def render_kernels(kernels: Kernels) -> list[str]:
    return _apart(console(), kernel_tables(blocks(kernels, _KERNEL_ROWS, 1)))


def _apart(on: Console, *sections: Iterable[RenderableType]) -> list[str]:
    return lines_of(itertools.chain.from_iterable([*items, ""] for items in map(list, sections) if items), on)[:-1]


def verdict(diagnosis: Diagnosis) -> Iterator[RenderableType]:
    style = "bold red" if diagnosis.findings else "bold green" if diagnosis.is_healthy else "bold"
    lead = sentences.lead(diagnosis)
    yield from [paragraph(lead, style)] if lead else []
    for place, finding in enumerate(diagnosis.findings[:_MOST_FINDINGS]):
        problem = finding.problem
        yield paragraph(f"Also: {problem}", "yellow") if place else paragraph(problem, style)
        yield from (
            paragraph(line, indent=2 * bool(place)) for line in (finding.cost, finding.advice) if line not in problem
        )
        yield from (paragraph(line, indent=2) for line in finding.evidence[: 1 if place else None])
    if rest := diagnosis.findings[_MOST_FINDINGS:]:
        kinds = ", ".join(finding.kind for finding in rest)
        yield paragraph(f"rankprof report --json gives {counted(len(rest), 'more finding')}: {kinds}.")


def _figures(report: Report, on: Console) -> Iterator[RenderableType]:
    yield paragraph(f"{sentences.headline(report)} (run {report.id})", "bold")
    yield from (paragraph(line, indent=2) for line in (*sentences.roles(report), *sentences.wall(report)))
    for phase in sorted(report.phases, key=lambda phase: phase is not report.main)[:_MOST_PHASES]:
        yield paragraph(sentences.step_time(phase), indent=2)
        lines = [*sentences.rates(phase)]
        if phase is report.main:
            yield from _parts(phase, on)
            lines += sentences.main_phase(report)
        yield from (paragraph(line, indent=4) for line in lines)
    if len(report.phases) > _MOST_PHASES:
        yield paragraph(f"--json gives {counted(len(report.phases) - _MOST_PHASES, 'more phase')}.", indent=2)
    yield from (paragraph(line, indent=2) for line in sentences.memory(report))


def _parts(phase: Phase, on: Console) -> Iterator[RenderableType]:
    marks = "#._" if on.color_system is None or on.options.ascii_only else "\u2588\u2591_"
    accounts = phase.breakdown.parts if phase.breakdown is not None and phase.breakdown.whole.idle_ns else {}
    waits = any(each.waiting_ns for each in accounts.values()) or any(each.waiting_ns for each in phase.parts.values())
    width = max(0, min(_BAR_WIDTH, on.width - _TABLE_WIDTH - _IDLE_WIDTH * bool(accounts)))

    def row(name: str, part: Part) -> list[str | Text]:
        _, waiting_ns, idle_ns = accounts.get(name, (None, part.waiting_ns, 0))
        share, waiting, idle = (ns / (phase.step_ns or 1) for ns in (part.ns, waiting_ns or 0, idle_ns))
        length, waited, idled = (round(min(each, 1) * width) for each in (share, waiting, idle))
        bar = Text.assemble(
            (marks[0] * (length - waited - idled), "blue"), (marks[1] * waited, "yellow"), (marks[2] * idled, "red")
        )
        times = [*[ms(waiting_ns or None)] * waits, *[ms(idle_ns or None)] * bool(accounts)]
        return [name, ms(part.ns), f"{share:.0%}", *times, bar]

    if rows := [row(*each) for each in sentences.parts(phase)]:
        key = f"{marks[0]} work{f'  {marks[1]} waiting' * waits}" if width > 17 and (waits or accounts) else ""
        key += f"  {marks[2]} idle" * (width > 25 and bool(accounts))
        title = "part, mean of ranks" if len(phase.ranks) > 1 else "part"
        titles = [title, "ms", "share", *["wait ms"] * waits, *["idle ms"] * bool(accounts), key]
        yield Padding(table(titles, rows, left=(0, len(titles) - 1)), (0, 0, 0, 4), expand=False)


def _ring(rings: list[RingProfile]) -> Iterator[RenderableType]:
    for ring in (ring for ring in rings if any(ns is not None for step in ring.steps for ns in step.times)):
        rows = []
        for _, group in itertools.groupby(ring.steps, lambda each: each.direction):
            steps = list(group)
            shown = sorted(steps, key=lambda each: -(each.wait.most if each.wait else 0))[:_MOST_STEPS]
            for each in sorted(shown, key=lambda each: each.step):
                longest = f"{ms(each.wait.most)} on rank {each.wait.most_rank}" if each.wait and each.wait.most else ""
                rows.append([f"{each.direction[:4]} {each.step}", *map(ms, each.times), longest])
            rows += [[f"{len(steps) - len(shown)} more", *[""] * 4, "no longer than those"]] * (len(steps) > len(shown))
        yield paragraph(f"Attention steps ({ring.about}), in ms on the median rank", "bold")
        yield Padding(
            table(["step", "comm", "compute", "wait", "total", "longest wait"], rows, (0, 5)),
            (0, 0, 0, 2),
            expand=False,
        )


def _notes(notes: list[str]) -> Iterator[RenderableType]:
    for note in notes[:_MOST_NOTES]:
        yield paragraph(f"note: {textwrap.shorten(note, 3 * PIPE_WIDTH - 30, placeholder=' ...')}", "dim")
    if len(notes) > _MOST_NOTES:
        yield paragraph(f"note: --json gives {counted(len(notes) - _MOST_NOTES, 'more note')}.", "dim")
