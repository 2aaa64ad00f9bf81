"""Iterations that have detail on every rank, as arrays that can be changed and played again."""

from __future__ import annotations

import functools
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from rankprof.analysis.arrays import Array
from rankprof.analysis.figures.weights import weights_of
from rankprof.analysis.mapping import Mapper
from rankprof.analysis.replay.alignment import clocks_of
from rankprof.analysis.replay.graph import Graph
from rankprof.analysis.replay.host_pace import free_pace_ns
from rankprof.analysis.replay.operations import Operation, operations_of
from rankprof.analysis.replay.queues import with_queued_lengths
from rankprof.analysis.replay.stages import declared_stages, stages_seen
from rankprof.analysis.replay.survey import Survey
from rankprof.analysis.replay.tracks import RING_KINDS, Track
from rankprof.analysis.report import FEWEST_ITERATIONS
from rankprof.analysis.runs.series import Series
from rankprof.analysis.tables.transfers import match_key
from rankprof.schema import ALL_PARTS, GATED, RECV, SEND

KINDS = (*ALL_PARTS, *RING_KINDS.values())
_KIND_NUMBERS = {kind: number for number, kind in enumerate(KINDS)}
_MOST_ITERATIONS = 64
_USUAL_FEWEST = 6
# A large job is given fewer iterations, so that its report takes seconds. Past the second limit it has fewer ranks too.
_ROWS, _MOST_ROWS = 150_000, 1_500_000
_ROWS_OF_SOME_RANKS = 300_000
_DETAIL_ROWS = 15  # what an iteration costs besides its rows


class Transfer(NamedTuple):
    """An operation, without its ends."""

    iteration: int  # its number
    name: str
    size_bytes: int | None
    payload: str | None
    members: int
    between_hosts: bool
    link: tuple[int, int] | None
    wire_ns: int
    seen: bool
    blurred: bool
    complete: bool  # all its ends are known. Otherwise its time may be a wait for the others
    with_missing: bool  # one of its ends is on a rank whose record is missing
    key: tuple[Hashable, ...]  # from `match_key`. It begins with the group
    site: str | None  # at which one of its ranks issued it

    @property
    def kind(self) -> Hashable:
        """Those of one kind should take the same time."""
        return self[1:6]


class Pieces(NamedTuple):
    """The parts into which transfers and waits cut the activities, over all iterations."""

    activity: Array
    issued: Array  # how many transfers its rank has issued before it, in that iteration
    ns: Array


class _Rebuilt(NamedTuple):
    """One iteration."""

    graph: Graph
    gated: bool
    nodes: Array  # these five are by piece
    activities: Array
    issued: Array
    shares: Array  # of its activity's work
    growth: Array  # of what is added to that
    described: Array  # by activity: its rank, kind, step and work
    transfers: list[Transfer]
    waited_ns: list[list[int]]  # by rank and part
    host_ns: list[list[int]]  # the same. It is zero where the host may have met a full launch queue
    first_to_last_pass_ns: list[int]  # by rank
    stages: list[int]
    ring_places: dict[int, tuple[Hashable, int]]
    own_delay_ns: float  # the most on any rank


def _undisturbed(series: Series, is_stalled: Array) -> list[int]:
    """Those with detail, less any that stalled, or in which ranks may wait for another's evaluation.

    The replay has no such work.
    """
    disturbed = np.zeros(len(series), bool)
    for phase in set(series.run.phases) - {series.phase} if series.detailed else ():
        disturbed |= np.ptp(series.time_in_ns(phase), axis=1) > 0.05 * np.median(series.slowest_ns)
    left_out = {number + later for number in series.numbers[disturbed].tolist() for later in (0, 1)}
    left_out.update(series.numbers[is_stalled].tolist())
    kept = [number for number in series.detailed if number not in left_out]
    return kept if len(kept) >= FEWEST_ITERATIONS else series.detailed


def spread_out(available: list[int], numbers: Array, count: int) -> list[int]:
    """Evenly over the run, in which the first iterations have far more than their share of detail."""
    if len(available) <= _USUAL_FEWEST or len(numbers) / 2 < len(available) <= count:
        return available
    have = np.array(available)
    wanted = numbers[((np.arange(count) + 0.5) * len(numbers) / count).astype(int)]
    chosen = set(have[np.abs(have[None, :] - wanted[:, None]).argmin(axis=1)].tolist())
    spare = (number for number in reversed(available) if number not in chosen)
    return sorted([*chosen, *(number for number, _ in zip(spare, range(_USUAL_FEWEST - len(chosen))))])


class Sample:
    """Ranks are given by their position in the series. Activities and transfers are numbered over all iterations."""

    def __init__(self, series: Series, mapper: Mapper, is_stalled: Array) -> None:
        """`is_stalled` says of each iteration whether something outside the job held it up."""
        self._survey: Survey | None = None
        self._unheard = set(series.run.unheard_in(series.phase))
        self.series, chosen = self._choose(series, _undisturbed(series, is_stalled), mapper)
        self.has_all_ranks = len(self.series.records) == len(series.records)
        self._hosts = {record.rank: record.header.host for record in self.series.records}
        self._clocks = clocks_of(self.series.records)
        size_bytes = sum(record.bytes_read for record in series.records)
        rebuilt = dict(zip(chosen, mapper("rebuilding iterations", self._rebuild, chosen, size_bytes)))
        self.numbers = [number for number, each in rebuilt.items() if each is not None]
        self._rebuilt = every = [each for each in rebuilt.values() if each is not None]
        unknown = [0] * len(self.series.records)
        self.stages: Array = np.array(declared_stages(self.series.records) or (every[0].stages if every else unknown))
        self.ring_places = every[0].ring_places if every else {}  # by rank: its ring, and its position in that
        self.iteration: Array = np.repeat(np.arange(len(every)), [len(each.described) for each in every])
        described = np.concatenate([np.zeros((0, 4), int), *(each.described for each in every)])
        self.rank, self.kind, self.step = described[:, :3].T
        self.work_ns: Array = described[:, 3].astype(float)
        self.transfers = [transfer for each in every for transfer in each.transfers]
        self.wire_ns: Array = np.array([each.wire_ns * each.seen for each in self.transfers], float)
        shape = len(every), len(self.series.records), len(ALL_PARTS)
        self.waited_ns: Array = np.reshape([each.waited_ns for each in every], shape).astype(float)
        self.host_ns: Array = np.reshape([each.host_ns for each in every], shape).astype(float)
        self.first_to_last_pass_ns: Array = np.reshape([each.first_to_last_pass_ns for each in every], shape[:2])
        self.waiting_ns: Array = self.waited_ns.sum(axis=2)
        self.rows: Array = series.numbers.searchsorted(self.numbers)
        # The tracks leave our own delay out. Some of it may have taken the place of waiting, and added no time.
        added_ns = np.minimum(series.detail_delay_ns[self.rows], [each.own_delay_ns for each in every])
        self.time_ns: Array = self.series.time_ns[self.rows] - added_ns[:, None]
        self.weights = weights_of(series.slowest_ns - series.detail_delay_ns, self.rows.tolist())

    def __len__(self) -> int:
        return len(self.numbers)

    def _choose(self, series: Series, available: list[int], mapper: Mapper) -> tuple[Series, list[int]]:
        records = series.records
        details = (
            each
            for record in records[:: len(records) // 4 + 1]
            for _, each in record.details(series.phase, available[-1:])
        )
        rows = max((len(each.rows) for each in details), default=0) + _DETAIL_ROWS
        count = min(_MOST_ITERATIONS, max(_ROWS // (len(records) * rows), _USUAL_FEWEST))
        numbers = spread_out(available, series.numbers, count)
        if len(records) * rows * len(numbers) <= _MOST_ROWS:
            return series, numbers
        numbers = numbers[1 - _USUAL_FEWEST :]
        self._survey = Survey(series, numbers, mapper)
        stages = np.array(declared_stages(records) or [0] * len(records))
        chosen = self._survey.chosen(max(8, _ROWS_OF_SOME_RANKS // (rows * len(numbers))), stages)
        return Series(series.run, series.phase, chosen, series.numbers), numbers

    def _rebuild(self, number: int) -> _Rebuilt | None:
        """None unless every rank has the whole of that iteration's detail."""
        tracks, places = [], dict[int, tuple[Hashable, int]]()
        for index, record in enumerate(self.series.records):
            found = next(record.details(self.series.phase, (number,)), None)
            if found is None or found[1].dropped:
                return None
            tracks.append(Track(record.rank, *found, 1 - len(self.series.detailed) / len(self.series)))
            group = next((post.row.group for post in tracks[-1].posts if post.in_ring), None)
            if group is not None and record.rank in group.ranks:
                places[index] = (group.name, group.ranks[0]), group.ranks.index(record.rank)
        stages, operations = stages_seen(tracks), with_queued_lengths(operations_of(tracks, self._clocks))
        graph = Graph(tracks, operations)
        firsts = np.cumsum([0, *(len(track.activities) for track in tracks)])
        nodes, owners, own_numbers, lengths, issued = np.array(graph.pieces, np.int64).reshape(-1, 5).T
        graph.pieces = []
        activities, count = firsts[owners] + own_numbers, int(firsts[-1])
        totals = np.bincount(activities, lengths, count)
        shares = lengths / np.maximum(totals, 1)[activities]
        has_room = np.bincount(activities, lengths == 0, count) > 0
        growth = np.where(has_room[activities], lengths == 0, shares)
        named = [
            (index, _KIND_NUMBERS.get(each.kind, len(ALL_PARTS) - 1), each.step)
            for index, track in enumerate(tracks)
            for each in track.activities
        ]
        described = np.column_stack([np.array(named, np.int64).reshape(-1, 3), totals.astype(np.int64)])
        gated = all(track.iteration.flags & GATED for track in tracks)
        transfers = [self._transfer(number, each) for each in operations]
        waited_ns = [[each.waited_ns.get(part, 0) for part in ALL_PARTS] for each in tracks]
        host_ns = [[each.host_ns.get(part, 0) for part in ALL_PARTS] for each in tracks]
        by_piece = nodes, activities, issued, shares, growth
        by_rank = waited_ns, host_ns, [each.first_to_last_pass_ns for each in tracks], stages, places
        return _Rebuilt(
            graph, gated, *by_piece, described, transfers, *by_rank, max(each.delay.host_ns for each in tracks)
        )

    def _transfer(self, number: int, operation: Operation) -> Transfer:
        name, ends, wire_ns, seen, size_bytes, payload, link, blurred = operation
        rank, row = ends[0].rank, ends[0].post.row
        everyone = (rank, row.peer) if row.name.endswith((SEND, RECV)) or row.group is None else row.group.ranks
        members, complete = len(ends), len(ends) >= len(everyone)
        if not complete and self._survey is not None and (least_ns := self._survey.wire_ns(rank, row)) is not None:
            members, complete, wire_ns = len(everyone), True, min(wire_ns, least_ns)
        apart = len({self._hosts[end.rank] for end in ends}) > 1
        known = seen, blurred, complete, bool(self._unheard) and not self._unheard.isdisjoint(everyone)
        return Transfer(
            number, name, size_bytes, payload, members, apart, link, wire_ns, *known, match_key(rank, row), row.site
        )

    @functools.cached_property
    def mean_wire_ns(self) -> float:
        """For how long a rank's transfers are on the wire in an iteration."""
        return float(sum(ns * each.members for ns, each in zip(self.wire_ns, self.transfers)) / self.time_ns.size)

    def pieces(self) -> Pieces:
        firsts = np.cumsum([0, *(len(each.described) for each in self._rebuilt)])
        activity = np.concatenate([each.activities + first for each, first in zip(self._rebuilt, firsts)])
        issued, shares = (np.concatenate(each) for each in zip(*((one.issued, one.shares) for one in self._rebuilt)))
        return Pieces(activity, issued, self.work_ns[activity] * shares)

    @functools.cached_property
    def _free_paces_ns(self) -> Array:
        """By rank. It is zero but for hosts that run whole iterations ahead."""
        return np.array([free_pace_ns(table, self.series.numbers) or 0 for table in self.series.tables])

    @property
    def knows_a_hosts_pace(self) -> bool:
        """Over whole iterations."""
        return bool(self._free_paces_ns.any())

    @property
    def has_hosts_ahead(self) -> bool:
        return self.knows_a_hosts_pace or any(each.graph.queuing for each in self._rebuilt)

    def play(
        self,
        work_ns: Array | None = None,
        wire_ns: Array | None = None,
        cut_ns: Array | None = None,
        staying: Array | None = None,
    ) -> float:
        """The mean time of an iteration over the run, with these lengths for the activities and the transfers.

        `cut_ns` is then taken off each of the `pieces`. Each rank goes straight on to its next iteration. The last is
        played first as well, to put them in step. `staying` says, by iteration and rank, which hosts keep their pace.
        """
        work_ns, wire_ns = self.work_ns if work_ns is None else work_ns, self.wire_ns if wire_ns is None else wire_ns
        kept, added = np.minimum(work_ns, self.work_ns), np.maximum(work_ns - self.work_ns, 0)
        times, ends = [0.0] * len(self.series.records), []
        counts = ((len(each.described), len(each.transfers), len(each.nodes)) for each in self._rebuilt)
        firsts = np.cumsum([(0, 0, 0), *counts], axis=0)
        for index in (len(self) - 1, *range(len(self))):
            each, (first_activity, first_transfer, first_piece) = self._rebuilt[index], firsts[index]
            graph, activities = each.graph, each.activities + first_activity
            pieces = kept[activities] * each.shares + added[activities] * each.growth
            if cut_ns is not None:
                pieces -= cut_ns[first_piece:][: len(pieces)]
            lengths = np.bincount(each.nodes, pieces, graph.size).astype(float)
            wires = wire_ns[first_transfer:][: len(each.transfers)]
            lengths[graph.first_operation : graph.first_operation + len(wires)] = wires
            lengths[list(graph.fixed_ns)] = list(graph.fixed_ns.values())
            if staying is not None:
                for node, rank, ns in graph.queuing:
                    lengths[node] = ns * staying[index, rank]
            times = graph.play([max(times)] * len(times) if each.gated else times, lengths.tolist())
            ends.append(max(times))
        pace_ns = 0 if staying is None else self._free_paces_ns[staying.all(axis=0)].max(initial=0)
        return float(max(np.average(np.diff(ends), weights=self.weights), pace_ns))
