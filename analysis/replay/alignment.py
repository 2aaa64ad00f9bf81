"""When one iteration began on each rank, against the others. No wall clock is trusted."""

from __future__ import annotations

import collections
import statistics
from collections.abc import Iterable
from typing import NamedTuple

from rankprof.analysis.readers.record import Record
from rankprof.analysis.replay.tracks import Post, Track
from rankprof.schema import RECV, SEND

# No member of these is done before the last has begun, and all are done at much the same time.
_SYMMETRIC = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "barrier")
_SLACK_NS = 1_000_000


class End(NamedTuple):
    rank: int
    post: Post


class Clocks:
    """Sets of ranks whose offsets against each other are known."""

    def __init__(self, ranks: Iterable[int]) -> None:
        self._offsets = dict.fromkeys(ranks, 0)
        self._sets = {rank: [rank] for rank in self._offsets}

    def offset_ns(self, rank: int) -> int:
        return self._offsets[rank]

    def set_of(self, rank: int) -> int:
        return self._sets[rank][0]

    def has_company(self, rank: int) -> bool:
        return len(self._sets[rank]) > 1

    def joined(self, ranks: Iterable[int]) -> bool:
        return len({id(self._sets[rank]) for rank in ranks}) == 1

    def join(self, first: int, second: int, later_ns: int) -> None:
        """Says that the second began so much later than the first, unless that is known already."""
        kept, moved = self._sets[first], self._sets[second]
        shift_ns = self._offsets[first] + later_ns - self._offsets[second]
        if kept is moved:
            return
        if len(kept) < len(moved):
            kept, moved, shift_ns = moved, kept, -shift_ns
        kept += moved
        for rank in moved:
            self._offsets[rank] += shift_ns
            self._sets[rank] = kept

    def join_by_ends(self, matches: Iterable[list[End]]) -> None:
        """Takes all ends of each for one moment."""
        differences = collections.defaultdict(list)
        for ends in matches:
            seen = [(end.rank, end.post.end_ns) for end in ends if end.post.end_ns is not None]
            for rank, end_ns in seen[1:]:
                differences[seen[0][0], rank].append(seen[0][1] - end_ns)
        for (first, second), values in differences.items():
            self.join(first, second, statistics.median_low(values))


def clocks_of(records: Iterable[Record]) -> dict[int, tuple[str, int]]:
    """For each rank, which monotonic clock it read, and that clock's reading when its record's was zero."""
    facts = {record.rank: record.fact("clock", dict) or {} for record in records}
    return {
        rank: (fact["id"], fact["origin_ns"])
        for rank, fact in facts.items()
        if type(fact.get("id")) is str and type(fact.get("origin_ns")) is int
    }


def align(tracks: list[Track], matches: list[list[End]], clock_of: dict[int, tuple[str, int]]) -> Clocks:
    """By the ends of collectives, and by the monotonic clock of a shared host. On the CPU the second is the better."""
    by_ends, with_hosts = (Clocks(track.rank for track in tracks) for _ in range(2))
    symmetric = [ends for ends in matches if ends[0].post.row.name in _SYMMETRIC]
    by_ends.join_by_ends(symmetric)
    on_cpu = all(track.iteration.host_ns == track.iteration.device_ns and track.rank in clock_of for track in tracks)
    if not on_cpu and by_ends.joined(track.rank for track in tracks):
        return by_ends
    if not on_cpu:
        with_hosts.join_by_ends(symmetric)
    first_on: dict[str, tuple[int, int]] = {}
    for track in tracks:
        # The device's place on the host's clock is known only if the host waits for it now and then.
        if track.rank in clock_of and track.iteration.host_ns > 0.8 * (track.iteration.device_ns or 0):
            host, origin_ns = clock_of[track.rank]
            began_ns = origin_ns + track.iteration.at_ns + track.lag_ns
            first, first_ns = first_on.setdefault(host, (track.rank, began_ns))
            with_hosts.join(first, track.rank, began_ns - first_ns)
    if on_cpu:
        with_hosts.join_by_ends(symmetric)
    return with_hosts if all(_in_order(ends, with_hosts) for ends in matches) else by_ends


def _in_order(ends: list[End], clocks: Clocks) -> bool:
    """Nothing arrives before it is sent."""
    sent = [end for end in ends if end.post.row.name.endswith(SEND)]
    received = [end for end in ends if end.post.row.name.endswith(RECV)]
    if not sent or not received or received[0].post.end_ns is None or not clocks.joined(end.rank for end in ends):
        return True
    arrived_ns = received[0].post.end_ns + clocks.offset_ns(received[0].rank)
    return arrived_ns + _SLACK_NS >= sent[0].post.start_ns + clocks.offset_ns(sent[0].rank)
