"""`rankprof report`: the verdict, and then its evidence, on one screen however many ranks there are."""

from __future__ import annotations

import itertools
import statistics
import textwrap
from collections.abc import Iterable, Iterator

import numpy as np

from rankprof.analysis.diagnosis import Diagnosis
from rankprof.analysis.memory import picture_of
from rankprof.analysis.overview import RingStep
from rankprof.analysis.series import Series
from rankprof.exporters.memory_text import contents, place, size_text
from rankprof.exporters.verdict import message, report_notes, verdict, words_of
from rankprof.exporters.wording import counted, rates_text, time_text
from rankprof.text import one_line

WIDTH = 120
_MOST_FINDINGS = 4
_MOST_PHASES = 3
_MOST_RANKS = 8
_MOST_STEPS = 4  # in each direction
_MOST_NOTES = 4
_MOST_CHARACTERS = 4 * WIDTH


def render(diagnosis: Diagnosis, width: int = WIDTH) -> list[str]:
    sections = findings_lines(diagnosis), figures_lines(diagnosis), _ring(diagnosis), _notes(diagnosis)
    return wrapped(itertools.chain.from_iterable([*lines, ""] for lines in map(list, sections) if lines), width)[:-1]


def wrapped(lines: Iterable[str], width: int) -> list[str]:
    pieces = []
    for line in lines:
        text = one_line(line[:_MOST_CHARACTERS])
        indent = " " * (len(text) - len(text.lstrip(" ")) + 2)
        pieces += textwrap.wrap(text, width, subsequent_indent=indent, break_on_hyphens=False) or [""]
    return pieces


def findings_lines(diagnosis: Diagnosis) -> Iterator[str]:
    yield verdict(diagnosis)
    for place_in_list, finding in enumerate(diagnosis.findings[:_MOST_FINDINGS]):
        said = words_of(finding, diagnosis)
        if place_in_list:
            yield f"Also: {message(finding, said)}"
        yield from (f"  {line}" for line in said.evidence[: 1 if place_in_list else None])
    if rest := diagnosis.findings[_MOST_FINDINGS:]:
        yield f"Also: {', '.join(finding.kind for finding in rest)}; --json gives them."


def headline(diagnosis: Diagnosis) -> str:
    run = diagnosis.run
    hosts = counted(len({record.header.host for record in run.records}), "host")
    devices = " and ".join(sorted({record.device.partition(":")[0][:20] for record in run.records})[:3])
    return f"{run.config[:60]}, {counted(run.world_size, 'rank')} on {devices}, {hosts}, {run.status} (run {run.id})"


def figures_lines(diagnosis: Diagnosis) -> Iterator[str]:
    yield headline(diagnosis)
    main = None if diagnosis.case is None else diagnosis.case.series
    for series in sorted(diagnosis.phases, key=lambda series: series is not main)[:_MOST_PHASES]:
        yield from phase_lines(series)
        if series is main:
            yield from _replay(diagnosis)
    if len(diagnosis.phases) > _MOST_PHASES:
        yield f"  and {counted(len(diagnosis.phases) - _MOST_PHASES, 'more phase')}"
    yield from _memory(diagnosis)


def phase_lines(series: Series) -> Iterator[str]:
    name = series.phase[:40]
    if not len(series):
        yield f"  {name}: no iteration was timed on all its ranks after warm-up"
        return
    times = {key: time_text(ns or 0) for key, ns in series.spread_ns.items()}
    spread = f"least {times['min']}, 90% under {times['p90']}, most {times['max']}"
    whose = " on the recorded ranks alone," if series.run.unheard_in(series.phase) else ""
    yield f"  {name}: {times['median']} per iteration{whose} over {len(series):,} ({spread})"
    if rates := rates_text(series.throughput):
        yield f"    {rates}"
    parts = {part: float(np.nanmean(ns)) for part, ns in series.mean_parts_ns.items()}
    total_ns = sum(parts.values())
    if shares := [
        f"{part} {time_text(ns)} ({ns / total_ns:.0%})" for part, ns in parts.items() if ns > total_ns / 200 > 0
    ]:
        yield f"    {', '.join(shares)}"


def _replay(diagnosis: Diagnosis) -> Iterator[str]:
    case = diagnosis.case
    if case is None or case.work is None:
        return
    waiting_ns, ranks = case.sample.waiting_ns.mean(axis=0), case.series.ranks
    if waiting_ns.any():
        least, most = (
            f"{time_text(waiting_ns[at])} on rank {ranks[at]}" for at in (waiting_ns.argmin(), waiting_ns.argmax())
        )
        yield f"    of that, {time_text(waiting_ns.mean())} is waiting: from {least} to {most}"
    if diagnosis.slowdown is not None:
        replayed = f"{counted(len(case.sample), 'iteration')} replayed, off by {case.replay_error:+.1%}"
        yield f"    {diagnosis.slowdown:.2f} times as long as with every operation typical of its kind ({replayed})"


def _memory(diagnosis: Diagnosis) -> Iterator[str]:
    peaks = {record: record.peak_bytes for record in diagnosis.run.records if record.peak_bytes is not None}
    if not peaks:
        return
    highest, lowest = max(peaks, key=peaks.__getitem__), min(peaks, key=peaks.__getitem__)
    if len(peaks) <= _MOST_RANKS:
        sizes = ", ".join(f"{each.rank}: {size / 2**20:.1f}" for each, size in peaks.items())
        yield f"  peak memory by rank, MiB: {sizes}"
    else:
        ends = [f"{size_text(peaks[each])} on rank {each.rank}" for each in (highest, lowest)]
        median = size_text(statistics.median_low(peaks.values()))
        yield f"  peak memory: from {ends[0]} down to {ends[1]}; the median is {median}"
    if (picture := picture_of(highest, "peak")) is not None:
        yield f"    rank {highest.rank}'s came {place(picture)}: {contents(picture)}"


def _ring(diagnosis: Diagnosis) -> Iterator[str]:
    steps = diagnosis.overview.ring_steps
    if not steps:
        return
    yield f"{'ring, median ms':<16}{'comm':>9}{'compute':>9}{'wait':>9}{'total':>9}   longest wait"
    for _, group in itertools.groupby(steps, lambda each: each.direction):
        own = list(group)
        shown = sorted(own, key=lambda each: -(each.most_wait_ns or 0))[:_MOST_STEPS]
        yield from (_step(each) for each in own if each in shown)
        if len(own) > len(shown):
            yield f"  and {counted(len(own) - len(shown), 'step')} with shorter waits"


def _step(step: RingStep) -> str:
    cells = "".join(f"{'-' if ns is None else f'{ns / 1e6:.2f}':>9}" for ns in step.times)
    most = "" if step.most_wait_ns is None else f"   {step.most_wait_ns / 1e6:.2f} on rank {step.waits_most}"
    return f"  {f'{step.direction[:4]} {step.step}':<14}{cells}{most}"


def _notes(diagnosis: Diagnosis) -> Iterator[str]:
    notes = list(report_notes(diagnosis))
    yield from (f"note: {note[: 2 * WIDTH - 10]}" for note in notes[:_MOST_NOTES])
    if len(notes) > _MOST_NOTES:
        yield f"note: --json gives {len(notes) - _MOST_NOTES} more"
