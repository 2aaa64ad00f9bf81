"""The page of a job's goodput."""

from __future__ import annotations

from collections.abc import Iterator

from rankprof.analysis.report import Goodput
from rankprof.analysis.wording import counted, duration_text, listed, time_text
from rankprof.exporters import sentences
from rankprof.exporters.page.elements import (
    Card,
    Code,
    Figure,
    Number,
    Page,
    Row,
    Section,
    Tile,
    bar,
    number,
    stacked,
    table,
)
from rankprof.exporters.page.time_figures import wall, wall_colour


def page_of(goodput: Goodput) -> Page:
    wall_ns, attempts = sum(goodput.times_ns.values()), goodput.attempts
    share = goodput.times_ns["training"] / (wall_ns or 1)
    at_most = "at most " * goodput.is_upper_bound
    tiles = [
        Tile("Goodput", f"{share:.0%}", f"of the wall time {at_most}".strip(), share),
        Tile("Wall time", duration_text(wall_ns), "from the first start to the last end"),
        Tile("Attempts", f"{len(attempts):,}", f"{sum(each.ended_by is not None for each in attempts):,} failed"),
    ]
    if lost_ns := goodput.times_ns["lost_work"]:
        what = "or more was " * goodput.is_upper_bound + "trained, and not kept by a checkpoint"
        tiles.append(Tile("Lost work", duration_text(lost_ns), what))
    sections = [
        Section("Wall time", [wall(goodput.times_ns, "Where the job's time went")]),
        Section("Attempts", [_attempts(goodput), _endings(goodput)]),
    ]
    kept = f"Of the job's {duration_text(wall_ns)}, {at_most}{duration_text(goodput.times_ns['training'])} was training"
    verdict = f"Goodput is {at_most}{share:.0%}.", f"{kept} that it kept."
    about = f"{counted(len(attempts), 'attempt')} of one job, up to run {attempts[-1].run_id}"
    return Page(
        "goodput", about, "plain", "The whole job", *verdict, tiles, list(_cards(goodput)), sections, goodput.notes
    )


def _cards(goodput: Goodput) -> Iterator[Card]:
    if hosts := goodput.recurring_hosts:
        rows = (Row([Code(host[:60]), number(count), bar(count, "red")]) for host, count in hosts.items())
        figure = Figure("Attempts in which each host failed first", "", [table(("Host", "Attempts", ""), rows, 8)])
        host, count = next(iter(hosts.items()))
        problem = f"Host {host[:60]} failed first in {count} attempts."
        yield Card("A host that keeps failing", [problem], [], "Check that host, or run the job without it.", figure)
    if (advice := goodput.advice) is not None:
        cases = [
            ("as it was", advice.interval_ns, advice.lost_share, "grey"),
            ("at best", advice.best_interval_ns, advice.least_lost_share, "blue"),
        ]
        rows = (
            Row([name, Number(duration_text(ns), ns), bar(share, colour), number(share, ".1%")])
            for name, ns, share, colour in cases
        )
        caption = "The best is an estimate, for failures that come at the rate that this job had."
        titles = "Interval", "Every", "", "Share"
        figure = Figure("Time lost to checkpoints and to failures", caption, [table(titles, rows)])
        takes = f"A checkpoint takes {time_text(advice.cost_ns)}"
        lines = [f"{takes}, and one came every {duration_text(advice.interval_ns)} of training."]
        best = (
            f"At this rate of failures, a checkpoint every {duration_text(advice.best_interval_ns)} would lose least."
        )
        yield Card("How often to save", lines, [], best, figure)


def _attempts(goodput: Goodput) -> Figure:
    rows = []
    for place, each in enumerate(goodput.attempts, 1):
        ns, lost_ns = sum(each.times_ns.values()), each.times_ns["lost_work"]
        cells = [
            number(place),
            stacked((name, wall_colour(name), own) for name, own, _ in sentences.wall_shares(each.times_ns)),
            Number(duration_text(ns), ns),
            Number(duration_text(lost_ns), lost_ns) if lost_ns else None,
            number(each.iterations),
            each.status.replace("_", " "),
            Code(each.run_id[:80]),
        ]
        rows.append(Row(cells))
    titles = "Attempt", "", "Took", "Lost work", "Iterations", "Status", "Run"
    caption = "A bar adds up each kind of time. It does not show their order."
    return Figure("The time of each attempt", caption, [table(titles, rows, shown=20)])


def _endings(goodput: Goodput) -> Figure | None:
    rows = [
        Row([number(place), each.ended_by, Code(listed(each.hosts)) if each.hosts else None])
        for place, each in enumerate(goodput.attempts, 1)
        if each.ended_by
    ]
    return Figure("Why attempts failed", "", [table(("Attempt", "Failure", "Host"), rows)]) if rows else None
