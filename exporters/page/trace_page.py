"""The page of kernel traces and Flight Recorder dumps that come with no run."""

from __future__ import annotations

from collections.abc import Iterator

from rankprof.analysis.kernel_report import Kernels
from rankprof.analysis.report import Finding, TraceReport
from rankprof.analysis.wording import counted, time_text
from rankprof.exporters.page.elements import Figure, Page, Section, Tile, size_unit
from rankprof.exporters.page.findings import rank_grid, with_verdict
from rankprof.exporters.page.kernel_figures import device_time, kernel_figures


def page_of(report: TraceReport) -> Page:
    def chart(finding: Finding) -> Figure | None:
        times = device_time(report.kernels, shown=8) if finding.kind == "slow_rank" else None
        return times or rank_grid(report, finding)

    kernels = report.kernels
    what = f"traces of {counted(len(kernels.ranks), 'rank')}" if kernels.ranks else "Flight Recorder dumps"
    page = with_verdict(report.config, f"{report.config[:200]}, {what}", report.diagnosis, chart)
    sections = [Section("Kernels", list(kernel_figures(kernels)))]
    return page._replace(tiles=list(_tiles(kernels)), sections=sections, notes=report.notes)


def _tiles(kernels: Kernels) -> Iterator[Tile]:
    times = [each.time for each in kernels.ranks if each.time is not None]
    if span_ns := sum(each.span_ns for each in times):
        yield Tile("Traced time", time_text(span_ns / len(times)), "mean over the ranks" * (len(times) > 1))
        labels = {"computing_ns": "Device computes", "exposed_ns": "Exposed communication", "idle_ns": "Device idle"}
        for field, label in labels.items():
            share = sum(getattr(each, field) for each in times) / span_ns
            yield Tile(label, f"{share:.0%}", "of the traced time", share)
    if peaks := [(each.peak_bytes, each.rank) for each in kernels.ranks if each.peak_bytes is not None]:
        (size_bytes, rank), (name, unit) = max(peaks), size_unit(size for size, _ in peaks)
        yield Tile("Peak memory", f"{size_bytes / unit:,.1f} {name}", f"on rank {rank}, while it was traced")
