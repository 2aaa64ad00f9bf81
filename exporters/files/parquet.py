"""One table of any number of runs as Parquet. A column has the same type whatever a run holds."""

from __future__ import annotations

import itertools

import pyarrow
import pyarrow.parquet

from rankprof.analysis.api_tables import Table

_ROWS_AT_ONCE = 100_000
_TYPES = {str: pyarrow.string(), bool: pyarrow.bool_(), int: pyarrow.int64(), float: pyarrow.float64()}
_TYPES[list] = pyarrow.list_(pyarrow.int64())


def render(tables: list[tuple[str, str, Table]]) -> bytes:
    """Each table comes with its run's id and config."""
    columns = {"run_id": str, "config": str, **tables[0][2].columns}
    schema = pyarrow.schema([(name, _TYPES[kind]) for name, kind in columns.items()])
    rows = ((run_id, config, *row) for run_id, config, table in tables for row in table.rows)
    sink = pyarrow.BufferOutputStream()
    with pyarrow.parquet.ParquetWriter(sink, schema) as writer:
        while chunk := list(itertools.islice(rows, _ROWS_AT_ONCE)):
            writer.write_table(pyarrow.table(list(map(list, zip(*chunk))), schema=schema))
    return bytes(sink.getvalue())
