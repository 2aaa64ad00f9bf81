"""The tokens of a mixture of experts, from the splits of its all-to-alls.

A layer sends tokens to their experts, and later sends the results back with the same splits reversed. What a rank does
between the two is its experts' work. Backward has the same two, for the gradients.
"""

from __future__ import annotations

import collections
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import numpy as np

from rankprof.analysis.arrays import Array
from rankprof.analysis.readers.record import Record
from rankprof.analysis.report import ExpertLayer
from rankprof.analysis.tables.intervals import Coverage, is_timed
from rankprof.analysis.tables.transfers import waits_of
from rankprof.schema import FORWARDS, PART, RING, STEP, Detail, Row


class _End(NamedTuple):
    row: Row
    in_forward: bool
    waited: Coverage


class RoundTrip(NamedTuple):
    """The arrays are by the position in `ranks`."""

    group: Hashable
    layer: str | None  # None in backward
    ranks: list[int]
    sent: Array
    received: Array
    work_ns: Array  # NaN where it is not known


class IterationTrips(NamedTuple):
    number: int
    share: float  # of the phase's iterations, that it stands for
    trips: list[RoundTrip]


def round_trips(records: list[Record], phase: str, number: int) -> list[RoundTrip]:
    ends: dict[Hashable, dict[int, dict[int, _End]]] = collections.defaultdict(lambda: collections.defaultdict(dict))
    for record in records:
        for _, detail in record.details(phase, [number]):
            for end in _ends(detail):
                assert end.row.group is not None
                ends[end.row.group.name, end.row.group.ranks[:2]][end.row.sequence or 0][record.rank] = end
    return [each for group, own in ends.items() for each in _paired(group, [own[place] for place in sorted(own)])]


def _ends(detail: Detail) -> Iterator[_End]:
    rows = [row for row in detail.rows if row.splits is not None and row.group is not None]
    if not rows or detail.dropped:
        return
    waited = Coverage(filter(is_timed, waits_of(detail)))
    forwards = [row for row in detail.rows if row.kind == PART and row.name in FORWARDS]
    for row in rows:
        in_forward = any(0 <= row.host_start_ns - each.host_start_ns <= (each.host_ns or 0) for each in forwards)
        if row.parent is None or detail.rows[row.parent].kind not in (RING, STEP):
            yield _End(row, in_forward, waited)


def _counts(operation: dict[int, _End]) -> dict[int, tuple[int, ...]]:
    return {rank: end.row.splits[:2] for rank, end in operation.items() if end.row.splits is not None}


def _size(operation: dict[int, _End]) -> int:
    return sum(end.row.size_bytes or 0 for end in operation.values())


def _paired(group: Hashable, operations: list[dict[int, _End]]) -> Iterator[RoundTrip]:
    """The router's weights may travel with the same splits as the tokens, in an all-to-all of fewer bytes."""
    outward: dict[int, _End] | None = None
    for operation in operations:
        counts, earlier = _counts(operation), {} if outward is None else _counts(outward)
        is_reversed = earlier == {rank: pair[::-1] for rank, pair in counts.items()}
        if outward is not None and is_reversed and _size(outward) <= 4 * _size(operation) <= 16 * _size(outward):
            ranks, first = sorted(outward), next(iter(outward.values()))
            sent, received = np.array([earlier[rank] for rank in ranks], float).T
            layer = ((first.row.splits and first.row.splits.module) or "experts") if first.in_forward else None
            work_ns = np.array([_work_ns(outward[rank], operation[rank]) for rank in ranks], float)
            yield RoundTrip(group, layer, ranks, sent, received, work_ns)
            outward = None
        elif outward is None or not (is_reversed or counts == earlier) or _size(operation) > _size(outward):
            outward = operation


def _work_ns(outward: _End, back: _End) -> int | None:
    start_ns, end_ns = outward.row.device_start_ns, back.row.device_start_ns
    return None if start_ns is None or end_ns is None else end_ns - start_ns - back.waited.within_ns(start_ns, end_ns)


def layers_of(iterations: list[IterationTrips]) -> list[ExpertLayer]:
    layers: dict[str, ExpertLayer] = {}
    for share, trip in ((share, trip) for _, share, trips in iterations for trip in trips):
        if trip.layer is not None:
            layer = layers.setdefault(trip.layer, ExpertLayer(trip.layer, {}, {}))
            for sums, counts in ((layer.sent, trip.sent), (layer.received, trip.received)):
                for rank, count in zip(trip.ranks, counts.tolist()):
                    sums[rank] = sums.get(rank, 0) + count * share
    return list(layers.values())
