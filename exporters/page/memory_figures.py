"""The figures about a run's memory. Each is None if the run has nothing to show in it."""

from __future__ import annotations

import numpy as np

from rankprof.analysis.report import Report
from rankprof.analysis.wording import contents, moment
from rankprof.exporters.page.elements import Figure, Plot, Row, bar, number, percent, size_unit, stacked, table
from rankprof.exporters.page.rank_figures import rank_cell

_MOST_ROWS = 8
_FARTHEST_CAPACITY = 4  # times the highest peak. A line farther off would flatten the bars


def capacity_bytes(report: Report) -> int | None:
    """Of the device of the rank with the highest peak."""
    at_peak = None if report.peak is None else report.ranks[report.peak.most_rank].at_peak
    return None if at_peak is None else at_peak.device_total_bytes


def peaks(report: Report, marked: list[int]) -> Figure | None:
    if report.peak is None:
        return None
    capacity = capacity_bytes(report)
    options = {
        "marked": marked,
        "capacity": capacity / 2**20 if capacity and capacity < _FARTHEST_CAPACITY * report.peak.most else None,
    }
    return Figure("Peak memory of each rank", "", [Plot("peaks", options)], is_half=True)


def held(report: Report, named: list[int]) -> Figure | None:
    """Of the named ranks, and then of the fullest others."""
    peaks = {rank: each.peak_bytes for rank, each in report.ranks.items() if each.peak_bytes is not None}
    chosen = [*filter(peaks.__contains__, named[:_MOST_ROWS]), *sorted(peaks, key=lambda rank: -peaks[rank])]
    strays = {} if report.charts is None else report.charts.stray_bytes
    name, unit = size_unit(each.reserved_bytes for each in report.ranks.values())
    rows, limits = [], set()
    for rank in sorted(list(dict.fromkeys(chosen))[:_MOST_ROWS]):
        own = report.ranks[rank]
        reserved = None if own.device == "cpu" else own.reserved_bytes
        sizes = [
            ("peak", "blue", peaks[rank]),
            ("further reserved", "sky", reserved and reserved - peaks[rank]),
            ("on another rank's device", "red", strays.get(rank)),
        ]
        drawn, capacity = stacked(sizes), None if own.at_peak is None else own.at_peak.device_total_bytes
        if drawn is not None and capacity and capacity < _FARTHEST_CAPACITY * max(peaks.values()):
            drawn = drawn._replace(limit=capacity)
            limits.add(capacity)
        figures = (number(size, ",.2f", unit) for size in (peaks[rank], reserved, strays.get(rank)))
        rows.append(Row([rank_cell(rank), drawn, *figures], rank, rank in named))
    caption = f"Sizes are in {name}." + " The red line is the device's capacity." * bool(limits)
    titles = "Rank", "", "Peak", "Reserved", "Elsewhere"
    return Figure("What each rank holds", caption, [table(titles, rows)]) if rows else None


def over_time(report: Report) -> Figure | None:
    if report.charts is None or np.isnan(report.charts.memory.most).all():
        return None
    return Figure("Memory held between iterations", "", [Plot("memory", {})], is_half=True)


def at_peak(report: Report) -> Figure | None:
    if (
        report.peak is None
        or (snapshot := report.ranks[report.peak.most_rank].at_peak) is None
        or not contents(snapshot)
    ):
        return None
    sizes = {
        "parameters": snapshot.parameter_bytes,
        "gradients": snapshot.gradient_bytes,
        "optimizer state": snapshot.optimizer_bytes,
        "activations": snapshot.activation_bytes,
        "other": snapshot.other_bytes,
    }
    (name, unit), whole = size_unit(sizes.values()), sum(size or 0 for size in sizes.values())
    rows = [
        Row([what, number(size, ",.2f", unit), bar(size), percent(size, whole)])
        for what, size in sizes.items()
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
