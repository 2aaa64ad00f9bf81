"""What a rank's transfers cost it: how long it waited for them, and how much of their time was on the wire."""

from __future__ import annotations

import collections
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import NamedTuple

from rankprof.analysis.tables.intervals import Coverage, covered_apart_from_ns, covered_ns, is_timed
from rankprof.analysis.tables.own_delay import OwnDelay
from rankprof.schema import PART, PARTS, STREAM_WAIT, TRANSFER, WAIT, Detail, Row

LONGEST_LAUNCH_NS = 1_000_000  # a host that stays longer in such a call is blocked there
_IDLE_LAG_NS = 50_000  # beyond the least delay of any event


def _end_ns(row: Row) -> int:
    return (row.device_start_ns or 0) + (row.device_ns or 0)


def _between(row: Row, start_ns: int, end_ns: int) -> Row:
    return row._replace(device_start_ns=start_ns, device_ns=max(0, end_ns - start_ns))


class Waits(NamedTuple):
    rows: list[Row]
    hidden_ns: dict[int, int]  # the true lengths of transfers that a launch hides, by the position of their rows


def waits_of(detail: Detail) -> list[Row]:
    return waits_and_hidden(detail).rows


def waits_and_hidden(detail: Detail) -> Waits:
    """The compute stream's waits. One for another stream lasts only until the transfers issued before it are over."""
    waits, latest_end_ns, all_ended = [], None, True
    for row in detail.rows:
        if row.kind == TRANSFER:
            if row.device_start_ns is None or row.device_ns is None:
                all_ended = False
            elif latest_end_ns is None or row.device_start_ns + row.device_ns > latest_end_ns:
                latest_end_ns = row.device_start_ns + row.device_ns
        elif row.kind == WAIT and row.stream == detail.stream:
            if row.name == STREAM_WAIT and is_timed(row) and all_ended and latest_end_ns is not None:
                row = _between(row, row.device_start_ns or 0, min(_end_ns(row), latest_end_ns))
            waits.append(row)
    if all(row.lane is None for row in detail.rows):  # the host itself waits for such transfers
        return Waits(waits, {})
    is_a_launch = _launch_test(detail)
    hidden_ns = _hidden_ns(detail, is_a_launch)

    def without_launch(wait: Row) -> Row:
        held_ns = 0
        if wait.transfer in hidden_ns and _ends_together(wait, detail.rows[wait.transfer]):
            held_ns = hidden_ns[wait.transfer]
        return _between(wait, _end_ns(wait) - held_ns, _end_ns(wait))

    return Waits([without_launch(row) if is_a_launch(row) else row for row in waits], hidden_ns)


def _ends_together(wait: Row, transfer: Row) -> bool:
    """If so, the job waited for the transfer as soon as it had issued it."""
    return _end_ns(wait) - _end_ns(transfer) < 2 * _IDLE_LAG_NS


def _launch_test(detail: Detail) -> Callable[[Row], bool]:
    """An idle device passes a row's two events as the host queues them, so the row shows only its launch."""
    on_stream = (row for row in detail.rows if row.stream == detail.stream and row.device_start_ns is not None)
    least_lag_ns = min(((row.device_start_ns or 0) - row.host_start_ns for row in on_stream), default=0)

    def is_a_launch(row: Row) -> bool:
        if not is_timed(row) or not row.host_ns or row.host_ns > LONGEST_LAUNCH_NS:
            return False
        if row.transfer is not None and detail.rows[row.transfer].lane is None:
            return False
        return _end_ns(row) - (row.host_start_ns + row.host_ns) < least_lag_ns + _IDLE_LAG_NS

    return is_a_launch


def _hidden_ns(detail: Detail, is_a_launch: Callable[[Row], bool]) -> dict[int, int]:
    """A launch hides a transfer that is quicker than itself. Like transfers show its length where the host was ahead.

    That matters because detail slows the host, so a device may be idle here that otherwise waits all the time.
    """
    launches = {at for at, row in enumerate(detail.rows) if row.kind == TRANSFER and is_a_launch(row)}
    alike: dict[Hashable, list[tuple[int, int]]] = collections.defaultdict(list)  # each one's length and position
    for position, row in _at_front(detail.rows) if launches else ():
        if row.group is not None:
            alike[row.group.name, row.name, row.peer, row.size_bytes].append((row.device_ns or 0, position))
    hidden_ns = {}
    for members in alike.values():
        least_ns, quickest = min(members)
        if least_ns and quickest not in launches:  # otherwise the rest were waits for a late peer
            hidden_ns.update({position: least_ns for _, position in members if position in launches})
    return hidden_ns


def waiting_ns(detail: Detail) -> int | None:
    return None if detail.dropped else covered_ns(waits_of(detail))


def waiting_by_part_ns(detail: Detail, waits: list[Row]) -> list[float] | None:
    """The same, for each of `ALL_PARTS`."""
    return None if detail.dropped or not all(map(is_timed, waits)) else by_part_ns(detail, Coverage(waits))


def by_part_ns(detail: Detail, covered: Coverage | OwnDelay) -> list[float]:
    by_part = dict.fromkeys(PARTS, 0)
    for row in detail.rows if covered.total_ns else ():
        if row.kind == PART and row.name in by_part and row.device_start_ns is not None and row.device_ns:
            by_part[row.name] += covered.within_ns(row.device_start_ns, row.device_start_ns + row.device_ns)
    return [*by_part.values(), max(0, covered.total_ns - sum(by_part.values()))]


class Transfer(NamedTuple):
    row: Row
    exposed_ns: int | None  # the part of it during which the compute stream waited
    # These two follow each other at the end of the row. Before them it queued behind this rank's earlier transfers.
    for_peer: Row | None
    on_wire: Row | None


def match_key(rank: int, row: Row) -> tuple[Hashable, ...]:
    """The same for every rank's half of one operation."""
    group = None if row.group is None else (row.group.name, row.group.ranks[:2])  # a large one is slow to hash
    if row.name.endswith(("send", "recv")):
        ends = (rank, row.peer) if row.name.endswith("send") else (row.peer, rank)
        return group, row.name[:-4], ends, row.sequence, row.size_bytes
    return group, row.name, row.sequence


def path_of(row: Row, alone: bool) -> Hashable:
    """Transfers on one path go one after another. A device says which; gloo has a path each way to each peer."""
    if row.lane is not None:
        return row.lane
    group = None if row.group is None else row.group.name
    return (group, row.name, row.peer) if row.peer is not None and alone else group


def _at_front(rows: list[Row]) -> Iterator[tuple[int, Row]]:
    """Each timed transfer, from when the one before it on the same path was over."""
    free_at: dict[Hashable, int] = {}
    fronts_ns: dict[int | None, int] = {}  # by the first row of the batch
    for position, row in enumerate(rows):
        if row.kind == TRANSFER and is_timed(row):
            path, start_ns, end_ns = path_of(row, alone=True), row.device_start_ns or 0, _end_ns(row)
            before_ns = free_at.get(path, start_ns)
            # gloo runs collectives side by side, so an earlier one may end later.
            front_ns = max(start_ns, before_ns) if before_ns < end_ns else start_ns
            if row.lane is not None:
                front_ns = fronts_ns.setdefault(row.transfer, front_ns)
            yield position, _between(row, front_ns, end_ns)
            free_at[path] = max(before_ns, end_ns)


class Wire:
    """Splits transfers into waiting for the peer and time on the wire, without comparing any two ranks' clocks.

    A transfer starts when its last end has posted it, and ends at once for all. So the end at which it took least time
    was the last to come, and saw the wire alone.
    """

    def __init__(self, details: Iterable[tuple[int, Detail]]) -> None:
        """It is given all the detail of all ranks, each with its rank."""
        self._least: dict[Hashable, tuple[int, int]] = {}  # the least time, and how many ends have given theirs
        for rank, detail in details:
            for _, row in _at_front(detail.rows):
                key, ns = match_key(rank, row), row.device_ns or 0
                least_ns, ends = self._least.get(key, (ns, 0))
                self._least[key] = min(least_ns, ns), ends + 1

    def transfers(self, rank: int, detail: Detail) -> dict[int, Transfer]:
        """By the row's position."""
        fronts, waits = dict(_at_front(detail.rows)), waits_of(detail)
        waited = Coverage(wait for wait in waits if is_timed(wait))
        own: dict[int | None, list[Row]] = collections.defaultdict(list)
        for wait in waits:
            own[wait.transfer].append(wait)
        found = {}
        for position, row in enumerate(detail.rows):
            if row.kind != TRANSFER or row.group is None:
                continue
            if position in fronts:
                exposed_ns: int | None = waited.within_ns(row.device_start_ns or 0, _end_ns(row))
            else:
                exposed_ns = covered_ns(own[row.transfer]) if row.transfer in own else None
            found[position] = Transfer(row, exposed_ns, *self._split(rank, fronts.get(position)))
        return found

    def _split(self, rank: int, front: Row | None) -> tuple[Row | None, Row | None]:
        if front is None or front.group is None:
            return None, None
        least_ns, ends = self._least.get(match_key(rank, front), (0, 0))
        if ends < (len(front.group.ranks) if front.peer is None else 2) or not ends:
            return None, None
        start_ns, end_ns = front.device_start_ns or 0, _end_ns(front)
        return _between(front, start_ns, end_ns - least_ns), _between(front, end_ns - least_ns, end_ns)


def split_ns(transfers: list[Transfer]) -> tuple[int | None, int | None]:
    """The time that some transfers waited for peers, and were on the wire. Where both overlap, it is the wire's."""
    for_peer = [each.for_peer for each in transfers if each.for_peer is not None]
    on_wire = [each.on_wire for each in transfers if each.on_wire is not None]
    if len(on_wire) < len(transfers):
        return None, None
    return covered_apart_from_ns(for_peer, on_wire), covered_ns(on_wire)
