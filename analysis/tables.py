"""The tables of `Run.table`. Each gives one rank's rows; `docs/api.md` describes the columns."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Callable

from rankprof.analysis.label import AXES, coordinates_of
from rankprof.analysis.memory import growth_bytes, picture_of
from rankprof.analysis.modules import module_times
from rankprof.analysis.record import Record
from rankprof.analysis.ring import passes_in
from rankprof.analysis.timings import parts_of
from rankprof.schema import GATED, OTHER, OUT_OF_MEMORY, PARTS, SPAN, UNFINISHED, WARMUP, Iteration, Picture, Row

Rows = Iterator[tuple[Any, ...]]

_WHEN = ("phase", "iteration", "warmup")
_PARTS = (*PARTS, OTHER)


def _when(iteration: Iteration) -> tuple[str, int, bool]:
    return iteration.phase, iteration.number, bool(iteration.flags & WARMUP)


def _ms(*times_ns: float | None) -> list[float | None]:
    return [None if ns is None else ns / 1e6 for ns in times_ns]


def _iterations(record: Record) -> Rows:
    for iteration in record.iterations:
        flags = not iteration.flags & UNFINISHED, bool(iteration.flags & GATED)
        parts = parts_of(iteration)
        times = _ms(iteration.device_ns, iteration.host_ns, *(parts.get(part) for part in _PARTS))
        yield *_when(iteration), *flags, *times, iteration.tokens, iteration.flops


def _memory(record: Record) -> Rows:
    for iteration in record.iterations:
        yield *_when(iteration), iteration.peak_bytes, iteration.allocated_bytes, iteration.reserved_bytes


def _peaks(record: Record) -> Rows:
    for kind in ("peak", OUT_OF_MEMORY):
        if (picture := picture_of(record, kind)) is not None:
            yield kind, *picture


def _ranks(record: Record) -> Rows:
    memory = record.peak_bytes, record.fact("allocator_retries", int), growth_bytes(record)
    yield record.header.host, record.device, *map(coordinates_of(record).get, AXES), *memory


def _spans(record: Record) -> Rows:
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


def _modules(record: Record) -> Rows:
    for iteration, detail in record.details():
        # With rows dropped, a module's sums would be too low.
        for name, calls, *times_ns, kept_bytes in [] if detail.dropped else module_times(detail.rows):
            yield *_when(iteration), name, calls, *_ms(*times_ns), kept_bytes


def _ring_steps(record: Record) -> Rows:
    for iteration, detail in record.details():
        for number, ring_pass in enumerate(passes_in(detail.rows)):
            for step, times in enumerate(ring_pass.steps):
                yield *_when(iteration), number, ring_pass.direction, ring_pass.recomputed, step, *_ms(*times)


TABLES: dict[str, tuple[tuple[str, ...], Callable[[Record], Rows]]] = {
    "iterations": (
        (*_WHEN, "finished", "gated", "time_ms", "host_ms", *(f"{part}_ms" for part in _PARTS), "tokens", "flops"),
        _iterations,
    ),
    "memory": ((*_WHEN, "peak_bytes", "allocated_bytes", "reserved_bytes"), _memory),
    "peaks": (("kind", *Picture._fields), _peaks),
    "ranks": (("host", "device", *AXES, "peak_bytes", "allocator_retries", "growth_bytes"), _ranks),
    "spans": ((*_WHEN, "name", "parent", "start_ms", "time_ms", "host_ms"), _spans),
    "modules": ((*_WHEN, "module", "calls", "forward_ms", "backward_ms", "recompute_ms", "kept_bytes"), _modules),
    "ring_steps": (
        (*_WHEN, "ring_pass", "direction", "recomputed", "step", "comm_ms", "compute_ms", "wait_ms", "total_ms"),
        _ring_steps,
    ),
}
