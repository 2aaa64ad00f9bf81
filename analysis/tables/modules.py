"""The forward, backward and recomputation time of watched modules."""

from __future__ import annotations

import collections
from typing import NamedTuple

from rankprof.analysis.tables.intervals import covered_apart_from_ns, covered_ns
from rankprof.schema import BACKWARD, FORWARD, RECOMPUTE, Row


class ModuleTimes(NamedTuple):
    name: str
    calls: int
    forward_ns: int | None
    backward_ns: int | None
    recompute_ns: int | None
    kept_bytes: int | None  # allocated by its forward and not yet freed, for the call that kept most


def module_times(rows: list[Row]) -> list[ModuleTimes]:
    """Each module's times in one iteration. Recomputation is in neither forward nor backward."""
    by_name: dict[str, dict[str, list[Row]]] = {}
    for row in rows:
        if row.kind in (FORWARD, BACKWARD, RECOMPUTE):
            by_name.setdefault(row.name, collections.defaultdict(list))[row.kind].append(row)
    recomputed = [row for row in rows if row.kind == RECOMPUTE and not _inside_recomputation(row, rows)]
    return [
        ModuleTimes(
            name,
            calls=len(own[FORWARD]),
            forward_ns=covered_ns(own[FORWARD]),
            backward_ns=covered_apart_from_ns(own[BACKWARD], recomputed) if own[BACKWARD] else None,
            recompute_ns=covered_ns(own[RECOMPUTE]),
            kept_bytes=max((row.size_bytes for row in own[FORWARD] if row.size_bytes is not None), default=None),
        )
        for name, own in by_name.items()
    ]


def _inside_recomputation(row: Row, rows: list[Row]) -> bool:
    return row.parent is not None and rows[row.parent].kind == RECOMPUTE
