"""The page of a sweep. All its figures were measured."""

from __future__ import annotations

from collections.abc import Iterator

from rankprof.analysis.comparing.sweep import NOT_RUN, ConfigResult, SweepReport
from rankprof.analysis.wording import counted, time_text
from rankprof.exporters.page.elements import (
    Code,
    Figure,
    Page,
    Row,
    Section,
    Tile,
    bar,
    first_sentence,
    ms,
    number,
    size_unit,
    table,
)


def page_of(sweep: SweepReport, name: str) -> Page:
    ran = [each for each in sweep.results if each.phase is not None]
    others = [
        Row([Code(each.layout.label), each.status.replace("_", " "), each.reason])
        for each in sorted(sweep.results, key=lambda each: each.status == NOT_RUN)
        if each.phase is None
    ]
    rest = Figure("Configs with no result", "", [table(("Config", "Status", "Reason"), others)]) if others else None
    return Page(
        name,
        f"{name}, a sweep of {counted(len(sweep.results), 'config')}",
        "good" if sweep.fitting else "bad",
        "Measured",
        *first_sentence(sweep.verdict),
        tiles=list(_tiles(sweep, ran)),
        sections=[Section("Configs", [_measured(sweep, ran) if ran else None, rest])],
    )


def _rate(result: ConfigResult, unit: str) -> float | None:
    return None if result.phase is None else result.phase.rates[unit]


def _step_ns(result: ConfigResult) -> float | None:
    return None if result.phase is None else result.phase.step_ns


def _tiles(sweep: SweepReport, ran: list[ConfigResult]) -> Iterator[Tile]:
    count, fitting = len(sweep.results), [each for each in ran if each.layout in sweep.fitting]
    yield Tile("Configs that ran", f"{len(ran):,}", f"of {count:,}", len(ran) / max(count, 1))
    if len(fitting) < len(ran):
        yield Tile(
            "Within the memory limit", f"{len(fitting):,}", f"of the {len(ran):,} that ran", len(fitting) / len(ran)
        )
    for unit in ("tokens", "samples") if fitting else ():
        if all(_rate(each, unit) for each in fitting):
            best = max(fitting, key=lambda each: _rate(each, unit) or 0)
            yield Tile("Best throughput", f"{_rate(best, unit):,.0f} {unit}/s", best.layout.label)
            break
    if fitting:
        best = min(fitting, key=lambda each: _step_ns(each) or 0)
        yield Tile("Shortest iteration", time_text(_step_ns(best) or 0), best.layout.label)


def _measured(sweep: SweepReport, ran: list[ConfigResult]) -> Figure:
    """Configs may have different batches, so the bars are of throughput if all have counted it."""
    unit = next((unit for unit in ("tokens", "samples") if all(_rate(each, unit) for each in ran)), None)
    size_name, size = size_unit(each.reserved_bytes for each in ran)
    rows, fitting = [], set(sweep.fitting)
    fastest_first = sorted(ran, key=lambda each: -(_rate(each, unit) or 0) if unit else _step_ns(each) or 0)
    for each in sorted(fastest_first, key=lambda each: each.layout not in fitting):
        colour = ("blue", "") if len(fitting) == len(ran) else ("blue", "within the memory limit")
        colour = colour if each.layout in fitting else ("grey", "over the memory limit")
        cells = [
            Code(each.layout.label),
            bar(_rate(each, unit) if unit else _step_ns(each), *colour),
            number(_rate(each, "tokens")),
            number(_rate(each, "samples"), ",.1f"),
            ms(_step_ns(each)),
            number(None if each.phase is None else each.phase.mfu, ".1%"),
            number(each.peak_bytes, ",.2f", size),
            number(each.reserved_bytes, ",.2f", size),
            each.reason if each.layout in fitting else "over the limit",
        ]
        rows.append(Row(cells))
    titles = ["Config", "Throughput" if unit else "Iteration time", "Tokens/s", "Samples/s", "Iteration, ms", "MFU"]
    titles += f"Peak, {size_name}", f"Reserved, {size_name}", "Note"
    caption = "A longer bar is faster." if unit else "A shorter bar is faster, if the configs have equal batches."
    caption += " Configs that reserve more memory than the limit come last." * (len(fitting) < len(ran))
    return Figure("The configs that ran", caption, [table(titles, rows, shown=20)])
