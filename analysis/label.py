"""A run's config label: the user's, or one made from its layout."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from rankprof.analysis.layout import AXES, Layout, layout_of
from rankprof.analysis.record import Record


class Label(NamedTuple):
    text: str
    sizes: dict[str, int]  # of the axes that it names, and of any others that were detected
    layout: Layout
    gap: str | None = None  # why a detected label does not say more
    contradiction: str | None = None  # how the job differs from the label that the user gave


def label_text(sizes: dict[str, int], recomputes: bool | None) -> str:
    ending = [] if recomputes is None else ["RC" if recomputes else "noRC"]
    return "-".join([*(f"{axis}{sizes[axis]}" for axis in AXES if axis in sizes), *ending])


def label_of(records: list[Record]) -> Label:
    given = next(filter(None, (record.fact("config", str) for record in records)), None)
    world_size, layout = records[0].header.world_size, layout_of(records)
    if given is not None:
        sizes = sizes_in(given)
        differences = "; ".join(_differences(given, sizes, layout, records))
        contradiction = size_contradiction(given, world_size) or differences or None
        return Label(given, {**layout.sizes, **sizes}, layout, contradiction=contradiction)
    plain = world_size == 1 and not layout.recomputes and not (records[0].fact("layout", dict) or {}).get("sizes")
    if plain or not layout.sizes:
        return Label(f"world{world_size}", {}, layout, layout.doubt)
    unseen = "the job may recompute where rankprof cannot see it" if layout.recomputes is None else None
    return Label(label_text(layout.sizes, layout.recomputes), layout.sizes, layout, unseen)


def sizes_in(label: str) -> dict[str, int]:
    named = re.findall(rf"(?<![a-z])({'|'.join(AXES)})([1-9][0-9]{{0,8}})(?![0-9])", label.lower())
    return {axis: int(size) for axis, size in named}


def size_contradiction(label: str, world_size: int) -> str | None:
    """A label without `dp` leaves that axis the remaining ranks. `ep` may be folded over the others, or mean epochs."""
    sizes = sizes_in(label)
    needed = math.prod(size for axis, size in sizes.items() if axis != "ep")
    with_experts = needed * sizes.get("ep", 1)
    # A label such as `dp2-fsdp4` may have axes that we do not know.
    complete = sizes.keys() >= {"tp", "pp", "cp"} or len(re.findall(r"[A-Za-z][0-9]+", label)) == len(sizes)
    if "dp" in sizes and complete:
        folded = world_size == needed and ("pp" not in sizes or needed // sizes["pp"] % sizes.get("ep", 1) == 0)
        return None if folded or world_size == with_experts else f"it takes {with_experts} ranks, not {world_size}"
    return f"it takes a multiple of {needed} ranks, not {world_size}" if world_size % needed else None


def _differences(given: str, sizes: dict[str, int], layout: Layout, records: list[Record]) -> Iterator[str]:
    for axis, size in layout.sizes.items():
        if axis != "dp" and sizes.get(axis, size) != size:
            yield f"it says {axis}{sizes[axis]}, and the job has {axis}{size}"
    ending = re.search(r"(?<![A-Za-z])(no)?RC(?![A-Za-z])", given)
    # A job that has trained for no whole iteration may have yet to recompute.
    trained = all(record.fact("trainable_bytes", int) is not None and record.summaries.phases for record in records)
    if ending is not None and ending[1] and layout.recomputes:
        yield "it says noRC, and the job recomputes activations"
    elif ending is not None and not ending[1] and layout.recomputes is False and trained:
        yield "it says RC, and the job recomputes nothing"
