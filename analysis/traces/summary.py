"""The figures of one rank's trace."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Sequence

import numpy as np

from rankprof.analysis.arrays import Array
from rankprof.analysis.kernel_report import CollectiveRate, DeviceTime, MatrixRate, RankKernels, Total
from rankprof.analysis.traces import model
from rankprof.analysis.traces.intervals import Union
from rankprof.analysis.traces.model import UNKNOWN, Collective
from rankprof.analysis.traces.work import Work

_SYNC_SLACK_NS = 1000  # older traces round times to a microsecond


def summarise(work: Work, path: str, on_cpu: bool) -> RankKernels:
    time = None if work.on_host else device_time(work, np.ones(len(work.ns), bool))
    causes, idle_before = ({}, []) if work.on_host else _idle(work)
    host_ns = int(work.ns[work.kind == model.COMPUTE].sum()) if on_cpu else None
    names, sorts = work.trace.names, work.sorts
    return RankKernels(
        rank=work.trace.notes.rank or 0,
        path=path,
        steps=len(np.unique(work.step[work.step != UNKNOWN])),
        time=time,
        work_ns=host_ns if time is None else time.computing_ns,
        idle_causes_ns=causes,
        idle_before=idle_before,
        kernels=_totals([each.name for each in sorts], work.sort, work.ns),
        communication=frozenset(each.name for each in sorts if each.label.kind == model.COMMUNICATION),
        categories=_totals([each.category for each in sorts], work.sort, work.ns),
        operators=[] if work.on_host else _totals(names, work.names_of(work.operator), work.ns),
        modules=_totals(names, work.names_of(work.modules()), work.ns),
        ranges=_totals(names, work.names_of(work.annotations()), work.ns),
        matrices=_matrices(work) if on_cpu or not work.on_host else [],  # else the host's time is only the launch's
        collectives=_collectives(work),
        peak_bytes=work.trace.notes.peak_bytes,
        is_whole=work.trace.notes.is_whole,
    )


def device_time(work: Work, chosen: Array) -> DeviceTime:
    def union(*kinds: int) -> Union:
        own = chosen & np.isin(work.kind, kinds)
        return Union(work.events.start_ns[own], work.events.end_ns[own])

    computing_ns, communicating_ns = union(model.COMPUTE).ns, union(model.COMMUNICATION).ns
    either_ns, busy = (
        union(model.COMPUTE, model.COMMUNICATION).ns,
        union(model.COMPUTE, model.COMMUNICATION, model.COPY),
    )
    start_ns, end_ns = work.span_ns(chosen)
    span_ns, exposed_ns = end_ns - start_ns, either_ns - computing_ns
    return DeviceTime(
        span_ns, computing_ns, exposed_ns, busy.ns - either_ns, span_ns - busy.ns, communicating_ns - exposed_ns
    )


def _totals(names: Sequence[str], places: Array, ns: Array) -> list[Total]:
    """`places` has each event's place among the names, which may repeat."""
    known = places != UNKNOWN
    sums, counts = np.bincount(places[known], ns[known]), np.bincount(places[known])
    totals: dict[str, Total] = {}
    for place in np.flatnonzero(counts).tolist():
        name, before_ns, calls = totals.get(names[place], Total(names[place], 0, 0))
        totals[name] = Total(name, before_ns + int(sums[place]), calls + int(counts[place]))
    return sorted(totals.values(), key=lambda each: (-each.ns, each.name))


def _idle(work: Work) -> tuple[dict[str, int], list[Total]]:
    """A gap is the host's until it launches the kernel that ends the gap, and the queue's from then on."""
    events, ranges = work.events, work.trace.ranges
    busy = Union(events.start_ns, events.end_ns)
    from_ns, to_ns, enders = busy.end_ns[:-1], busy.start_ns[1:], busy.openers[1:]
    is_known = events.launch_ns[enders] != UNKNOWN
    launch_ns = np.clip(events.launch_ns[enders], from_ns, to_ns)
    loaders, syncs = (
        Union(ranges.start_ns[ranges.kind == kind], ranges.end_ns[ranges.kind == kind])
        for kind in (model.LOADER, model.SYNC)
    )
    loading_ns = loaders.covered_ns(from_ns, launch_ns)
    host_ns = launch_ns - from_ns - loading_ns
    # The host was waiting for the device as that ran dry, so it had queued nothing more.
    after_sync = syncs.covered_ns(from_ns, from_ns + _SYNC_SLACK_NS) > 0
    start_ns, end_ns = work.span_ns(np.ones(len(work.ns), bool))
    causes = {
        "data_loading": loading_ns,
        "device_sync": host_ns[after_sync],
        "host": host_ns[~after_sync],
        "queued": (to_ns - launch_ns)[is_known],
        "unknown": np.append((to_ns - from_ns)[~is_known], (busy.start_ns[0] - start_ns, end_ns - busy.end_ns[-1])),
    }
    sums = sorted(((cause, int(ns.sum())) for cause, ns in causes.items()), key=lambda pair: -pair[1])
    before = _totals(work.trace.names, work.names_of(work.operator[enders]), to_ns - from_ns)
    return {cause: ns for cause, ns in sums if ns}, before


def _matrices(work: Work) -> list[MatrixRate]:
    lengths = collections.defaultdict(list)
    for event, ns, product in work.matrix_calls():
        if product is not None and product.dims is not None and ns:
            lengths[work.sorts[work.sort[event]].type, product.dtype, product.dims].append(ns)
    return sorted((MatrixRate(*key, sum(own), len(own)) for key, own in lengths.items()), key=lambda each: -each.ns)


def _collectives(work: Work) -> list[CollectiveRate]:
    moved = collections.defaultdict(list)
    for row in work.trace.notes.links:
        size_mb, time_ms = row["link_transit_size_mb"], row["link_transit_time_ms"]
        # SDMA is the engine behind the links within a host, so it repeats their figures.
        if row["link_type"] != "SDMA" and isinstance(size_mb, (int, float)) and isinstance(time_ms, (int, float)):
            moved[row["op_name"]].append((size_mb, time_ms))
    events = collections.defaultdict(list)
    for place, collective in work.collectives():
        events[collective].append(place)
    rates = []
    for collective, places in events.items():
        names = {work.sorts[sort].label.name for sort in work.sort[places].tolist()}
        links = (each for name in names for each in moved.get(name, ()))
        rates.append(_rate(collective, int(work.ns[places].sum()), len(places), links))
    return sorted(rates, key=lambda each: -each.ns)


def _rate(collective: Collective, ns: int, calls: int, links: Iterable[tuple[float, float]]) -> CollectiveRate:
    operation, group, ranks, size = collective
    rate = size * calls * 1e9 / ns if size and ns else None
    scale = None
    if ranks and ranks > 1:
        scales = dict.fromkeys(("reduceScatter", "alltoall", "alltoallv"), (ranks - 1) / ranks)
        scale = {**scales, "allReduce": 2 * (ranks - 1) / ranks, "allGather": ranks - 1}.get(operation or "", 1)
    size_mb, time_ms = map(sum, zip((0, 0), *links))
    link_rate = size_mb * 1e9 / time_ms if time_ms else None
    return CollectiveRate(operation or "", group, size, ns, calls, rate, rate and scale and rate * scale, link_rate)
