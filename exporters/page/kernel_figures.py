"""The figures about kernels, from a run's captures or from traces alone."""

from __future__ import annotations

from collections.abc import Iterator

from rankprof.analysis.kernel_report import Kernels
from rankprof.exporters.kernel_sections import Section, blocks
from rankprof.exporters.page.elements import Cell, Code, Figure, Number, Row, Table, bar, ms, stacked, table
from rankprof.exporters.page.rank_figures import rank_cell

_MOST_ROWS, _MOST_RANKS = 15, 8
_UNFOLDED = 1  # of the ranks


def kernel_figures(kernels: Kernels) -> Iterator[Figure]:
    has_times = (times := device_time(kernels)) is not None
    yield from [times] if times else []
    every = list(blocks(kernels, _MOST_ROWS, _MOST_RANKS))[has_times:]  # the first would repeat that figure
    first_folded = len(every) - min(len(kernels.ranks), _MOST_RANKS) + _UNFOLDED
    for place, block in enumerate(every):
        yield Figure(block.title, "", list(map(_table, block.sections)), is_folded=place >= first_folded)


def device_time(kernels: Kernels, shown: int = 12) -> Figure | None:
    """The straggler comes first."""
    rows = []
    for rank, time in ((each.rank, each.time) for each in kernels.ranks if each.time is not None):
        sizes = [
            ("computing", "blue", time.computing_ns),
            ("exposed communication", "hatched", time.exposed_ns),
            ("copies", "yellow", time.copying_ns),
            ("idle", "red", time.idle_ns),
        ]
        cells = rank_cell(rank), stacked(sizes), *map(ms, (*time[1:], time.span_ns))
        rows.append(Row(cells, is_marked=kernels.straggler is not None and kernels.straggler.rank == rank))
    if len(rows) > shown:
        rows.sort(key=lambda row: not row.is_marked)
    titles = "Rank", "", "Computing", "Exposed comm", "Copies", "Idle", "Overlapped", "Span"
    caption = "Times are in ms, over each rank's whole trace. Exposed communication has no computing beside it."
    return Figure("Device time on each rank", caption, [table(titles, rows, shown)]) if rows else None


def _table(section: Section) -> Table:
    """A row with nothing but a name says how many rows were cut. A column of shares gets bars."""
    texts, footer = [row for row in section.rows if any(row[1:])], [row[0] for row in section.rows if not any(row[1:])]
    has_shares, rows = "share" in section.head, []
    for name, *figures in texts:
        cells = [name if section.head[0].startswith("why") else Code(name), *map(_cell, figures)]
        time = cells[1]
        rows.append(Row([*cells, bar(time.value) if has_shares and isinstance(time, Number) else None]))
    titles = [title if title == "ms" else title[:1].upper() + title[1:] for title in section.head]
    return table([*titles, ""], rows, shown=5)._replace(footer="".join(footer))


def _cell(text: str) -> Cell:
    try:
        return Number(text, float(text.replace(",", "").rstrip("%")))
    except ValueError:
        return None if text == "-" else text
