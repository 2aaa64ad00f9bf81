"""`rankprof report --html`: one page that needs nothing else. Its charts are drawn by plotly.js, which it carries."""

from __future__ import annotations

import base64
import gzip
import html
import re
import string
from collections.abc import Iterable
from importlib import resources
from typing import Any

import numpy as np
import orjson

from rankprof.analysis.arrays import Array
from rankprof.analysis.charts import Charts, Extremes, Map
from rankprof.analysis.diagnosis import Diagnosis
from rankprof.analysis.memory import picture_of
from rankprof.exporters.memory_text import contents, place
from rankprof.exporters.report_text import figures_lines
from rankprof.exporters.verdict import message, report_notes, verdict, words_of
from rankprof.text import one_line
from rankprof.version import VERSION

# How every page of ours starts.
SIGNATURE = re.compile(rb"<!doctype html>\n.*<title>rankprof: ", re.DOTALL)


def render(diagnosis: Diagnosis, charts: Charts | None) -> str:
    from plotly.offline import get_plotlyjs, get_plotlyjs_version

    def own(name: str) -> str:
        return resources.files(__name__).joinpath(name).read_text("utf-8")

    drawn = charts is not None
    return string.Template(own("page.html")).substitute(
        title=_text(diagnosis.run.config[:80]),
        state="bad" if diagnosis.findings else "good" if diagnosis.replay else "unknown",
        verdict=_text(verdict(diagnosis)),
        findings=_findings(diagnosis),
        figures=_items(line.strip() for line in figures_lines(diagnosis)),
        notes=_items(report_notes(diagnosis)),
        style=own("page.css"),
        script=own("page.js") if drawn else "",
        # Packed, the library takes a third of the room, and no name in the data can end its element.
        library=_packed(get_plotlyjs().encode()) if drawn else "",
        data=_packed(orjson.dumps(_data(diagnosis, charts))) if charts is not None else "",
        plotly_version=_text(get_plotlyjs_version()),
        version=VERSION,
    )


def _text(text: str) -> str:
    return html.escape(one_line(text))


def _items(lines: Iterable[str]) -> str:
    return "".join(f"<li>{_text(line)}</li>" for line in lines)


def _packed(raw: bytes) -> str:
    return base64.b64encode(gzip.compress(raw, 6, mtime=0)).decode()


def _findings(diagnosis: Diagnosis) -> str:
    parts = []
    for number, finding in enumerate(diagnosis.findings):
        said = words_of(finding, diagnosis)
        parts.append(
            f"<p>Also: {_text(message(finding, said))}</p>" * bool(number) + f"<ul>{_items(said.evidence)}</ul>"
        )
    return "".join(parts)


def _ms(ns: Any) -> Any:
    return np.round(np.maximum(np.asarray(ns, float), 0) / 1e6, 3).tolist()


def _mib(size: Any) -> Any:
    return np.round(np.asarray(size, float) / 2**20, 2).tolist()


def _map(each: Map) -> dict[str, Any]:
    places = {"rank": each.rank.tolist(), "column": each.column.tolist()} if each.pooled else {}
    return {"ms": _ms(each.value_ns), "rows": each.row_starts, "columns": each.column_starts, **places}


def _extremes(each: Extremes, unit: Any) -> dict[str, Any]:
    return {"median": unit(each.median), "most": unit(each.most), "rank": each.rank.tolist()}


def _data(diagnosis: Diagnosis, charts: Charts) -> dict[str, Any]:
    assert diagnosis.case is not None
    series, sample = diagnosis.case.series, diagnosis.case.sample
    pictures = (picture_of(record, "peak") for record in series.records)
    by_rank: dict[str, Array] = {"time": series.time_ns.mean(axis=0)}
    if len(sample):
        by_rank.update(work=(sample.time_ns - sample.waiting_ns).mean(axis=0), waiting=sample.waiting_ns.mean(axis=0))
    by_rank.update({part: ns for part, ns in series.mean_parts_ns.items() if part in charts.points})
    return {
        "phase": one_line(series.phase),
        "iterations": len(series),
        "blamed": [rank for finding in diagnosis.findings[:1] for rank in finding.ranks],
        "ranks": series.ranks,
        "hosts": [one_line(f"{record.header.host}, {record.device}") for record in series.records],
        "stages": sample.stages.tolist() if sample.stages.any() else None,
        "byRank": {name: _ms(ns) for name, ns in by_rank.items()},
        "peaks": _mib([record.peak_bytes for record in series.records]),
        "peakText": [None if each is None else one_line(f"{place(each)}: {contents(each)}") for each in pictures],
        "numbers": charts.numbers.tolist(),
        "spikes": charts.spikes.tolist(),
        "points": {name: _extremes(each, _ms) for name, each in charts.points.items()},
        "memoryNumbers": charts.memory_numbers.tolist(),
        "memory": _extremes(charts.memory, _mib),
        "maps": {name: _map(each) for name, each in charts.maps.items()},
        "ringMaps": {name: _map(each) for name, each in charts.ring_maps.items()},
        "ringSteps": list(map(one_line, charts.ring_steps)),
        "modules": [
            {
                "name": one_line(each.name),
                "ms": _ms(each.mean_ns),
                "rank": each.slowest_rank,
                "most": _ms(each.slowest_ns),
            }
            for each in charts.modules
        ],
    }
