"""Where in its iterations a rank deals with transfers. That tells a host's waiting for them from its other work."""

from __future__ import annotations

import collections
from typing import NamedTuple

import numpy as np

from rankprof.analysis.readers.record import Record
from rankprof.analysis.tables.frames import frames_from
from rankprof.analysis.tables.transfers import LONGEST_LAUNCH_NS
from rankprof.schema import ALL_PARTS, OTHER, PART, TRANSFER, WAIT, Frame, Row


class TransferPlaces(NamedTuple):
    launching_lines: set[Frame]  # that only queue collectives on the device
    parts: set[str]  # in which a transfer is issued or waited for


def transfer_places(record: Record, phase: str) -> TransferPlaces:
    """It goes by the last iteration that has detail. Without one, any part may have transfers."""
    if record.device == "cpu" or record.header.world_size == 1:
        return TransferPlaces(set(), set())
    for _, detail in record.details(phase, sorted(record.detailed.get(phase, ()))[-1:]):
        return TransferPlaces(_launching_lines(detail.rows), set(ALL_PARTS) if detail.dropped else _parts(detail.rows))
    return TransferPlaces(set(), set(ALL_PARTS))


def _launching_lines(rows: list[Row]) -> set[Frame]:
    rows_at = collections.defaultdict[str, list[Row]](list)
    for row in rows:
        if row.site is not None:
            rows_at[row.site].append(row)

    def only_launch(own: list[Row]) -> bool:
        are_queued = all(row.lane is not None and row.name != "barrier" for row in own)
        return are_queued and bool(np.median([row.host_ns or 0 for row in own]) < LONGEST_LAUNCH_NS)

    return set(frames_from(site for site, own in rows_at.items() if only_launch(own)))


def _parts(rows: list[Row]) -> set[str]:
    starts_ns = np.array([row.host_start_ns for row in rows if row.kind in (TRANSFER, WAIT)])
    is_in_a_part, names = np.zeros(len(starts_ns), bool), set()
    for part in (row for row in rows if row.kind == PART):
        is_inside = (starts_ns >= part.host_start_ns) & (starts_ns <= part.host_start_ns + (part.host_ns or 0))
        is_in_a_part |= is_inside
        if is_inside.any():
            names.add(part.name)
    return names if is_in_a_part.all() else {*names, OTHER}
