"""The tables of `Run.table`. Each gives one rank's rows; `docs/api.md` describes the columns."""

from __future__ import annotations

import collections
from collections.abc import Iterator
from typing import Any, Callable

from rankprof.analysis.communication import Wire, split_ns, waiting_ns
from rankprof.analysis.layout import AXES, coordinates_of
from rankprof.analysis.memory import growth_bytes, picture_of
from rankprof.analysis.modules import module_times
from rankprof.analysis.record import Record, timed
from rankprof.analysis.ring import passes_in
from rankprof.analysis.timings import parts_of
from rankprof.analysis.weights import weights_of
from rankprof.schema import (
    ALL_PARTS,
    CAPTURED,
    COUNTS,
    GATED,
    OUT_OF_MEMORY,
    SPAN,
    UNFINISHED,
    WARMUP,
    Group,
    Iteration,
    MemorySnapshot,
    Row,
)

Rows = Iterator[tuple[Any, ...]]
LazyWire = Callable[[], Wire]  # it reads every rank's detail, and few tables need it

_WHEN = ("phase", "iteration", "warmup")


def _when(iteration: Iteration) -> tuple[str, int, bool]:
    return iteration.phase, iteration.number, bool(iteration.flags & WARMUP)


def _ms(*times_ns: float | None) -> list[float | None]:
    return [None if ns is None else ns / 1e6 for ns in times_ns]


def _iterations(record: Record, wire: LazyWire) -> Rows:
    waiting = {(iteration.phase, iteration.number): waiting_ns(detail) for iteration, detail in record.details()}
    loads_data = {phase: record.loads_data(phase) for phase in record.summaries.phases}
    for iteration in record.iterations:
        waited_ns, time_ns = waiting.get((iteration.phase, iteration.number)), iteration.device_ns
        shares = _ms(None, None) if waited_ns is None or time_ns is None else _ms(time_ns - waited_ns, waited_ns)
        flags = not iteration.flags & UNFINISHED, bool(iteration.flags & GATED), bool(iteration.flags & CAPTURED)
        parts = parts_of(iteration, loads_data[iteration.phase])
        times = _ms(iteration.device_ns, iteration.host_ns, *(parts.get(part) for part in ALL_PARTS))
        yield *_when(iteration), *flags, *times, iteration.tokens, iteration.flops, *shares, *iteration[12:]


def _memory(record: Record, wire: LazyWire) -> Rows:
    for iteration in record.iterations:
        yield *_when(iteration), iteration.peak_bytes, iteration.allocated_bytes, iteration.reserved_bytes


def _peaks(record: Record, wire: LazyWire) -> Rows:
    for kind in ("peak", OUT_OF_MEMORY):
        if (picture := picture_of(record, kind)) is not None:
            yield kind, *picture


def _ranks(record: Record, wire: LazyWire) -> Rows:
    memory = record.peak_bytes, record.fact("allocator_retries", int), growth_bytes(record)
    yield record.header.host, record.device, *map(coordinates_of(record).get, AXES), *memory


def _spans(record: Record, wire: LazyWire) -> Rows:
    for iteration, detail in record.details():
        for row in detail.rows:
            if row.kind == SPAN:
                times = _ms(row.device_start_ns, row.device_ns, row.host_ns)
                yield *_when(iteration), row.name, _enclosing_span(row, detail.rows), *times


def _enclosing_span(row: Row, rows: list[Row]) -> str | None:
    while row.parent is not None:
        row = rows[row.parent]
        if row.kind == SPAN:
            return row.name
    return None


def _modules(record: Record, wire: LazyWire) -> Rows:
    for iteration, detail in record.details():
        # With rows dropped, a module's sums would be too low.
        for name, calls, *times_ns, kept_bytes in [] if detail.dropped else module_times(detail.rows):
            yield *_when(iteration), name, calls, *_ms(*times_ns), kept_bytes


def _ring_steps(record: Record, wire: LazyWire) -> Rows:
    for iteration, detail in record.details():
        transfers = wire().transfers(record.rank, detail)
        for number, each in enumerate(passes_in(detail.rows)):
            which = *_when(iteration), number, each.method, each.direction, each.recomputed
            for step, (times, positions) in enumerate(zip(each.steps, each.transfers)):
                own = [transfers[position] for position in positions if position in transfers]
                seen = len(own) == len(positions)
                sent = [transfer.row for transfer in own if not transfer.row.name.endswith("recv")]
                peers = sorted({transfer.row.peer for transfer in own if transfer.row.peer is not None})
                size_bytes = sum(row.size_bytes or 0 for row in sent) if seen else None
                yield *which, step, *_ms(*times, *(split_ns(own) if seen else (None, None))), size_bytes, peers


def _transfers(record: Record, wire: LazyWire) -> Rows:
    for iteration, detail in record.details():
        for transfer in wire().transfers(record.rank, detail).values():
            row = transfer.row
            times = _ms(row.device_start_ns, row.device_ns, transfer.exposed_ns, *split_ns([transfer]))
            yield *_when(iteration), row.name, *_group(row.group), row.sequence, row.peer, row.size_bytes, *times


def _group(group: Group | None) -> tuple[str | None, list[int]]:
    return (None, []) if group is None else (group.name, list(group.ranks))


def _communication(record: Record, wire: LazyWire) -> Rows:
    for phase, columns in record.summaries.phases.items():
        transfers = {
            detail.number: list(wire().transfers(record.rank, detail).values())
            for iteration, detail in record.details(phase, set(columns["number"]))
            if timed(iteration) and not detail.dropped
        }
        weights = weights_of(columns, transfers)
        alike: dict[tuple[str, Group | None], list[tuple[Any, ...]]] = collections.defaultdict(list)
        for number, weight in weights.items():
            for each in transfers[number]:
                figures = 1, each.row.size_bytes, each.row.device_ns, each.exposed_ns, split_ns([each])[1]
                alike[each.row.name, each.row.group].append(tuple(x if x is None else x * weight for x in figures))
        for (kind, group), weighted in alike.items():
            means = (None if None in column else sum(column) / sum(weights.values()) for column in zip(*weighted))
            calls, size, *times_ns = means
            speed = size / times_ns[2] if size and times_ns[2] else None  # bytes in a nanosecond are GB in a second
            yield phase, kind, *_group(group), calls, size, *_ms(*times_ns), speed


TABLES: dict[str, tuple[tuple[str, ...], Callable[[Record, LazyWire], Rows]]] = {
    "iterations": (
        (
            *_WHEN,
            "finished",
            "gated",
            "captured",
            "time_ms",
            "host_ms",
            *(f"{part}_ms" for part in ALL_PARTS),
            "tokens",
            "flops",
            "work_ms",
            "waiting_ms",
            *COUNTS[2:],
        ),
        _iterations,
    ),
    "memory": ((*_WHEN, "peak_bytes", "allocated_bytes", "reserved_bytes"), _memory),
    "peaks": (("kind", *MemorySnapshot._fields), _peaks),
    "ranks": (("host", "device", *AXES, "peak_bytes", "allocator_retries", "growth_bytes"), _ranks),
    "spans": ((*_WHEN, "name", "parent", "start_ms", "time_ms", "host_ms"), _spans),
    "modules": ((*_WHEN, "module", "calls", "forward_ms", "backward_ms", "recompute_ms", "kept_bytes"), _modules),
    "ring_steps": (
        (
            *(*_WHEN, "ring_pass", "method", "direction", "recomputed", "step"),
            *("comm_ms", "compute_ms", "wait_ms", "total_ms", "peer_ms", "wire_ms", "size_bytes", "peers"),
        ),
        _ring_steps,
    ),
    "transfers": (
        (
            *(*_WHEN, "kind", "group", "group_ranks", "sequence", "peer", "size_bytes"),
            *("start_ms", "time_ms", "exposed_ms", "peer_ms", "wire_ms"),
        ),
        _transfers,
    ),
    "communication": (
        (
            "phase",
            "kind",
            "group",
            "group_ranks",
            "calls",
            "size_bytes",
            "time_ms",
            "exposed_ms",
            "wire_ms",
            "gb_per_s",
        ),
        _communication,
    ),
}
