"""The tables of a loaded run and of the Parquet files, with their columns' types. `docs/tables.md` describes them."""

from __future__ import annotations

import collections
import functools
from collections.abc import Hashable, Iterator
from typing import Any, Callable, NamedTuple

import numpy as np

from rankprof.analysis.arrays import known
from rankprof.analysis.figures.totals import PhaseTotals, growth_of
from rankprof.analysis.figures.weights import WeightedSums
from rankprof.analysis.readers.record import Record
from rankprof.analysis.runs.detection import coordinates_of
from rankprof.analysis.runs.layout import AXES
from rankprof.analysis.runs.run import Run
from rankprof.analysis.tables.iterations import MEMORY, parts_of, without_estimates
from rankprof.analysis.tables.modules import module_times
from rankprof.analysis.tables.ring import passes_in
from rankprof.analysis.tables.transfers import Wire, split_ns, waiting_ns
from rankprof.schema import (
    ALL_PARTS,
    CAPTURED,
    COUNTS,
    GATED,
    OUT_OF_MEMORY,
    SPAN,
    UNFINISHED,
    UNTIMED,
    WARMUP,
    Group,
    Iteration,
    MemorySnapshot,
    Row,
)

Rows = Iterator[tuple[Any, ...]]
LazyWire = Callable[[], Wire]  # it reads every rank's detail, and few tables need it


class Table(NamedTuple):
    columns: dict[str, type]  # a `list` holds ranks. Any value may be None
    rows: Iterator[tuple[Any, ...]]


def table_of(run: Run, name: str) -> Table:
    if name not in TABLES:
        raise ValueError(f"there is no table {name!r}; choose from {', '.join(TABLES)}")
    wire = functools.cache(lambda: Wire((each.rank, detail) for each in run.records for _, detail in each.details()))
    columns, rows_of = TABLES[name]
    return Table({"rank": int, **columns}, ((each.rank, *row) for each in run.records for row in rows_of(each, wire)))


def _when(iteration: Iteration) -> tuple[str, int, bool]:
    return iteration.phase, iteration.number, bool(iteration.flags & WARMUP)


def _ms(*times_ns: float | None) -> list[float | None]:
    return [None if ns is None else ns / 1e6 for ns in times_ns]


def _iterations(record: Record, wire: LazyWire) -> Rows:
    waiting = {(iteration.phase, iteration.number): waiting_ns(detail) for iteration, detail in record.details()}
    loads_data = {phase: record.loads_data(phase) for phase in record.phases}
    for each in map(without_estimates, record.iterations()):
        waited_ns, time_ns = waiting.get((each.phase, each.number)), each.device_ns
        shares = _ms(None, None) if waited_ns is None or time_ns is None else _ms(time_ns - waited_ns, waited_ns)
        flags = not each.flags & UNFINISHED, bool(each.flags & GATED), bool(each.flags & CAPTURED)
        parts = parts_of(each, loads_data[each.phase])
        yield (
            *_when(each),
            *flags,
            *_ms(time_ns, each.host_ns, *map(parts.get, ALL_PARTS)),
            *each[10:12],
            *shares,
            *each[12:],
        )


def _memory(record: Record, wire: LazyWire) -> Rows:
    return ((*_when(each), each.peak_bytes, each.allocated_bytes, each.reserved_bytes) for each in record.iterations())


def _peaks(record: Record, wire: LazyWire) -> Rows:
    return ((kind, *snapshot) for kind in ("peak", OUT_OF_MEMORY) if (snapshot := record.snapshot(kind)) is not None)


def _ranks(record: Record, wire: LazyWire) -> Rows:
    growth = growth_of({phase: PhaseTotals().add(table) for phase, table in record.phases.items()})
    memory = record.peak_bytes, record.fact("allocator_retries", int), growth and growth.per_iteration_bytes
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
    for phase in record.phases:
        weighted = WeightedSums()
        for iteration, detail in record.with_times(phase, weighted.count):
            if not iteration.flags & UNTIMED and iteration.device_ns is not None and not detail.dropped:
                values: dict[Hashable, Any] = collections.defaultdict(float, {None: np.ones(1)})
                for each in wire().transfers(record.rank, detail).values():
                    figures = 1, each.row.size_bytes, each.row.device_ns, each.exposed_ns, split_ns([each])[1]
                    values[each.row.name, each.row.group] += np.array(figures, float)
                weighted.sample(values)
        sums: dict[Any, Any] = weighted.sums()
        count = sums.pop(None, 1)
        for (kind, group), totals in sums.items():
            calls, size, *times_ns = map(known, totals / count)
            speed = size / times_ns[2] if size and times_ns[2] else None  # bytes in a nanosecond are GB in a second
            yield phase, kind, *_group(group), calls, size, *_ms(*times_ns), speed


def _typed(kind: type, *names: str) -> dict[str, type]:
    return dict.fromkeys(names, kind)


def _times(*names: str) -> dict[str, type]:
    return {f"{name}_ms": float for name in names}


_WHEN = {"phase": str, "iteration": int, "warmup": bool}
_GROUP = {"kind": str, "group": str, "group_ranks": list}
_COUNTS = {"tokens": int, "flops": float} | _times("work", "waiting") | _typed(int, *COUNTS[2:])
_COUNTS["hardware_flops"] = float
_PASS = {"ring_pass": int, "method": str, "direction": str, "recomputed": bool, "step": int}
TABLES: dict[str, tuple[dict[str, Any], Callable[[Record, LazyWire], Rows]]] = {
    "iterations": (
        _WHEN | _typed(bool, "finished", "gated", "captured") | _times("time", "host", *ALL_PARTS) | _COUNTS,
        _iterations,
    ),
    "memory": (_WHEN | _typed(int, *MEMORY), _memory),
    "peaks": (_typed(int, "kind", *MemorySnapshot._fields) | _typed(str, "kind", "phase", "part", "module"), _peaks),
    "ranks": (
        _typed(str, "host", "device") | _typed(int, *AXES, "peak_bytes", "allocator_retries", "growth_bytes"),
        _ranks,
    ),
    "spans": (_WHEN | _typed(str, "name", "parent") | _times("start", "time", "host"), _spans),
    "modules": (
        _WHEN | {"module": str, "calls": int} | _times("forward", "backward", "recompute") | {"kept_bytes": int},
        _modules,
    ),
    "ring_steps": (
        _WHEN | _PASS | _times("comm", "compute", "wait", "total", "peer", "wire") | {"size_bytes": int, "peers": list},
        _ring_steps,
    ),
    "transfers": (
        _WHEN
        | _GROUP
        | _typed(int, "sequence", "peer", "size_bytes")
        | _times("start", "time", "exposed", "peer", "wire"),
        _transfers,
    ),
    "communication": (
        {"phase": str}
        | _GROUP
        | _typed(float, "calls", "size_bytes")
        | _times("time", "exposed", "wire")
        | {"gb_per_s": float},
        _communication,
    ),
}
