"""`rankprof report --html`: one page that needs nothing else. Its charts are drawn by plotly.js, which it carries."""

from __future__ import annotations

import base64
import gzip
import re
from importlib import resources
from typing import Any

import jinja2
import markupsafe
import msgspec
import numpy as np

from rankprof.analysis.report import Charts, Line, Map, Phase, Report, TraceReport
from rankprof.analysis.wording import contents, moment
from rankprof.exporters import sentences
from rankprof.exporters.kernel_sections import blocks
from rankprof.text import one_line
from rankprof.version import VERSION

# How every page of ours starts.
SIGNATURE = re.compile(rb"<!doctype html>\n.*<title>rankprof: ", re.DOTALL)
_KERNEL_ROWS, _KERNEL_RANKS = 15, 16


def render(report: Report | TraceReport) -> str:
    from plotly.offline import get_plotlyjs, get_plotlyjs_version

    def own(name: str) -> str:
        return markupsafe.Markup(resources.files(__name__).joinpath(name).read_text("utf-8"))

    def shown(value: Any) -> Any:
        return one_line(value) if type(value) is str else value

    run = report if isinstance(report, Report) else None
    charts, main = (None, None) if run is None else (run.charts, run.main)
    loader = jinja2.FunctionLoader(lambda name: str(own(name)))
    environment = jinja2.Environment(loader=loader, autoescape=True, finalize=shown, undefined=jinja2.StrictUndefined)
    return environment.get_template("page.html").render(
        report=report,
        is_run=run is not None,
        kernel_blocks=() if report.kernels is None else blocks(report.kernels, _KERNEL_ROWS, _KERNEL_RANKS),
        sentences=sentences,
        style=own("page.css"),
        script=own("page.js") if charts else "",
        # Packed, the library takes a third of the room, and no name in the data can end its element.
        library=_packed(get_plotlyjs().encode()) if charts else "",
        data=_packed(msgspec.json.encode(_data(run, main, charts))) if run and charts and main else "",
        plotly_version=get_plotlyjs_version(),
        version=VERSION,
    )


def _packed(raw: bytes) -> str:
    return base64.b64encode(gzip.compress(raw, 6, mtime=0)).decode()


def _ms(ns: Any) -> Any:
    return np.round(np.maximum(np.asarray(ns, float), 0) / 1e6, 3).tolist()


def _mib(size: Any) -> Any:
    return np.round(np.asarray(size, float) / 2**20, 2).tolist()


def _map(each: Map) -> dict[str, Any]:
    places = {"rank": each.rank.tolist(), "column": each.column.tolist()} if each.pooled else {}
    return {"ms": _ms(each.value_ns), "rows": each.row_starts, "columns": each.column_starts, **places}


def _line(each: Line, unit: Any) -> dict[str, Any]:
    return {"median": unit(each.median), "most": unit(each.most), "rank": each.rank.tolist()}


def _data(report: Report, main: Phase, charts: Charts) -> dict[str, Any]:
    """Lists by rank have every recorded rank, with nothing for one that is not in the main phase."""
    ranks, times = report.ranks.values(), [main.ranks.get(rank) for rank in report.ranks]
    wholes = np.array([own.whole if own else [None] * 3 for own in times], float).T
    parts = {
        name: np.array([(own and own.parts.get(name)) or [None] * 3 for own in times], float).T for name in main.parts
    }
    parts = {name: each for name, each in parts.items() if (each[0] >= 1000).any()}
    return {
        "phase": one_line(main.name),
        "iterations": main.iterations,
        "blamed": report.diagnosis and [rank for finding in report.diagnosis.findings[:1] for rank in finding.ranks],
        "ranks": list(report.ranks),
        "barRanks": charts.bar_ranks,
        "hosts": [one_line(f"{each.host}, {each.device}") for each in ranks],
        "stages": [charts.stages.get(rank) for rank in report.ranks],
        "whole": {"time": _ms(wholes[0]), "work": _ms(wholes[2]), "waiting": _ms(wholes[1])},
        "parts": {name: {"time": _ms(each[0]), "work": _ms(each[2])} for name, each in parts.items()},
        "medians": {
            **{name: _ms(ns) for name, ns in charts.medians_ns.items()},
            "peak": _mib(report.peak and report.peak.median),
        },
        "peaks": _mib([each.peak_bytes for each in ranks]),
        "peakText": [each.at_peak and one_line(f"{moment(each.at_peak)}: {contents(each.at_peak)}") for each in ranks],
        "numbers": charts.numbers.tolist(),
        "spikes": charts.spikes.tolist(),
        "points": {name: _line(each, _ms) for name, each in charts.points.items()},
        "memoryNumbers": charts.memory_numbers.tolist(),
        "memory": _line(charts.memory, _mib),
        "maps": {name: _map(each) for name, each in charts.maps.items()},
        "rings": [
            {
                "about": one_line(ring.about),
                "steps": [one_line(f"{step.direction} {step.step}") for step in ring.steps],
                "maps": {name: _map(each) for name, each in maps.items()},
            }
            for ring, maps in zip(report.rings, charts.ring_maps)
        ],
        "modules": [
            [one_line(each.name), _ms(each.mean_ns), each.slowest_rank, _ms(each.slowest_ns)] for each in charts.modules
        ],
    }
