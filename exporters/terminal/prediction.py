"""The table of `rankprof predict`, and what one layout's prediction is made of."""

from __future__ import annotations

from collections.abc import Iterator

from rankprof.analysis.predicting.results import Estimate, Predicted, Prediction
from rankprof.analysis.wording import counted, ranks, time_text
from rankprof.exporters.prediction_sentences import fits, verdict
from rankprof.exporters.terminal.console import lines_of, table, text

_HEAD = ["config", "", "iteration ms", "90% interval", "peak MiB", "90% interval", "fits"]
_MOST_ROWS, _MOST_STAGES, _MOST_NOTES = 60, 16, 12


def render(prediction: Prediction, explained: Predicted | None) -> list[str]:
    layouts = prediction.layouts
    fitting = [each for each in layouts if each.fits is not False]
    # Where not all can be shown, those that do not fit are the first to go.
    chosen = {each.config for each in [*fitting, *(each for each in layouts if each.fits is False)][:_MOST_ROWS]}
    rows = (
        [each.config, _origin(each), *_cells(each.iteration_ns, 1e6), *_cells(each.peak_bytes, 2**20), fits(each)]
        for each in layouts
        if each.config in chosen
    )
    notes = prediction.notes[:_MOST_NOTES]
    if len(layouts) > len(chosen):
        notes.append(f"--json has {counted(len(layouts) - len(chosen), 'more layout')}")
    if prediction.refused:
        first = "{}, as {}".format(*next(iter(prediction.refused.items())))
        notes.append(f"the grid has {counted(len(prediction.refused), 'layout')} with no prediction, such as {first}")
    explained = explained or (fitting or layouts)[0]
    return lines_of(
        [
            table(_HEAD, rows, left=(0, 1, 6)),
            "",
            *(text(line, "bold") for line in verdict(prediction, fitting).splitlines()),
            *map(text, _explanation(explained)),
            *(text(f"note: {note}", "dim") for note in notes),
        ]
    )


def _origin(layout: Predicted) -> str:
    if layout.memory_is_measured:
        return "measured" if layout.time_is_measured or layout.iteration_ns is None else "time predicted"
    return "memory predicted" if layout.time_is_measured else "predicted"


def _cells(estimate: Estimate | None, unit: float) -> list[str]:
    if estimate is None:
        return ["-", ""]
    value, least, most = (f"{each / unit:,.{0 if estimate.value >= 100 * unit else 1}f}" for each in estimate)
    return [value, "" if estimate.least == estimate.most else f"{least} to {most}"]


def _explanation(layout: Predicted) -> Iterator[str]:
    yield f"The model's account of {layout.config}:"
    parts = ", ".join(f"{name} {size / 2**20:,.0f}" for name, size in layout.parts_bytes.items())
    yield f"  memory of the fullest rank, at its peak: {parts} MiB"
    if layout.parts_ns is not None:
        yield "  time of the slowest stage: " + ", ".join(
            f"{name} {time_text(ns)}" for name, ns in layout.parts_ns.items()
        )
    for stage, sizes in enumerate(layout.stages_bytes[:_MOST_STAGES]):
        first, (value, interval) = stage * layout.ranks_per_stage, _cells(Estimate(*sizes), 2**20)
        who = ranks(range(first, first + layout.ranks_per_stage))
        yield f"  peak of {who}: {value} MiB, " + (f"predicted as {interval}" if interval else "measured")
