"""One table of any number of runs as Parquet. A column has the same type whatever a run holds."""

from __future__ import annotations

import io
import itertools
from collections.abc import Sequence
from typing import Any

from arro3.core import Array, DataType, Field, RecordBatch, RecordBatchReader, Schema, list_array
from arro3.io import write_parquet

from rankprof.analysis.api_tables import Table

_ROWS_AT_ONCE = 100_000
_TYPES = {str: DataType.string(), bool: DataType.bool(), int: DataType.int64(), float: DataType.float64()}
_TYPES[list] = DataType.list(Field("element", _TYPES[int]))


def render(tables: list[tuple[str, str, Table]]) -> bytes:
    """Each table comes with its run's id and config."""
    columns = {"run_id": str, "config": str, **tables[0][2].columns}
    schema = Schema([Field(name, _TYPES[kind]) for name, kind in columns.items()])
    rows = ((run_id, config, *row) for run_id, config, table in tables for row in table.rows)
    batches, sink = [], io.BytesIO()
    while chunk := list(itertools.islice(rows, _ROWS_AT_ONCE)):
        batches.append(RecordBatch(list(map(_column, zip(*chunk), columns.values())), schema=schema))
    reader = RecordBatchReader.from_batches(schema, batches)  # before Python 3.11, arro3 takes no iterator
    write_parquet(reader, sink, compression="snappy", max_row_group_size=_ROWS_AT_ONCE)
    return sink.getvalue()


def _column(values: Sequence[Any], kind: type) -> Array:
    if kind is not list:
        return Array(values, _TYPES[kind])
    offsets = Array([0, *itertools.accumulate(map(len, values))], DataType.int32())
    return list_array(offsets, _column(list(itertools.chain.from_iterable(values)), int), type=_TYPES[list])
