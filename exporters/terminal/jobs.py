"""`rankprof goodput` and `rankprof list`."""

from __future__ import annotations

import time
from collections.abc import Iterator

from rich.console import RenderableType
from rich.padding import Padding

from rankprof.analysis.report import Goodput, RunEntry
from rankprof.analysis.wording import counted, duration_text, time_text
from rankprof.exporters import sentences
from rankprof.exporters.terminal.console import console, lines_of, paragraph, table
from rankprof.schema import FINISHED

_MOST_ATTEMPTS = 20


def _when(unix_ns: int) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(unix_ns / 1e9))


def render_goodput(goodput: Goodput) -> list[str]:
    return lines_of(_goodput(goodput), console())


def _goodput(goodput: Goodput) -> Iterator[RenderableType]:
    attempts, wall_ns = goodput.attempts, sum(goodput.times_ns.values())
    kept_ns, at_most = goodput.times_ns["training"], "at most " * goodput.is_upper_bound
    or_more = " or more" * goodput.is_upper_bound
    yield paragraph(
        f"Goodput is {at_most}{kept_ns / (wall_ns or 1):.0%}. The job took {duration_text(wall_ns)} over "
        f"{counted(len(attempts), 'attempt')}, and {at_most}{duration_text(kept_ns)} of that "
        "was training that it kept.",
        "bold",
    )
    rows = [[name, duration_text(ns), f"{share:.1%}"] for name, ns, share in sentences.wall_shares(goodput.times_ns)]
    yield Padding(table(["spent on", "time", "share"], rows), (1, 0, 1, 2), expand=False)
    for number, each in list(enumerate(attempts, 1))[-_MOST_ATTEMPTS:]:
        at_least = "at least " * (each.status != FINISHED)  # a rank that is killed loses its last lines
        iterations = f" and {at_least}{counted(each.iterations, 'iteration')}" * (each.iterations > 0)
        ran = duration_text(sum(each.times_ns.values())) + iterations
        lost_ns = each.times_ns["lost_work"]
        lost = f", losing {duration_text(lost_ns)} of work{or_more}" * (lost_ns > 0)
        yield paragraph(f"Attempt {number} (run {each.run_id}): {each.status.replace('_', ' ')} after {ran}{lost}.")
        yield from [paragraph(each.ended_by, indent=2)] if each.ended_by else []
    for host, count in list(goodput.recurring_hosts.items())[:3]:
        yield paragraph(f"Host {host} failed first in {count} attempts.", "yellow")
    if (advice := goodput.advice) is not None:
        yield paragraph(
            f"A checkpoint takes {time_text(advice.cost_ns)}, and the job saved one every "
            f"{duration_text(advice.interval_ns)} of training. At this rate of failures, it is best to save every "
            f"{duration_text(advice.best_interval_ns)}. Saving and lost work would then take about "
            f"{advice.least_lost_share:.0%} of the time on average. They took {advice.lost_share:.0%}{or_more}."
        )
    yield from (paragraph(f"note: {note}", "dim") for note in goodput.notes)


def render_list(entries: list[RunEntry]) -> list[str]:
    rows = [
        [
            *(each.run_id[:80], each.status.replace("_", " "), _when(each.start_ns), duration_text(each.wall_ns)),
            *(str(each.world_size), f"{each.iterations:,} {(each.phase or '')[:20]}", each.config[:60]),
            " ".join(name[:40] for name in (each.script, each.role) if name),
        ]
        for each in entries
    ]
    titles = ["run", "status", "started", "took", "ranks", "iterations", "config", "script and role"]
    return lines_of([table(titles, rows, left=(0, 1, 2, 6, 7))])
