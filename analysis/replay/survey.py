"""A quick look at every rank of a job that is too large to replay whole. It chooses the ranks to replay."""

from __future__ import annotations

import collections
import functools
from collections.abc import Hashable
from typing import Any

import numpy as np

from rankprof.analysis.arrays import Array, lower_median
from rankprof.analysis.mapping import Mapper
from rankprof.analysis.readers.record import Record
from rankprof.analysis.runs.series import Series
from rankprof.analysis.tables.transfers import waiting_ns
from rankprof.schema import RECV, SEND, TRANSFER, Row

Link = tuple[int, int]


def _channel(rank: int, row: Row) -> tuple[Hashable, str, Link | None]:
    """The same for all ends of the operations that share one count of sequence numbers."""
    group = None if row.group is None else (row.group.name, row.group.ranks[:2])
    if row.peer is None or not row.name.endswith((SEND, RECV)):
        return group, row.name, None
    return group, row.name[:-4], (rank, row.peer) if row.name.endswith(SEND) else (row.peer, rank)


def _look_at(phase: str, numbers: list[int], record: Record) -> tuple[list[Any], dict[Any, Array]]:
    """The rank's waiting in each iteration, and for each channel its sequence numbers and their times."""
    waited_ns, alike = dict[int, Any](), collections.defaultdict(list)
    for _, detail in record.details(phase, numbers):
        waited_ns[detail.number] = waiting_ns(detail)
        for row in detail.rows:
            if row.kind == TRANSFER and row.group is not None:
                alike[row.group.name, row.name, row.peer].append(row)
    times = {
        _channel(record.rank, rows[0]): np.array(
            [[row.sequence for row in rows], [row.device_ns for row in rows]], float
        )
        for rows in alike.values()
    }
    return list(map(waited_ns.get, numbers)), times


class Survey:
    def __init__(self, series: Series, numbers: list[int], mapper: Mapper) -> None:
        self._series, waited_ns = series, []
        self._least: dict[Any, Array] = {}  # by channel: the sequence numbers, and the least time at any end
        self._ends: collections.Counter[Any] = collections.Counter()
        for own_ns, times in mapper(
            "surveying ranks", functools.partial(_look_at, series.phase, numbers), series.records
        ):
            waited_ns.append(own_ns)
            for channel, own in times.items():
                if np.array_equal(own[0], (least := self._least.setdefault(channel, own))[0]):
                    np.fmin(least, own, out=least)
                    self._ends[channel] += 1
        self._work_ns = series.time_ns[series.numbers.searchsorted(numbers)] - np.array(waited_ns, float).T

    def wire_ns(self, rank: int, row: Row) -> int | None:
        """A collective's time at the rank that came last, replayed or not. None unless all its ranks were seen."""
        channel = _channel(rank, row)
        if row.group is None or row.sequence is None or self._ends[channel] < len(row.group.ranks):
            return None
        sequences, times_ns = self._least[channel]
        ns = times_ns[min(sequences.searchsorted(row.sequence), len(sequences) - 1)]
        return None if np.isnan(ns) else int(ns)

    def chosen(self, count: int, stages: Array) -> list[Record]:
        """About so many ranks: the busiest, those of the slowest link, and an even spread of the rest.

        Each comes with all that it sends to, directly or not, so that pipelines and rings stay whole.
        """
        excess_ns, ranks = np.nan_to_num(self._work_ns), np.array(self._series.ranks)
        for stage in np.unique(stages):
            excess_ns[:, stages == stage] -= lower_median(excess_ns[:, stages == stage], axis=1)[:, None]
        links = {channel[2]: np.nansum(times[1]) for channel, times in self._least.items() if channel[2] is not None}
        peers = collections.defaultdict(set)
        for sender, receiver in links:
            peers[sender].add(receiver)
            peers[receiver].add(sender)
        busiest = ranks[np.argsort(-np.median(excess_ns, axis=0))].tolist()
        suspects = [
            busiest[0],
            *max(links, key=links.__getitem__, default=()),
            *ranks[excess_ns.argmax(axis=1)],
            *busiest,
        ]
        spread = [busiest[int((turn * 0.618 + 0.5) % 1 * len(busiest))] for turn in range(4 * count)]
        chosen: set[int] = set()
        for candidates, enough in ((suspects, count // 3), (spread, count)):
            enough = max(enough, 2 * len(chosen) + 1)  # typical ranks must outnumber the suspects
            for rank in candidates:
                reached = {rank} if len(chosen) < enough else set()
                while reached := reached - chosen:
                    chosen |= reached
                    reached = {peer for each in reached for peer in peers[each]}
        return [record for record in self._series.records if record.rank in chosen]
