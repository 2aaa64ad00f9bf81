"""One rank's rows of LM-SimBench's tables, from either vendor's trace."""

from __future__ import annotations

import collections
from collections.abc import Iterator

import numpy as np

from rankprof.analysis.kernel_report import RankTables, Row
from rankprof.analysis.traces import categories, model
from rankprof.analysis.traces.summary import device_time
from rankprof.analysis.traces.work import Work

_POINT_TO_POINT = "send", "receive", "batchSendRecv"


def tables_of(work: Work, on_cpu: bool) -> RankTables:
    notes, has_work = work.trace.notes, on_cpu or not work.on_host
    return RankTables(
        rank=notes.rank or 0,
        step=None if work.on_host else _last_step(work),
        operators=list(_operators(work)) if has_work else [],
        collectives=notes.links or list(_collectives(work)),
        matrices=list(_matrices(work)) if has_work else [],
        peak_bytes=notes.peak_bytes,
    )


def _last_step(work: Work) -> Row:
    """The dataset keeps a trace's last step. In a trace that marks none, that is all of it."""
    chosen = work.step == work.step.max()
    time = device_time(work, chosen)
    receives = [place for place, each in work.collectives() if each.operation == "receive" and chosen[place]]
    bubble_ns = int(work.ns[receives].sum())
    times_ns = {
        "computing": time.computing_ns,
        "communication_not_overlapped": time.exposed_ns,
        "overlapped": time.overlapped_ns,
        "communication": time.exposed_ns + time.overlapped_ns,
        "free": time.idle_ns + time.copying_ns,  # Ascend's profiler counts copies as free time
        "stage": time.span_ns - bubble_ns,
        "bubble": bubble_ns,
        "communication_not_overlapped_and_exclude_receive": max(0, time.exposed_ns - bubble_ns),
    }
    return {column: ns / 1000 for column, ns in times_ns.items()}


def _operators(work: Work) -> Iterator[Row]:
    by_sort = np.split(work.ns[np.argsort(work.sort)], np.cumsum(np.bincount(work.sort))[:-1])
    groups = collections.defaultdict(list)
    for sort, lengths in zip(work.sorts, by_sort):
        if sort.label.kind == model.COMPUTE:
            category = categories.OTHER if sort.category == categories.CONVOLUTION else sort.category
            groups[category, sort.type, sort.label.core or ""].append(lengths)
    total_ns = int(work.ns[work.kind == model.COMPUTE].sum())
    for key, parts in sorted(groups.items(), key=lambda pair: pair[0]):
        own = np.concatenate(parts)
        figures = {"total": own.sum(), "min": own.min(), "avg": own.mean(), "max": own.max()}
        yield {
            **dict(zip(("op_category", "op_type", "core_type"), key)),
            "count": len(own),
            **{f"{name}_time_us": round(float(ns) / 1000, 3) for name, ns in figures.items()},
            "ratio_percent": round(100 * int(own.sum()) / total_ns, 3) if total_ns else None,
        }


def _collectives(work: Work) -> Iterator[Row]:
    """Only Ascend's profiler tells transit from waiting, or one link from another, so those columns stay empty."""
    for place, collective in work.collectives():
        yield {
            "comm_scope": "p2p" if collective.operation in _POINT_TO_POINT else "collective",
            "comm_type": collective.operation,
            "comm_group": collective.group,
            "op_name": categories.short_name(work.sorts[work.sort[place]].label.name),
            "start_timestamp_us": (work.trace.notes.base_ns + int(work.events.start_ns[place])) / 1000,
            "elapsed_time_ms": int(work.ns[place]) / 1e6,
        }


def _matrices(work: Work) -> Iterator[Row]:
    for event, ns, product in work.matrix_calls():
        sort = work.sorts[work.sort[event]]
        row: Row = {"name": sort.label.name, "type": sort.type, "accelerator_core": sort.label.core}
        if not work.on_host:
            row["stream_id"] = str(work.trace.streams[work.events.stream[event]]).removeprefix("stream ") or None
        if product is not None:
            a, b, c = ("x".join(map(str, shape)) for shape in product[:3])
            row.update(a_shape=a, b_shape=b, c_shape=c, shape_signature=f"{a};{b}->{c}")
            row.update(input_shapes=f"{a};{b}".replace("x", ","), output_shapes=c.replace("x", ","))
            row["input_data_types"] = product.dtype
            row.update(zip(("batch", "m", "n", "k"), product.dims or ()))
        yield {**row, **work.trace.notes.counters.get(event, {}), "duration_us": ns / 1000}
