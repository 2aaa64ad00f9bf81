"""Plain tables for a terminal."""

from __future__ import annotations

from collections.abc import Container, Sequence

from rankprof.text import one_line


def aligned(rows: Sequence[Sequence[str]], left: Container[int] = (0,)) -> list[str]:
    """Columns are set to the right, but for those in `left`."""
    cells = [list(map(one_line, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    forms = [f"{'<' if place in left else '>'}{width}" for place, width in enumerate(widths)]
    return ["  ".join(map(format, row, forms)).rstrip() for row in cells]
