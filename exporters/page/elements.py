"""What every page is made of. `page.html` lays these out, and escapes all their text."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Union

from rankprof.analysis.report import Call
from rankprof.schema import Frame


class Number(NamedTuple):
    text: str
    value: float  # by which it sorts


class Code(NamedTuple):
    """A name from the user's job, which may be long."""

    text: str


class Segment(NamedTuple):
    label: str
    colour: str  # a class of `page.css`
    size: float


class Bar(NamedTuple):
    """The bars of one column share a scale."""

    segments: Sequence[Segment]
    interval: tuple[float, float] | None = None
    limit: float | None = None

    @property
    def value(self) -> float:
        return sum(each.size for each in self.segments)


Cell = Union[str, Number, Code, Bar, None]  # None is a value that is not known


class Row(NamedTuple):
    cells: Sequence[Cell]
    rank: int | None = None  # which a click on the row chooses
    is_marked: bool = False


class Column(NamedTuple):
    title: str
    kind: str  # `text`, `number`, `code` or `bar`
    scale: float  # the length of a full bar


class Table(NamedTuple):
    columns: list[Column]
    rows: list[Row]
    legend: dict[str, str]  # the colour of each label
    shown: int  # rows, until the reader asks for all
    footer: str = ""


class Plot(NamedTuple):
    name: str  # of a function in `charts.js`
    options: dict[str, Any]


class Flame(NamedTuple):
    title: str  # of the root
    root: Call
    blamed: Frame | None


class RankGrid(NamedTuple):
    """A square for each rank."""

    labels: dict[int, str]
    legend: dict[str, str]


class Figure(NamedTuple):
    title: str
    caption: str
    bodies: Sequence[Table | Plot | Flame | RankGrid]
    is_half: bool = False  # two such stand side by side
    is_folded: bool = False


class Tile(NamedTuple):
    """A headline figure."""

    label: str
    value: str
    note: str = ""
    share: float | None = None  # fills its meter


class Card(NamedTuple):
    """A finding, beside the chart that shows it."""

    title: str
    lines: list[str]
    evidence: list[str]
    advice: str
    figure: Figure | None


class Section(NamedTuple):
    title: str
    figures: Sequence[Figure | None]  # None where there is nothing to show


class Page(NamedTuple):
    title: str
    about: str
    tone: str  # `bad`, `good`, `plain` or `predicted`
    badge: str
    verdict: str
    detail: str
    tiles: Sequence[Tile] = ()
    cards: Sequence[Card] = ()
    sections: Sequence[Section] = ()
    notes: Sequence[str] = ()


def table(titles: Sequence[str], rows: Iterable[Row], shown: int = 12) -> Table:
    """A column in which nothing is known is left out."""
    rows = list(rows)
    columns, legend = {}, {}
    for place, title in enumerate(titles):
        if cells := [row.cells[place] for row in rows if row.cells[place] not in (None, "")]:
            bars = [each for each in cells if isinstance(each, Bar)]
            scale = max((max(each.value, each.limit or 0, *(each.interval or ())) for each in bars), default=0)
            kind = "text" if isinstance(cells[0], str) else type(cells[0]).__name__.lower()
            columns[place] = Column(title, kind, scale or 1)
            for each in (each for bar in bars for each in bar.segments):
                if each.label and each.size > scale / 500:
                    legend[each.label] = each.colour
    rows = [row._replace(cells=[row.cells[place] for place in columns]) for row in rows]
    # A button that would show only two more rows is more trouble than they are.
    return Table(list(columns.values()), rows, legend, shown if len(rows) > shown + 2 else len(rows))


def number(value: float | None, form: str = ",.0f", unit: float = 1) -> Number | None:
    return None if value is None else Number(format(value / unit, form), value / unit)


def ms(ns: float | None) -> Number | None:
    return number(ns, ",.2f", 1e6)


def percent(part: float | None, whole: float) -> Number | None:
    return number(part, ".1%", whole) if whole else None


def bar(size: float | None, colour: str = "blue", label: str = "") -> Bar | None:
    return None if size is None else Bar([Segment(label, colour, max(size, 0))])


def stacked(segments: Iterable[tuple[str, str, float | None]]) -> Bar | None:
    known = [Segment(label, colour, size) for label, colour, size in segments if size is not None and size > 0]
    return Bar(known) if known else None


def size_unit(sizes_bytes: Iterable[float | None]) -> tuple[str, int]:
    """One unit for a whole column."""
    return ("GiB", 2**30) if max((size or 0 for size in sizes_bytes), default=0) >= 2**30 else ("MiB", 2**20)


def first_sentence(text: str) -> tuple[str, str]:
    """And the rest."""
    first, *rest = re.split(r"(?<=\.) (?=[A-Z])", text, maxsplit=1)
    return first, "".join(rest)
