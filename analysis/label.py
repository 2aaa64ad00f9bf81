"""A run's config label: the user's, or one made from what the ranks detected."""

from __future__ import annotations

import math
import re
from typing import NamedTuple

from rankprof.analysis.record import Record

AXES = ("dp", "tp", "ep", "pp", "cp")


class Label(NamedTuple):
    text: str
    sizes: dict[str, int]  # of the axes that it names
    assumed: list[str]  # its parts that nothing confirmed, as it spells them
    sources: list[str]
    unexplained: bool = False  # something was detected, but it does not add up


def _numbers(record: Record, key: str, least: int) -> dict[str, int]:
    found = (record.fact("layout", dict) or {}).get(key)
    pairs = found.items() if isinstance(found, dict) else ()
    return {axis: value for axis, value in pairs if axis in AXES and type(value) is int and value >= least}


def coordinates_of(record: Record) -> dict[str, int]:
    """The rank's place on the axes that were detected."""
    return _numbers(record, "coordinates", least=0)


def label_of(records: list[Record]) -> Label:
    given = next(filter(None, (record.fact("config", str) for record in records)), None)
    if given is not None:
        named = re.findall(rf"(?<![a-z])({'|'.join(AXES)})([1-9][0-9]{{0,8}})(?![0-9])", given.lower())
        return Label(given, {axis: int(size) for axis, size in named}, [], [])
    return _detected(records)


def _detected(records: list[Record]) -> Label:
    world_size = records[0].header.world_size
    layouts = [record.fact("layout", dict) or {} for record in records]
    known = max((_numbers(record, "sizes", least=1) for record in records), key=len)
    recomputes = any(layout.get("recomputation") for layout in layouts)
    if not known and not (world_size == 1 and recomputes):
        return Label(f"world{world_size}", {}, [], [])
    sizes = {axis: known.get(axis, 1) for axis in AXES if axis != "ep" or axis in known}
    sizes["dp"], left_over = divmod(world_size, math.prod(size for axis, size in sizes.items() if axis != "dp"))
    # A wrapper's data-parallel group may take in the expert and context-parallel ranks too.
    if left_over or known.get("dp", world_size) < sizes["dp"]:
        return Label(f"world{world_size}", {}, [], [], unexplained=True)
    parts = {axis: f"{axis}{size}" for axis, size in sizes.items()}
    # Axes that split the model leave no room for another if they account for every rank.
    certain = sizes["dp"] == 1
    assumed = [] if certain else [part for axis, part in parts.items() if axis not in known]
    if not recomputes and any((record.fact("model", dict) or {}).get("compile") for record in records):
        assumed.append("noRC")  # compiled code recomputes out of our sight
    sources: list[object] = next(
        (layout["sources"] for layout in layouts if isinstance(layout.get("sources"), list)), []
    )
    text = "-".join([*parts.values(), "RC" if recomputes else "noRC"])
    return Label(text, sizes, assumed, list(map(str, sources)))
