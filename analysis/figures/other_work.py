"""Where in an iteration the part `other` lies, if the device computes much in it.

Stack samples say little about such work, as a host queues a long kernel in no time. The events round the other parts
do say between which of those it ran.
"""

from __future__ import annotations

import collections

from rankprof.analysis.arrays import Array
from rankprof.analysis.figures.host_time import Hosts, among, costliest, work_by_site
from rankprof.analysis.figures.weights import weights_of
from rankprof.analysis.readers.record import Record
from rankprof.analysis.report import OtherWork
from rankprof.analysis.tables.iterations import parts_of
from rankprof.schema import GC, OTHER, PART, PAUSED, PYTHON, Detail

_MOST_RANKS, _MOST_ITERATIONS = 8, 16
_MOST_ERROR = 0.15  # of the part's time in the iterations with detail, against its mean in all
_LEAST_HOST_SHARE = 0.25  # of the part's time, for a line to be named
_Gaps = collections.Counter[tuple[str, str]]  # ns, by the parts before and after


def other_work(hosts: Hosts, other_ns: float) -> OtherWork | None:
    """None if the iterations with detail are unlike the rest."""
    series, gaps_ns = hosts.series, _Gaps()
    records = series.records[:: (len(series.records) - 1) // _MOST_RANKS + 1]
    for record in records:
        gaps_ns.update(_mean_gaps_ns(record, series.phase, series.numbers))
    seen_ns = sum(gaps_ns.values())
    if abs(seen_ns / len(records) - other_ns) > _MOST_ERROR * other_ns:
        return None
    working = (each for host in hosts.by_rank.values() for each in host if (each.part, each.cause) == (OTHER, PYTHON))
    by_site = work_by_site(each._replace(ns=each.ns - each.exposed_ns) for each in working)
    line = costliest(by_site, max(sum(by_site.values()) / 2, _LEAST_HOST_SHARE * other_ns * len(hosts.by_rank)))
    return OtherWork({parts: other_ns * ns / seen_ns for parts, ns in gaps_ns.most_common()}, line and line.site)


def _mean_gaps_ns(record: Record, phase: str, numbers: Array) -> _Gaps:
    detailed, table, means_ns = among(numbers, record.detailed.get(phase, ())), record.phases[phase], _Gaps()
    chosen = detailed[:: len(detailed) // _MOST_ITERATIONS + 1].tolist()
    details = sorted(record.details(phase, chosen), key=lambda pair: pair[0].number)
    places = numbers.searchsorted([iteration.number for iteration, _ in details]).tolist()
    weights = weights_of(table["device_ns"][table.numbers.searchsorted(numbers)], places)
    for weight, (iteration, detail) in zip(weights, details):
        for parts, ns in _gaps_ns(detail, parts_of(iteration, True).get(OTHER, 0)).items():
            means_ns[parts] += round(ns * weight / len(numbers))
    return means_ns


def _gaps_ns(detail: Detail, other_ns: int) -> _Gaps:
    """What lies after the last part and before the first is one gap, as the iterations follow each other."""
    rows = [row for row in detail.rows if row.kind == PART]
    if detail.dropped or any(row.device_start_ns is None or row.device_ns is None for row in rows):
        return _Gaps()
    gaps_ns, names, since_ns, end_ns = _Gaps(), list[str](), 0, 0
    for row in sorted(rows, key=lambda row: row.device_start_ns or 0):
        since_ns += max(0, (row.device_start_ns or 0) - end_ns)
        end_ns = (row.device_start_ns or 0) + (row.device_ns or 0)
        if row.name not in (GC, PAUSED):  # these may come anywhere
            if names:
                gaps_ns[names[-1], row.name] += since_ns
            names.append(row.name)
            since_ns = 0
    if names:
        gaps_ns[names[-1], names[0]] += max(0, other_ns - sum(gaps_ns.values()))
    return gaps_ns
