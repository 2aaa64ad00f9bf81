"""One view of `rankprof top`."""

from __future__ import annotations

from rich.console import Console
from rich.text import Text

from rankprof.analysis.report import RankTimes, Report
from rankprof.analysis.wording import counted
from rankprof.exporters import sentences
from rankprof.exporters.terminal.console import lines_of, ms, paragraph, table
from rankprof.exporters.terminal.report import verdict
from rankprof.schema import BACKWARD, DATA, FORWARD

_PARTS = (DATA, FORWARD, BACKWARD)
_WIDE = 100


def render(report: Report, on: Console, height: int) -> list[str]:
    """If not all ranks fit, the blamed come first, and then those that work longest."""
    assert report.diagnosis is not None
    main, times = report.main, report.main.ranks if report.main else {}
    figures = [] if main is None else [f"{sentences.step_time(main)} (the most recent)", *sentences.rates(main)]
    lines = [*lines_of(verdict(report.diagnosis), on)[: max(3, height // 3)], ""]
    lines += lines_of(
        [paragraph(sentences.headline(report), "bold"), *(paragraph(each, indent=2) for each in figures), ""], on
    )
    blamed = {rank for finding in report.diagnosis.findings[:1] for rank in finding.ranks}
    room, ranks = max(2, height - len(lines) - 1), list(report.ranks)
    if len(ranks) > room:
        work_ns = {rank: own.whole.work_ns or 0 for rank, own in times.items()}
        ranks = sorted(ranks, key=lambda rank: (rank not in blamed, -work_ns.get(rank, 0)))[: room - 1]
    parts = _PARTS if on.width >= _WIDE else ()
    rows = [
        [
            Text(f"> {rank}", "bold red") if rank in blamed else str(rank),
            report.ranks[rank].host[:12],
            *_times(times.get(rank), parts),
            "-" if (size := report.ranks[rank].peak_bytes) is None else f"{size / 2**20:.0f}",
            report.ranks[rank].state,
        ]
        for rank in ranks
    ]
    shown = table(
        ["rank", "host", "iteration", "mean ms", "work ms", "wait ms", *parts, "peak MiB", "now"],
        rows,
        (1, 7 + len(parts)),
    )
    shown.columns[-1].max_width = max(8, on.width - 72 - 10 * len(parts))
    for column in shown.columns:
        column.no_wrap, column.overflow = True, "crop"
    hidden = len(report.ranks) - len(ranks)
    return [*lines, *lines_of([shown], on), *[f"There is no room for {counted(hidden, 'other rank')}."] * bool(hidden)]


def _times(own: RankTimes | None, parts: tuple[str, ...]) -> list[str]:
    """All of them are of the main phase, the iteration's number too."""
    if own is None:
        return ["-"] * (4 + len(parts))
    parts_ns = (own.parts[part].ns if part in own.parts else None for part in parts)
    return [
        str(own.last_iteration),
        *(ms(ns, 1) for ns in (own.whole.ns, own.whole.work_ns, own.whole.waiting_ns, *parts_ns)),
    ]
