"""How text and tables reach a terminal. Every string goes through `text`, so no name is ever read as markup."""

from __future__ import annotations

import os
import sys
from collections.abc import Container, Iterable, Sequence

from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from rankprof.text import one_line

PIPE_WIDTH = 120
_NARROW = 80
_MOST_CHARACTERS = 4 * PIPE_WIDTH


def console(pipe_width: int = PIPE_WIDTH) -> Console:
    """Pipes, `NO_COLOR` and narrow terminals get no colour or style."""
    on_terminal = sys.stdout.isatty()
    is_plain = not on_terminal or bool(os.environ.get("NO_COLOR")) or Console().width < _NARROW
    return Console(width=None if on_terminal else pipe_width, color_system=None if is_plain else "auto")


def lines_of(items: Iterable[RenderableType], on: Console | None = None) -> list[str]:
    """By default, a pipe's lines are not wrapped."""
    on = on or console(pipe_width=10_000)
    with on.capture() as captured:
        for item in items:
            on.print(item)
    return [line.rstrip(" ") for line in captured.get().splitlines()]


def text(words: str, style: str = "") -> Text:
    return Text(one_line(words), style)


def paragraph(words: str, style: str = "", indent: int = 0) -> RenderableType:
    """Spaces at its start indent all its lines."""
    inner = words[:_MOST_CHARACTERS].lstrip(" ")
    return Padding(text(inner, style), (0, 0, 0, indent + len(words) - len(words.lstrip(" "))), expand=False)


def table(head: Sequence[str], rows: Iterable[Sequence[str | Text]], left: Container[int] = (0,)) -> Table:
    """Columns are set to the right, but for those in `left`."""
    made = Table(box=None, pad_edge=False, header_style="dim")
    for place, title in enumerate(head):
        made.add_column(text(title), justify="left" if place in left else "right", overflow="fold")
    for row in rows:
        made.add_row(*(text(cell) if isinstance(cell, str) else cell for cell in row))
    return made


def ms(ns: float | None, digits: int = 2) -> str:
    return "-" if ns is None else f"{ns / 1e6:.{digits}f}"
