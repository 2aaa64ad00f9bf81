"""The numbers that a run's page carries for its scripts, in ms and MiB. NaN becomes null in JSON."""

from __future__ import annotations

from typing import Any

import numpy as np

from rankprof.analysis.report import Charts, Line, Map, Phase, Rank, Report
from rankprof.analysis.wording import joined, memory_sentences, moment, size_text
from rankprof.text import one_line

_RING_FIELDS = "comm", "compute", "wait", "total"
_MAP_DIGITS = 4


def data_of(report: Report, ring_digits: int) -> dict[str, Any]:
    """Lists by rank have every recorded rank, with null for one that is not in the main phase."""
    ranks = report.ranks.values()
    data = {
        "ranks": list(report.ranks),
        "hosts": [one_line(f"{each.host}, {each.device}") for each in ranks],
        "states": [one_line(each.state) for each in ranks],
        "peaks": _mib([each.peak_bytes for each in ranks]),
        "peakText": list(map(_peak_text, ranks)),
        "rings": [],
    }
    if report.main is not None and report.charts is not None:
        data.update(_times(report, report.main), **_charts(report, report.charts, ring_digits))
    return data


def _peak_text(rank: Rank) -> str:
    said = [] if rank.at_peak is None else [f"It came {moment(rank.at_peak)}.", *memory_sentences(rank.at_peak)]
    sizes = [f"{size_text(size)} on {label[:20]}" for label, size in rank.device_peaks.items()]
    return one_line(" ".join([*said, *[f"Its devices peak at {joined(sizes)}."] * bool(sizes)]))


def _ms(ns: Any) -> Any:
    return np.round(np.maximum(np.asarray(ns, float), 0) / 1e6, 3).tolist()


def _significant_ms(ns: Any, digits: int) -> Any:
    """With so many significant digits, and no finer than a microsecond."""
    us = np.maximum(ns, 0) / 1e3
    unit = 10 ** np.maximum(np.floor(np.log10(np.maximum(us, 1))) + 1 - digits, 0)
    return (np.round(us / unit) * unit / 1e3).tolist()


def _mib(size: Any) -> Any:
    return np.round(np.asarray(size, float) / 2**20, 2).tolist()


def _map(each: Map) -> dict[str, Any]:
    """A pooled cell's rank and column are given from the first that it covers, as small numbers pack well."""
    offsets = {
        "rankOffsets": (each.rank - np.array(each.row_starts)[:, None]).tolist(),
        "columnOffsets": (each.column - np.array(each.column_starts)).tolist(),
    }
    ms = _significant_ms(each.value_ns, _MAP_DIGITS - each.pooled)
    return {"ms": ms, "rows": each.row_starts, "columns": each.column_starts, **(offsets if each.pooled else {})}


def _line(each: Line, unit: Any) -> dict[str, Any]:
    return {"median": unit(each.median), "most": unit(each.most), "rank": each.rank.tolist()}


def _times(report: Report, main: Phase) -> dict[str, Any]:
    times = [main.ranks.get(rank) for rank in report.ranks]
    wholes = np.array([own.whole if own else [None] * 3 for own in times], float).T
    parts = {
        name: np.array([(own and own.parts.get(name)) or [None] * 3 for own in times], float).T for name in main.parts
    }
    return {
        "phase": one_line(main.name),
        "iterations": main.iterations,
        "whole": {"time": _ms(wholes[0]), "work": _ms(wholes[2]), "waiting": _ms(wholes[1])},
        "parts": {name: _ms(each[0]) for name, each in parts.items() if (each[0] >= 5000).any()},
    }


def _charts(report: Report, charts: Charts, ring_digits: int) -> dict[str, Any]:
    return {
        "medians": {name: _ms(ns) for name, ns in charts.medians_ns.items()},
        "numbers": charts.numbers.tolist(),
        "spikes": charts.spikes.tolist(),
        "points": {name: _line(each, _ms) for name, each in charts.points.items()},
        "memoryNumbers": charts.memory_numbers.tolist(),
        "memory": _line(charts.memory, _mib),
        "maps": {name: _map(each) for name, each in charts.maps.items()},
        "ringDigits": ring_digits,
        "rings": [
            {
                "about": one_line(ring.about),
                "steps": [one_line(f"{step.direction} {step.step}") for step in ring.steps],
                "ranks": times.ranks,
                # By field, step and rank, so that like values are neighbours and pack well.
                "ms": dict(zip(_RING_FIELDS, _significant_ms(times.times_ns.transpose(2, 0, 1), ring_digits))),
            }
            for ring, times in zip(report.rings, charts.rings)
        ],
    }
