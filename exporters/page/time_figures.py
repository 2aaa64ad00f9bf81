"""The figures about where a run's time goes. Each is None if the run has nothing to show in it."""

from __future__ import annotations

from rankprof.analysis.report import Account, Part, Phase, Report
from rankprof.analysis.wording import duration_text, line_text, time_text, up_to
from rankprof.exporters import sentences
from rankprof.exporters.page.elements import (
    Code,
    Figure,
    Flame,
    Number,
    Plot,
    Row,
    bar,
    ms,
    number,
    percent,
    stacked,
    table,
)
from rankprof.schema import Frame

_WALL_COLOURS = {
    "training": "blue",
    "lost work": "red",
    "start-up": "sky",
    "checkpointing": "yellow",
    "evaluation": "green",
    "hanging": "purple",
    "between attempts": "hatched",
}
_LEAST_WALL_NS = 50e6  # less is shown as 0.0 s


def is_on_cpu(report: Report) -> bool:
    return all(each.device == "cpu" for each in report.ranks.values())


def iterations(report: Report, part: str | None = None, since: int | None = None) -> Figure | None:
    """It may add the line of one part, and mark the iteration in which something began."""
    if report.charts is None or report.main is None:
        return None
    caption = " ".join(sentences.spread(report.main))
    if len(report.charts.numbers) < report.main.iterations:
        caption += " Each point is the longest of its neighbours."
    options = {"part": part if part in report.charts.points else None, "since": since}
    return Figure("Time of each iteration", caption, [Plot("iterations", options)])


def account(report: Report) -> Figure | None:
    main = report.main
    if main is None or not main.step_ns or not (parts := list(sentences.parts(main))):
        return None
    accounts = {} if main.breakdown is None or is_on_cpu(report) else main.breakdown.parts
    rows = []
    for name, part in parts:
        sizes = _sizes(part, accounts.get(name)) if name in main.parts else [("", "grey", part.ns)]
        waiting_ns, idle_ns = accounts[name][1:] if name in accounts else (part.waiting_ns, None)
        cells = name, ms(part.ns), stacked(sizes), percent(part.ns, main.step_ns), ms(waiting_ns), ms(idle_ns)
        rows.append(Row(cells))
    caption = f"{sentences.step_time(main)}. The parts are means over the ranks, and add up to that."
    if main.breakdown is not None and main.breakdown.idle_is_upper_bound:
        caption += f" {sentences.IDLE_IS_A_BOUND}"
    caption = " ".join([caption, *sentences.other_work(main)])
    titles = "Part", "ms", "", "Share", "Waiting, ms", "Idle, ms"
    return Figure("Where an iteration's time goes", caption, [table(titles, rows, shown=20)])


def _sizes(part: Part, account: Account | None) -> list[tuple[str, str, float | None]]:
    waiting = "waiting for communication", "hatched", (account or part).waiting_ns
    if account is None:
        return [("", "blue", part.ns)] if part.work_ns is None else [("work", "blue", part.work_ns), waiting]
    idle = "device idle", "red", account.idle_ns
    if account.computing_ns is None:
        return [("computing or waiting", "sky", part.ns - account.idle_ns), idle]
    return [("computing", "blue", account.computing_ns), waiting, idle]


def phases(report: Report) -> Figure | None:
    def row(phase: Phase) -> Row:
        rates = number(phase.rates["tokens"]), number(phase.rates["samples"], ",.1f"), number(phase.mfu, ".1%")
        return Row([Code(phase.name[:80]), ms(phase.step_ns), number(phase.iterations), *rates])

    if len(report.phases) < 2:
        return None
    titles = "Phase", "ms per iteration", "Iterations", "Tokens/s", "Samples/s", "MFU"
    caption = "" if report.main is None else f"The other charts are of {report.main.name[:80]}."
    return Figure("Phases", caption, [table(titles, map(row, report.phases))])


def modules(report: Report) -> Figure | None:
    if report.charts is None or not report.charts.modules:
        return None
    rows = []
    for each in report.charts.modules:
        sizes = stacked(zip(("forward", "backward", "recompute"), ("sky", "blue", "green"), each.mean_ns))
        cells = (
            Code(each.name[-100:]),
            ms(sum(each.mean_ns)),
            sizes,
            number(each.slowest_rank, ".0f"),
            ms(each.slowest_ns),
        )
        rows.append(Row(cells, each.slowest_rank))
    titles = "Module", "ms", "", "Slowest rank", "Its ms"
    caption = "Each time is a mean over the ranks, and includes waiting."
    return Figure(
        "Modules",
        caption,
        [table(titles, rows, shown=8)],
        is_half=all(len(each.name) < 20 for each in report.charts.modules),
    )


def wall(times_ns: dict[str, float] | None, title: str, is_half: bool = False) -> Figure | None:
    if not times_ns or max(times_ns.values()) < _LEAST_WALL_NS:
        return None
    rows = (
        Row([name, Number(duration_text(ns), ns), bar(ns, wall_colour(name)), number(share, ".1%")])
        for name, ns, share in sentences.wall_shares(times_ns)
        if ns >= _LEAST_WALL_NS
    )
    caption = f"It is {duration_text(sum(times_ns.values()))} in all."
    return Figure(title, caption, [table(("Spent on", "Time", "", "Share"), rows)], is_half)


def wall_colour(name: str) -> str:
    return _WALL_COLOURS.get(name, "grey")


def roles(report: Report) -> Figure | None:
    rows = []
    for each in report.roles:
        busy = each.busy_share
        shares = None if busy is None else stacked([("busy", "blue", busy), ("idle", "hatched", 1 - busy)])
        rows.append(Row([Code(each.name[:80]), number(busy, ".0%"), shares, number(each.processes), each.status]))
    titles = "Role", "Busy", "", "Processes", "Status"
    return Figure("Roles", "A role is busy while it runs or trains its model.", [table(titles, rows)]) if rows else None


def flame(report: Report, blamed: Frame | None = None) -> Figure | None:
    if report.charts is None or report.charts.idle is None:
        return None
    reading = "A wider box is more time, and the boxes below it are what it called. Click a box to zoom in."
    if is_on_cpu(report):
        title, whole = "Where the training thread spends its time", "All sampled time"
    else:
        title, whole = "What the host runs while the device is idle", "All sampled idle time"
    return Figure(
        title,
        f"The times are estimated from stack samples, and leave out rankprof's own. {reading}",
        [Flame(whole, report.charts.idle.root, blamed)],
    )


def idle_lines(report: Report) -> Figure | None:
    if report.charts is None or report.charts.idle is None or not report.charts.idle.lines:
        return None
    rows = []
    for (location, inside), part, cause, ns in report.charts.idle.lines:
        line = "code that has no Python frame" if location is None else line_text(location)
        called = None if inside is None else Code(inside.function[:60])
        rows.append(Row([Code(line), ms(ns), bar(ns, "orange"), called, part, sentences.CAUSE_NAMES.get(cause, cause)]))
    titles = "Line", "ms", "", "Inside", "Part", "Cause"
    return Figure(
        "The costliest lines", "Each time is a mean for one iteration on one rank.", [table(titles, rows, shown=6)]
    )


def idle_causes(report: Report, marked: str | None = None) -> Figure | None:
    main = report.main
    if main is None or main.breakdown is None or not main.step_ns:
        return None
    rows = [
        Row(
            [sentences.CAUSE_NAMES.get(cause, cause), ms(ns), bar(ns, "red"), percent(ns, main.step_ns)],
            is_marked=cause == marked,
        )
        for cause, ns in main.breakdown.idle_causes_ns.items()
        if ns >= 5000
    ]
    idle = up_to(main.breakdown.idle_is_upper_bound) + time_text(main.breakdown.whole.idle_ns)
    caption = f"The device is idle for {idle} in an iteration."
    titles = "Cause", "ms", "", "Of the iteration"
    return Figure("Why the device is idle", caption, [table(titles, rows)]) if rows else None
