"""A run's config label: the user's, or one made from its layout."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from rankprof.analysis.readers.record import Record
from rankprof.analysis.runs.detection import Detected, detect_layout
from rankprof.analysis.runs.layout import Layout


class Label(NamedTuple):
    text: str
    layout: Layout  # the axes that it names, and any others that were detected
    detected: Detected
    gap: str | None = None  # why a detected label does not say more
    contradiction: str | None = None  # how the job differs from the label that the user gave


def label_of(records: list[Record]) -> Label:
    given = next(filter(None, (record.fact("config", str) for record in records)), None)
    world_size, detected = records[0].header.world_size, detect_layout(records)
    seen = detected.layout
    if given is not None:
        named = Layout.named_in(given)
        contradiction = size_contradiction(given, world_size) or "; ".join(_differences(named, seen, records)) or None
        return Label(given, Layout.of({**seen.sizes, **named.sizes}, seen.recomputes), detected, None, contradiction)
    plain = world_size == 1 and not seen.recomputes and not (records[0].fact("layout", dict) or {}).get("sizes")
    if plain or not seen.sizes:
        return Label(f"world{world_size}", seen, detected, detected.doubt)
    unseen = "the job may recompute where rankprof cannot see it" if seen.recomputes is None else None
    return Label(seen.label, seen, detected, unseen)


def size_contradiction(label: str, world_size: int) -> str | None:
    """A label without `dp` leaves that axis the remaining ranks. `ep` may be folded over the others, or mean epochs."""
    named = Layout.named_in(label)
    needed = named._replace(ep=None).ranks()
    # A label such as `dp2-fsdp4` may have axes that we do not know.
    complete = all((named.tp, named.pp, named.cp)) or len(re.findall(r"[A-Za-z][0-9]+", label)) == len(named.sizes)
    if named.dp and complete:
        folded = world_size == needed and (named.pp is None or needed // named.pp % (named.ep or 1) == 0)
        return None if folded or world_size == named.ranks() else f"it takes {named.ranks()} ranks, not {world_size}"
    return f"it takes a multiple of {needed} ranks, not {world_size}" if world_size % needed else None


def _differences(named: Layout, seen: Layout, records: list[Record]) -> Iterator[str]:
    for axis, size in seen.sizes.items():
        if axis != "dp" and named.sizes.get(axis, size) != size:
            yield f"it says {axis}{named.sizes[axis]}, and the job has {axis}{size}"
    # A job that has trained for no whole iteration may have yet to recompute.
    trained = all(record.fact("trainable_bytes", int) is not None and record.phases for record in records)
    if named.recomputes is False and seen.recomputes:
        yield "it says noRC, and the job recomputes activations"
    elif named.recomputes and seen.recomputes is False and trained:
        yield "it says RC, and the job recomputes nothing"
