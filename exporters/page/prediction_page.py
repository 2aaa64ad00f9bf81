"""The page of `rankprof predict`. A predicted figure is marked wherever it stands, and has its interval."""

from __future__ import annotations

from collections.abc import Iterator

from rankprof.analysis.predicting.results import Estimate, Predicted, Prediction
from rankprof.analysis.wording import counted, ranks, time_text
from rankprof.exporters import prediction_sentences as sentences
from rankprof.exporters.page.elements import (
    Bar,
    Cell,
    Code,
    Figure,
    Number,
    Page,
    Row,
    Section,
    Segment,
    Tile,
    first_sentence,
    percent,
    size_unit,
    table,
)

_ABOUT = "\N{ALMOST EQUAL TO}\N{NARROW NO-BREAK SPACE}"
_MARKS = (
    f"A figure after {_ABOUT[0]} is a prediction. "
    "Its interval, the line on its bar, should hold the true value 9 times in 10."
)
_MODELS_ACCOUNT = "These parts are predictions, even where the whole was measured."


def page_of(prediction: Prediction, explained: Predicted | None, name: str) -> Page:
    fitting = [each for each in prediction.layouts if each.fits is not False]
    explained = explained or (fitting or prediction.layouts)[0]
    unit = size_unit(each.peak_bytes.value for each in prediction.layouts)
    refused = [Row([Code(label), why]) for label, why in prediction.refused.items()]
    left_out = (
        Figure("Layouts with no prediction", "", [table(("Config", "Reason"), refused)], is_folded=True)
        if refused
        else None
    )
    sections = [
        Section("Layouts", [_layouts(prediction, explained, unit), left_out]),
        Section("One layout in parts", list(_parts(explained, prediction.limit_bytes, unit))),
    ]
    return Page(
        f"predictions for {name}",
        f"{name}, predictions for {counted(len(prediction.layouts), 'layout')}",
        "predicted",
        "Prediction",
        *first_sentence(sentences.verdict(prediction, fitting).replace("\n", " ")),
        tiles=list(_tiles(prediction, explained, unit)),
        sections=sections,
        notes=prediction.notes,
    )


def _tiles(prediction: Prediction, layout: Predicted, unit: tuple[str, int]) -> Iterator[Tile]:
    if (time := layout.iteration_ns) is not None:
        if layout.time_is_measured:
            yield Tile("Measured iteration time", time_text(time.value), layout.config)
        else:
            interval = f"{time_text(time.least)} to {time_text(time.most)}"
            yield Tile("Predicted iteration time", _ABOUT + time_text(time.value), f"{interval}, for {layout.config}")
    peak, limit = layout.peak_bytes, prediction.limit_bytes
    value, least, most = (f"{size / unit[1]:,.1f} {unit[0]}" for size in peak)
    share = peak.value / limit if limit else None
    if layout.memory_is_measured:
        yield Tile("Measured peak memory", value, layout.config, share)
    else:
        yield Tile("Predicted peak memory", _ABOUT + value, f"{least} to {most}, for {layout.config}", share)
    if limit is not None:
        count, every = sum(bool(each.fits) for each in prediction.layouts), len(prediction.layouts)
        yield Tile("Predicted to fit", f"{count:,}", f"of {counted(every, 'layout')}", count / every)


def _cells(estimate: Estimate | None, is_measured: bool, unit: float, limit: float | None = None) -> list[Cell]:
    """The value, its interval and its bar."""
    if estimate is None:
        return [None] * 3
    value, least, most = (f"{each / unit:,.{0 if estimate.value >= 100 * unit else 1}f}" for each in estimate)
    if is_measured:
        return [Number(value, estimate.value), None, Bar([Segment("measured", "blue", estimate.value)], None, limit)]
    drawn = Bar([Segment("predicted", "predicted", estimate.value)], (estimate.least, estimate.most), limit)
    return [Number(_ABOUT + value, estimate.value), Number(f"{least} to {most}", estimate.most), drawn]


def _layouts(prediction: Prediction, explained: Predicted, unit: tuple[str, int]) -> Figure:
    rows = (
        Row(
            [
                Code(each.config),
                None if each.fits is None and not each.ran_out else sentences.fits(each),
                *_cells(each.iteration_ns, each.time_is_measured, 1e6),
                *_cells(each.peak_bytes, each.memory_is_measured, unit[1], prediction.limit_bytes),
            ],
            is_marked=each is explained,
        )
        for each in sorted(prediction.layouts, key=lambda each: each.fits is False)
    )
    titles = "Config", "Fits", "Iteration, ms", "Interval", "", f"Peak, {unit[0]}", "Interval", ""
    limit = " The red line is the memory limit, and layouts past it come last." * (prediction.limit_bytes is not None)
    return Figure("Time and memory of each layout", _MARKS + limit, [table(titles, rows, shown=20)])


def _parts(layout: Predicted, limit_bytes: int | None, unit: tuple[str, int]) -> Iterator[Figure]:
    accounts = [
        (f"Predicted peak memory of {layout.config}", layout.parts_bytes, *unit),
        (f"Predicted time of the slowest stage of {layout.config}", layout.parts_ns or {}, "ms", 1e6),
    ]
    for title, parts, name, size in accounts:
        rows = [
            Row(
                [
                    part,
                    Number(f"{_ABOUT}{value / size:,.1f}", value),
                    Bar([Segment("", "predicted", value)]),
                    percent(value, sum(parts.values())),
                ]
            )
            for part, value in parts.items()
            if value >= size / 20
        ]
        if rows:
            yield Figure(title, _MODELS_ACCOUNT, [table(("Part", name, "", "Share"), rows)], is_half=True)
    if len(layout.stages_bytes) > 1:
        rows = []
        for stage, sizes in enumerate(layout.stages_bytes):
            peak, first = Estimate(*sizes), stage * layout.ranks_per_stage
            cells = _cells(peak, peak.least == peak.most, unit[1], limit_bytes)
            rows.append(Row([Number(str(stage), stage), *cells, ranks(range(first, first + layout.ranks_per_stage))]))
        titles = "Stage", f"Peak, {unit[0]}", "Interval", "", "Ranks"
        yield Figure(f"Peak memory of each stage of {layout.config}", "", [table(titles, rows, shown=16)])
