"""Puts chosen iterations of all ranks on one clock, without trusting the hosts' clocks where transfers can tell."""

from __future__ import annotations

import bisect
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rankprof.analysis.readers.record import Record
from rankprof.analysis.replay.alignment import align, clocks_of
from rankprof.analysis.replay.operations import matched
from rankprof.analysis.replay.tracks import Track
from rankprof.schema import WARMUP, Detail, Iteration

_REACH = 4  # how far a drift is followed past the stretch that showed it, in lengths of that stretch


class Placed(NamedTuple):
    rank: int
    start_ns: int  # on the common clock
    iteration: Iteration
    detail: Detail | None


class Timeline(NamedTuple):
    iterations: list[Placed]
    by_wall_clock: list[int]  # ranks that nothing else ties to the first


def clock_shift_ns(record: Record, first: Record) -> int:
    """How far the clock of another run's record is ahead of this one's."""
    return _guess_ns(record, first)[0]


def timeline_of(records: list[Record], wanted: dict[str, set[int]]) -> Timeline:
    """`wanted` has the numbers of each phase's iterations. They are put on the first record's clock."""
    own = {record.rank: _on_own_clock(record, wanted) for record in records}
    clock_of, first = clocks_of(records), records[0]
    by_iteration: dict[tuple[str, int], list[tuple[Placed, Track]]] = {}
    for placed, track in (pair for pairs in own.values() for pair in pairs):
        if track is not None:
            by_iteration.setdefault((placed.iteration.phase, placed.iteration.number), []).append((placed, track))
    # For each rank: moments on its own clock, and by how much the common clock was ahead of that.
    shifts: dict[int, list[tuple[int, int]]] = {rank: [] for rank in own}
    by_rank = {record.rank: record for record in records}
    guessed = {rank: _guess_ns(record, first) for rank, record in by_rank.items()}
    tied = {first.rank}
    for together in by_iteration.values():
        for lead, placed, ahead_ns in _aligned(together, clock_of):
            shifts[placed.rank].append(
                (placed.start_ns, lead.start_ns + guessed[lead.rank][0] + ahead_ns - placed.start_ns)
            )
            if lead.rank == first.rank or guessed[lead.rank][1]:
                tied.add(placed.rank)
    iterations = []
    for rank, pairs in own.items():
        known = sorted(shifts[rank]) or [(0, guessed[rank][0])]
        iterations += _apart(
            [each._replace(start_ns=each.start_ns + _shift_ns(known, each.start_ns)) for each, _ in pairs]
        )
    return Timeline(iterations, sorted(rank for rank in own if rank not in tied and not guessed[rank][1]))


def _apart(own: list[Placed]) -> list[Placed]:
    """Each iteration is aligned on its own, which must not make it overlap the next.

    Those of the warm-up are aligned worst. They give way, or a rank that never rests would keep their error for good.
    """
    ends_ns: dict[str, int] = {}
    for place, (_, start_ns, iteration, _) in enumerate(own):
        if not iteration.flags & WARMUP:
            own[place] = own[place]._replace(start_ns=max(start_ns, ends_ns.get(iteration.phase, start_ns)))
            ends_ns[iteration.phase] = own[place].start_ns + (iteration.device_ns or 0)
    starts_ns: dict[str, int] = {}
    for place, (_, start_ns, iteration, _) in reversed(list(enumerate(own))):
        if iteration.phase in starts_ns:
            own[place] = own[place]._replace(
                start_ns=min(start_ns, starts_ns[iteration.phase] - (iteration.device_ns or 0))
            )
        starts_ns[iteration.phase] = own[place].start_ns
    return own


def _shift_ns(known: list[tuple[int, int]], at_ns: int) -> int:
    """Clocks drift between the moments at which their shift is known, so it is read off a line through them."""
    after = bisect.bisect_left(known, (at_ns,))
    (from_ns, first), (to_ns, last) = known[after - 1 : after + 1] if 0 < after < len(known) else (known[0], known[-1])
    if from_ns == to_ns:
        return first
    share = min(max((at_ns - from_ns) / (to_ns - from_ns), -_REACH), 1 + _REACH)
    return first + round((last - first) * share)


def _guess_ns(record: Record, first: Record) -> tuple[int, bool]:
    """How far the first record's clock is ahead of this one's, and whether that is certain."""
    own, theirs = (clocks_of([each]).get(each.rank) for each in (record, first))
    if own is not None and theirs is not None and own[0] == theirs[0]:
        return own[1] - theirs[1], True
    return record.header.wall_ns - first.header.wall_ns, record is first


def _on_own_clock(record: Record, wanted: dict[str, set[int]]) -> list[tuple[Placed, Track | None]]:
    """A device starts an iteration when its host has, and when it has finished the one before."""
    placed: list[tuple[Placed, Track | None]] = []
    for phase, numbers in wanted.items():
        table, free_ns = record.phases.get(phase), 0
        details = {detail.number: detail for _, detail in record.details(phase, numbers)}
        rows = [] if table is None else np.flatnonzero(np.isin(table.numbers, list(numbers))).tolist()
        for iteration in (record.phases[phase].iteration(row) for row in rows):
            detail = details.get(iteration.number)
            track = None if detail is None or iteration.device_ns is None else Track(record.rank, iteration, detail)
            start_ns = max(iteration.at_ns + (0 if track is None else track.lag_ns), free_ns)
            free_ns = start_ns + (iteration.device_ns or 0)
            placed.append((Placed(record.rank, start_ns, iteration, detail), track))
    return placed


def _aligned(
    pairs: list[tuple[Placed, Track]], clock_of: dict[int, tuple[str, int]]
) -> Iterator[tuple[Placed, Placed, int]]:
    """Each rank's iteration, with the lowest rank's that it is tied to, and how much later it began."""
    tracks = [track for _, track in pairs]
    matches = matched(tracks)
    clocks = align(tracks, matches, clock_of)
    clocks.join_by_ends(ends for ends in matches if all(len(end.post.batch) == 1 for end in ends))
    clocks.join_by_ends(matches)
    leads: dict[int, Placed] = {}
    for placed, _ in pairs:
        lead = leads.setdefault(clocks.set_of(placed.rank), placed)
        if lead is not placed or clocks.has_company(placed.rank):
            yield lead, placed, clocks.offset_ns(placed.rank) - clocks.offset_ns(lead.rank)
