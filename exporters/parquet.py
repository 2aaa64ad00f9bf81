"""The tables of any number of runs as Parquet. A column has the same type whatever a run holds."""

from __future__ import annotations

import itertools
from typing import Any

import pyarrow
import pyarrow.parquet

from rankprof.analysis.run import Run
from rankprof.analysis.tables import TABLES

_ROWS_AT_ONCE = 100_000
_TEXT = {
    "run_id",
    "config",
    "phase",
    "kind",
    "part",
    "module",
    "host",
    "device",
    "name",
    "parent",
    "method",
    "direction",
    "group",
}
_FLAGS = {"warmup", "finished", "gated", "captured", "recomputed"}


def _type(table: str, column: str) -> Any:
    if column in _TEXT:
        return pyarrow.string()
    if column in _FLAGS:
        return pyarrow.bool_()
    if column in ("peers", "group_ranks"):
        return pyarrow.list_(pyarrow.int64())
    means = table == "communication" and column != "rank"
    return pyarrow.float64() if means or column.endswith("_ms") or column == "flops" else pyarrow.int64()


def render(runs: list[Run]) -> dict[str, bytes]:
    return {f"{name}.parquet": _table(runs, name) for name in TABLES}


def _table(runs: list[Run], name: str) -> bytes:
    schema = pyarrow.schema(
        [(column, _type(name, column)) for column in ("run_id", "config", "rank", *TABLES[name][0])]
    )
    rows, sink = ((run.id, run.config, *row) for run in runs for row in run.rows(name)), pyarrow.BufferOutputStream()
    with pyarrow.parquet.ParquetWriter(sink, schema) as writer:
        while chunk := list(itertools.islice(rows, _ROWS_AT_ONCE)):
            writer.write_table(pyarrow.table(list(map(list, zip(*chunk))), schema=schema))
    return bytes(sink.getvalue())
