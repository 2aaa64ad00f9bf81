"""The `--html` option: one page that needs nothing else. If it has plots, it carries plotly.js to draw them."""

from __future__ import annotations

import base64
import functools
import gzip
import re
from collections.abc import Iterator
from importlib import resources
from typing import Any

import jinja2
import markupsafe
import msgspec

from rankprof.analysis.comparing.sweep import SweepReport
from rankprof.analysis.predicting.results import Predicted, Prediction
from rankprof.analysis.report import Goodput, Report, TraceReport
from rankprof.analysis.wording import line_text, time_text
from rankprof.exporters.page import goodput_page, prediction_page, run_data, run_page, sweep_page, trace_page
from rankprof.exporters.page.elements import Page, Plot
from rankprof.text import one_line
from rankprof.version import VERSION

# How every page of ours starts.
SIGNATURE = re.compile(rb"<!doctype html>\n.*<title>rankprof: ", re.DOTALL)
_MOST_BYTES, _AT_RANKS = 3_000_000, 1024
_DIGITS = 4, 3, 2  # significant ones


def render(report: Report | TraceReport) -> str:
    if isinstance(report, TraceReport):
        return _html(trace_page.page_of(report))
    for each, digits in _largest_first(report):
        html = _html(run_page.page_of(each), run_data.data_of(each, digits))
        if len(html.encode()) < _MOST_BYTES * max(1, len(report.ranks) / _AT_RANKS):
            break
    return html


def _largest_first(report: Report) -> Iterator[tuple[Report, int]]:
    """Only the ranks' ring steps can fill a page. They lose digits, and then the later rings go. The first stays."""
    charts = report.charts
    yield from ((report, digits) for digits in _DIGITS[: None if report.rings else 1])
    if charts is not None and len(charts.rings) > 1:
        yield report._replace(charts=charts._replace(rings=charts.rings[:1])), _DIGITS[-1]


def render_sweep(sweep: SweepReport, name: str) -> str:
    return _html(sweep_page.page_of(sweep, name))


def render_prediction(prediction: Prediction, explained: Predicted | None, name: str) -> str:
    return _html(prediction_page.page_of(prediction, explained, name))


def render_goodput(goodput: Goodput) -> str:
    return _html(goodput_page.page_of(goodput))


def _html(page: Page, data: dict[str, Any] | None = None) -> str:
    sections = [each._replace(figures=[*filter(None, each.figures)]) for each in page.sections]
    sections = [each for each in sections if each.figures]
    figures = [*(each.figure for each in page.cards), *(figure for each in sections for figure in each.figures)]
    has_plots = any(isinstance(body, Plot) for each in figures if each is not None for body in each.bodies)
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_source),
        autoescape=True,
        finalize=lambda value: one_line(value) if type(value) is str else value,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(packed=lambda text: _packed(text.encode()), line=line_text, time=time_text)
    environment.filters.update(
        kind=lambda value: type(value).__name__, source=lambda name: markupsafe.Markup(_source(name))
    )
    return environment.get_template("page.html").render(
        page=page._replace(sections=sections),
        library=_library() if has_plots else None,
        data=data and _packed(msgspec.json.encode(data)),
        version=VERSION,
    )


def _source(name: str) -> str:
    return resources.files(__name__).joinpath(name).read_text("utf-8")


@functools.cache
def _library() -> tuple[str, str]:
    """Its version, and its packed code."""
    from plotly.offline import get_plotlyjs, get_plotlyjs_version

    return get_plotlyjs_version(), _packed(get_plotlyjs().encode())


def _packed(raw: bytes) -> str:
    """Packed text takes a third of the room, and no name in it can end its element."""
    return base64.b64encode(gzip.compress(raw, 6, mtime=0)).decode()
