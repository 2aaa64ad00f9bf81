"""The page of one run."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from rankprof.analysis.report import GAP_TO_SLOWEST, Phase, Report
from rankprof.analysis.wording import counted, time_text, up_to
from rankprof.exporters import sentences
from rankprof.exporters.page import memory_figures as memory
from rankprof.exporters.page import rank_figures as ranks
from rankprof.exporters.page import time_figures as time
from rankprof.exporters.page.elements import Page, Section, Tile, size_unit
from rankprof.exporters.page.findings import chart_of, with_verdict
from rankprof.exporters.page.kernel_figures import kernel_figures


def page_of(report: Report) -> Page:
    assert report.diagnosis is not None
    blamed = {rank for each in report.diagnosis.findings[:1] for rank in each.ranks}
    blamed = blamed if len(blamed) < len(report.ranks) else set()
    sections = [
        Section(
            "Time",
            [
                time.account(report),
                time.iterations(report),
                time.phases(report),
                time.modules(report),
                time.roles(report),
                time.wall(report.wall_ns, "The whole run", is_half=True),
            ],
        ),
        Section(
            "Host time" if time.is_on_cpu(report) else "Idle time",
            [time.flame(report), time.idle_lines(report), time.idle_causes(report)],
        ),
        Section("Memory", [memory.peaks(report, []), memory.over_time(report), memory.at_peak(report)]),
        Section(
            "Ranks",
            [ranks.heat_map(report), ranks.every_rank(report, blamed), ranks.experts(report)],
        ),
        Section("Rings", list(ranks.rings(report))),
        Section("Pipeline stages", [ranks.stages(report)]),
        Section("Kernels", [] if report.kernels is None else list(kernel_figures(report.kernels))),
    ]
    about = f"{sentences.headline(report)} (run {report.id})"
    page = with_verdict(report.config, about, report.diagnosis, functools.partial(chart_of, report))
    notes = list(report.notes)
    if report.charts is not None and (left_out := len(report.rings) - len(report.charts.rings)):
        schedules = counted(left_out, "more ring schedule")
        notes.append(f"This page has no room for each rank's steps in {schedules}. rankprof export writes them all.")
    return page._replace(tiles=list(_tiles(report)), sections=sections, notes=notes)


def _tiles(report: Report) -> Iterator[Tile]:
    main = report.main
    if main is not None and main.step_ns is not None:
        whose = "" if len(main.ranks) == 1 and not main.unheard else f"slowest {'recorded ' * bool(main.unheard)}rank, "
        yield Tile("Iteration time", time_text(main.step_ns), f"{whose}mean of {counted(main.iterations, 'iteration')}")
        yield from _rates(main)
    if report.peak is not None:
        capacity, (name, unit) = memory.capacity_bytes(report), size_unit([report.peak.most])
        where = f"on rank {report.peak.most_rank}" + ", of those recorded" * bool(report.missing_ranks)
        label = "Peak memory" + " so far" * (not report.ranks[report.peak.most_rank].has_reached_peak)
        share = report.peak.most / capacity if capacity else None
        of = "" if not capacity else f"{share:.{0 if (share or 0) >= 0.01 else 2}%} of {capacity / 2**30:,.1f} GiB, "
        yield Tile(label, f"{report.peak.most / unit:,.1f} {name}", of + where, share)
    if main is not None and not time.is_on_cpu(report):
        yield from _device(main)


def _rates(main: Phase) -> Iterator[Tile]:
    forms = ("tokens", "{:,.0f} tokens/s"), ("samples", "{:,.1f} samples/s")
    if rates := [form.format(rate) for name, form in forms if (rate := main.rates[name]) is not None]:
        yield Tile("Throughput", rates[0], "".join(f"{each}, " for each in rates[1:]) + "for the whole job")
    if main.steps is not None and main.steps.first_ns is not None:
        each = "" if main.steps.each_ns is None else f"then {time_text(main.steps.each_ns)} for each step"
        yield Tile("First token", time_text(main.steps.first_ns), each)
    elif main.steps is not None and main.steps.each_ns is not None:
        steps = f"{main.steps.per_iteration:,.1f} steps per iteration"
        yield Tile(f"{main.steps.of.capitalize()} step", time_text(main.steps.each_ns), steps)
    if main.mfu is not None:
        recomputes = sentences.recomputes(main)
        note = f"HFU is {main.hfu:.1%}, with recomputation" if recomputes else "of the devices' peak FLOP/s"
        yield Tile("MFU", f"{main.mfu:.1%}" if main.mfu >= 0.001 else "<0.1%", note, main.mfu)


def _device(main: Phase) -> Iterator[Tile]:
    time_ns = sum(part.ns for name, part in main.parts.items() if name != GAP_TO_SLOWEST)
    if main.breakdown is None or not time_ns:
        return
    (computing_ns, waiting_ns, idle_ns), is_bound = main.breakdown.whole, main.breakdown.idle_is_upper_bound
    idle = f"{up_to(is_bound)}{idle_ns / time_ns:.0%}"
    if computing_ns is None or waiting_ns is None:
        yield Tile("Device idle", idle, "of the time", idle_ns / time_ns)
    else:
        note = f"{'at least; ' * is_bound}waits {waiting_ns / time_ns:.0%}, idle {idle}"
        yield Tile("Device computes", f"{computing_ns / time_ns:.0%}", note, computing_ns / time_ns)
