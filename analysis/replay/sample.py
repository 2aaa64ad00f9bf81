"""Iterations that have detail on every rank, as arrays that can be changed and played again."""

from __future__ import annotations

import collections
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from rankprof.analysis.arrays import Array
from rankprof.analysis.folders import Progress
from rankprof.analysis.replay.alignment import clocks_of
from rankprof.analysis.replay.graph import Graph
from rankprof.analysis.replay.operations import Operation, operations_of
from rankprof.analysis.replay.stages import declared_stages, stages_seen
from rankprof.analysis.replay.tracks import RING_KINDS, Track
from rankprof.analysis.series import Series
from rankprof.schema import ALL_PARTS, GATED

KINDS = (*ALL_PARTS, *RING_KINDS.values())
_KIND_NUMBERS = {kind: number for number, kind in enumerate(KINDS)}
_MOST_ITERATIONS = 64
_FEWEST_ITERATIONS = 6
# A large job is given fewer iterations, so that its report takes seconds.
_ROWS = 200_000


class Transfer(NamedTuple):
    """An operation, without its ends."""

    iteration: int
    name: str
    size_bytes: int | None
    payload: str | None
    members: int
    between_hosts: bool
    link: tuple[int, int] | None
    wire_ns: int
    seen: bool
    blurred: bool

    @property
    def kind(self) -> Hashable:
        """Those of one kind should take the same time."""
        return self[1:6]


class _Played(NamedTuple):
    graph: Graph
    gated: bool
    nodes: Array  # these three are by piece
    activities: Array
    shares: Array  # of its activity's work
    growth: Array  # of what is added to that
    transfers: slice


def candidates(series: Series) -> list[int]:
    """The timed iterations that have detail on every rank."""
    common = set(series.numbers.tolist())
    for record in series.records:
        places = record.detailed.get(series.phase)
        common = set() if places is None else common.intersection(places.numbers)
    return sorted(common)


def spread_out(available: list[int], numbers: Array, count: int) -> list[int]:
    """Evenly over the run, in which the first iterations have far more than their share of detail."""
    if len(available) <= count and 2 * len(available) > len(numbers):
        return available
    have = np.array(available)
    wanted = numbers[((np.arange(count) + 0.5) * len(numbers) / count).astype(int)]
    chosen = set(have[np.abs(have[None, :] - wanted[:, None]).argmin(axis=1)].tolist()) if available else set()
    spare = (number for number in reversed(available) if number not in chosen)
    return sorted([*chosen, *(number for number, _ in zip(spare, range(_FEWEST_ITERATIONS - len(chosen))))])


class Sample:
    """Ranks are given by their position in the series. Activities and transfers are numbered over all iterations."""

    def __init__(self, series: Series, progress: Progress = lambda *_: None) -> None:
        self.series = series
        self.numbers: list[int] = []
        self.transfers: list[Transfer] = []
        self.stages: Array = np.array(declared_stages(series.records) or [0] * len(series.records))
        self.ring_places: dict[int, tuple[Hashable, int]] = {}  # by rank: its ring, and its position in that
        self.waited_in: collections.Counter[str] = collections.Counter()  # by part, over all ranks
        self._hosts = {record.rank: record.header.host for record in series.records}
        self._clocks = clocks_of(series.records)
        self._played: list[_Played] = []
        self._columns: list[Array] = []
        self._waits: list[list[int]] = []
        self._activities = 0
        chosen = self._choose()
        for done, number in enumerate(chosen):
            progress("rebuilding iterations", done, len(chosen))
            if (tracks := tracks_of(series, number)) is not None:
                self._add(number, tracks)
        whole = np.concatenate([np.zeros((0, 5), int), *self._columns])
        self.iteration, self.rank, self.kind, self.step = whole[:, :4].T
        self.work_ns: Array = whole[:, 4].astype(float)
        self.wire_ns: Array = np.array([each.wire_ns * each.seen for each in self.transfers], float)
        self.waiting_ns: Array = np.array(self._waits, float).reshape(len(self), len(series.records))
        self.rows: Array = np.searchsorted(series.numbers, self.numbers)
        self.time_ns: Array = series.time_ns[self.rows]

    def __len__(self) -> int:
        return len(self.numbers)

    def _choose(self) -> list[int]:
        available = candidates(self.series)
        if not available:
            return []
        records = self.series.records[:: max(1, len(self.series.records) // 4)]
        rows = [
            len(detail.rows) for record in records for _, detail in record.details(self.series.phase, available[-1:])
        ]
        count = _ROWS // (len(self.series.records) * (max(rows, default=0) + 4))
        return spread_out(available, self.series.numbers, min(_MOST_ITERATIONS, max(count, _FEWEST_ITERATIONS)))

    def _add(self, number: int, tracks: list[Track]) -> None:
        if not self.numbers:
            self._find_places(tracks)
        operations = operations_of(tracks, self._clocks)
        graph = Graph(tracks, operations)
        firsts = np.cumsum([0, *(len(track.activities) for track in tracks)])
        nodes, owners, own_numbers, lengths = np.array(graph.pieces, np.int64).reshape(-1, 4).T
        graph.pieces = []
        activities, count = firsts[owners] + own_numbers, int(firsts[-1])
        totals = np.bincount(activities, lengths, count)
        shares = lengths / np.maximum(totals, 1)[activities]
        has_room = np.bincount(activities, lengths == 0, count) > 0
        growth = np.where(has_room[activities], lengths == 0, shares)
        transfers = slice(len(self.transfers), len(self.transfers) + len(operations))
        gated = all(track.iteration.flags & GATED for track in tracks)
        self._played.append(_Played(graph, gated, nodes, activities + self._activities, shares, growth, transfers))
        self.transfers += map(self._transfer, operations)
        described = [
            (len(self), index, _KIND_NUMBERS.get(each.kind, len(ALL_PARTS) - 1), each.step)
            for index, track in enumerate(tracks)
            for each in track.activities
        ]
        self._columns.append(np.column_stack([np.array(described, np.int64).reshape(-1, 4), totals.astype(np.int64)]))
        self._waits.append([sum(track.waited_ns.values()) for track in tracks])
        for track in tracks:
            self.waited_in.update(track.waited_ns)
        self._activities += count
        self.numbers.append(number)

    def _find_places(self, tracks: list[Track]) -> None:
        if not self.stages.any():
            self.stages = np.array(stages_seen(tracks))
        for index, track in enumerate(tracks):
            group = next((post.row.group for post in track.posts if post.in_ring), None)
            if group is not None and track.rank in group.ranks:
                self.ring_places[index] = (group.name, group.ranks[0]), group.ranks.index(track.rank)

    def _transfer(self, operation: Operation) -> Transfer:
        name, ends, wire_ns, seen, size_bytes, payload, link, blurred = operation
        between_hosts = len({self._hosts[end.rank] for end in ends}) > 1
        return Transfer(len(self), name, size_bytes, payload, len(ends), between_hosts, link, wire_ns, seen, blurred)

    def play(self, work_ns: Array | None = None, wire_ns: Array | None = None) -> float:
        """The mean time of an iteration, with these lengths for the activities and the transfers.

        Each rank goes straight on to its next iteration. The last is played first as well, to put them in step.
        """
        work_ns, wire_ns = self.work_ns if work_ns is None else work_ns, self.wire_ns if wire_ns is None else wire_ns
        kept, added = np.minimum(work_ns, self.work_ns), np.maximum(work_ns - self.work_ns, 0)
        times, ends = [0.0] * len(self.series.records), []
        for each in (self._played[-1], *self._played):
            graph = each.graph
            pieces = kept[each.activities] * each.shares + added[each.activities] * each.growth
            lengths = np.bincount(each.nodes, pieces, graph.size).astype(float)
            wires = wire_ns[each.transfers]
            lengths[graph.first_operation : graph.first_operation + len(wires)] = wires
            lengths[list(graph.fixed_ns)] = list(graph.fixed_ns.values())
            times = graph.play([max(times)] * len(times) if each.gated else times, lengths.tolist())
            ends.append(max(times))
        return (ends[-1] - ends[0]) / len(self)


def tracks_of(series: Series, number: int) -> list[Track] | None:
    """None unless every rank has the whole of that iteration's detail."""
    tracks = []
    for record in series.records:
        found = next(record.details(series.phase, (number,)), None)
        if found is None or found[1].dropped:
            return None
        tracks.append(Track(record.rank, *found))
    return tracks
