"""The figures about a run's memory. Each is None if the run has nothing to show in it."""

from __future__ import annotations

import numpy as np

from rankprof.analysis.report import Report
from rankprof.analysis.wording import contents, moment
from rankprof.exporters.page.elements import Figure, Plot, Row, bar, number, percent, size_unit, table


def capacity_bytes(report: Report) -> int | None:
    """Of the device of the rank with the highest peak."""
    at_peak = None if report.peak is None else report.ranks[report.peak.most_rank].at_peak
    return None if at_peak is None else at_peak.device_total_bytes


def peaks(report: Report, marked: list[int]) -> Figure | None:
    if report.peak is None:
        return None
    capacity = capacity_bytes(report)
    options = {"marked": marked, "capacity": capacity and capacity / 2**20}
    return Figure("Peak memory of each rank", "", [Plot("peaks", options)], is_half=True)


def over_time(report: Report) -> Figure | None:
    if report.charts is None or np.isnan(report.charts.memory.most).all():
        return None
    return Figure("Memory held between iterations", "", [Plot("memory", {})], is_half=True)


def at_peak(report: Report) -> Figure | None:
    if report.peak is None or (snapshot := report.ranks[report.peak.most_rank].at_peak) is None or not contents(snapshot):
        return None
    held = {
        "parameters": snapshot.parameter_bytes,
        "gradients": snapshot.gradient_bytes,
        "optimizer state": snapshot.optimizer_bytes,
        "activations": snapshot.activation_bytes,
        "other": snapshot.other_bytes,
    }
    (name, unit), whole = size_unit(held.values()), sum(size or 0 for size in held.values())
    rows = [
        Row([what, number(size, ",.2f", unit), bar(size), percent(size, whole)])
        for what, size in held.items()
        if size and size >= unit / 200
    ]
    title, caption = f"What rank {report.peak.most_rank} held at its peak", f"The peak came {moment(snapshot)}."
    return Figure(title, caption, [table(("Held as", name, "", "Share"), rows)])


def on_host(report: Report, ranks: list[int]) -> Figure | None:
    """Of the rank among these that ended with most."""
    readings = {} if report.charts is None else report.charts.host_memory
    if not (known := [rank for rank in ranks if len(readings.get(rank, ())) > 1]):
        return None
    rank = max(known, key=lambda rank: max(each.own_bytes + each.workers_bytes for each in readings[rank]))
    at_ns, own_bytes, workers_bytes = np.array(readings[rank], float).T
    options = {
        "rank": rank,
        "seconds": np.round(at_ns / 1e9, 1).tolist(),
        "own": np.round(own_bytes / 2**20, 1).tolist(),
        # A worker that has ended has no reading.
        "workers": [round(size / 2**20, 1) if size else None for size in workers_bytes.tolist()],
    }
    return Figure(f"Host memory of rank {rank}", "", [Plot("hostMemory", options)])
