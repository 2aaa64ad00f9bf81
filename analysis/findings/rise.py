"""Where the added time is, when some iterations take all ranks longer than others do."""

from __future__ import annotations

import collections
from typing import NamedTuple

import numpy as np

from rankprof.analysis.arrays import Array
from rankprof.analysis.figures.host_time import Spent, line_that_adds
from rankprof.analysis.findings.case import Case
from rankprof.analysis.findings.prefetching import may_only_be_last, others_wait_for_room_too
from rankprof.analysis.report import Function
from rankprof.schema import ALL_PARTS, BACKWARD, FORWARDS, READ

_MOST_RANKS = 8  # whose stacks are compared


class Rise(NamedTuple):
    part: str | None  # that holds most of it
    line: Function | None  # likewise
    ranks: list[int]  # on which that line has grown, unless those are most
    is_in_transfers: bool  # all ranks wait longer for communication


class _Growth(NamedTuple):
    line: Function  # that holds most of the rise
    part: str  # in which it runs
    ranks: list[int]  # on which it has grown, unless those are most


def rise_between(case: Case, quick: slice | Array, slow: slice | Array, slowdown: float) -> Rise:
    """`quick` and `slow` choose rows of the case's iterations."""
    series = case.everyone

    def rise(values: Array) -> Array:
        difference: Array = np.median(values[slow], axis=0) - np.median(values[quick], axis=0)
        return difference

    rise_ns = float(rise(series.slowest_ns))
    parts_ns = {part: float(np.nan_to_num(rise(series.part_ns(part))).mean()) for part in ALL_PARTS}
    part = _holding_most(parts_ns, rise_ns)
    # A different rank may be late in one part each time, while the rest wait for it in another.
    is_in_turns = False
    if part not in (without_waits := case.parts_without_waits):
        longest_ns = {each: float(rise(np.nan_to_num(series.part_ns(each)).max(axis=1))) for each in without_waits}
        if (late_in := _holding_most(longest_ns, rise_ns)) is not None:
            part, is_in_turns = late_in, True
    line, ranks = None, []
    growth = _grown_line(case, quick, slow, rise_ns)
    if growth is None and is_in_turns:
        growth = _grown_line(case, quick, slow, rise_ns / len(series.ranks))
        growth = growth and growth._replace(ranks=[])
    if growth is not None:
        line, ranks = growth.line, growth.ranks
        if part not in without_waits:  # other ranks may only wait there, or the ranks take turns
            part = growth.part
        may_be_last = may_only_be_last(case, ranks, growth.part, slowdown, series.numbers[slow])
        if may_be_last or others_wait_for_room_too(case, ranks, line):
            ranks = []
    return Rise(part, line, ranks, line is None and case.more_waiting_ns(quick, slow) > rise_ns / 2)


def _grown_line(case: Case, quick: slice | Array, slow: slice | Array, rise_ns: float) -> _Growth | None:
    series, lines, hosts = case.everyone, [], {}
    for record in series.records[:: len(series.records) // _MOST_RANKS + 1]:
        # On the CPU, a rank that waits for another inside the model would seem to work there.
        hidden = {*FORWARDS, BACKWARD} - set(case.parts_without_waits) if record.device == "cpu" else ()
        before, after = hosts[record.rank] = [
            [each for each in case.hosts.of(record, series.numbers[rows]) if each.part not in hidden]
            for rows in (quick, slow)
        ]
        if before and (own := line_that_adds(after, before, rise_ns / 2)):
            lines.append((own, record.rank))
    if not lines:
        return None
    line, worst = max(lines, key=lambda each: each[0].ns)

    def spent_ns(samples: list[Spent]) -> float:
        return sum(each.ns for each in samples if each.site.location == line.site.location and each.cause != READ)

    # A host that is ahead spends that time too, though its device does not idle for it.
    grown = {rank for rank, (before, after) in hosts.items() if spent_ns(after) - spent_ns(before) > rise_ns / 2}
    grown.update(rank for _, rank in lines)
    is_some = len(hosts) == len(series.records) and len(grown) <= len(hosts) / 2
    by_part: dict[str, float] = collections.defaultdict(float)
    for each in hosts[worst][1]:
        by_part[each.part] += each.exposed_ns * (each.site.location == line.site.location)
    return _Growth(line, max(by_part, key=by_part.__getitem__), sorted(grown) if is_some else [])


def _holding_most(parts_ns: dict[str, float], rise_ns: float) -> str | None:
    return max((part for part, ns in parts_ns.items() if ns > 0.6 * rise_ns), key=parts_ns.__getitem__, default=None)
