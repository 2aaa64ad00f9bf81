"""Tables about kernels, on a terminal."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from rich.console import RenderableType
from rich.padding import Padding

from rankprof.exporters.kernel_sections import Block
from rankprof.exporters.terminal.console import paragraph, table


def kernel_tables(blocks: Iterable[Block]) -> Iterator[RenderableType]:
    for place, block in enumerate(blocks):
        yield from [""] * bool(place)
        yield paragraph(block.title, "bold")
        for number, section in enumerate(block.sections):
            yield Padding(table(*section), (int(number > 0), 0, 0, 2), expand=False)
