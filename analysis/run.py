"""A run: the records of its ranks."""

from __future__ import annotations

from typing import Any

from rankprof.analysis.record import Record
from rankprof.analysis.status import status_of
from rankprof.analysis.tables import TABLES


class Run:
    """Its public parts are `config`, `meta`, `world_size`, `missing_ranks`, `status` and `table`."""

    def __init__(self, records: list[Record]) -> None:
        self.records = records
        self.id = records[0].header.run_id
        self.world_size = records[0].header.world_size
        labels = (record.fact("config", str) for record in records)
        self.config: str = next(filter(None, labels), f"world{self.world_size}")
        self.meta: dict[str, Any] = records[0].fact("meta", dict) or {}
        self.status = status_of(records)

    @property
    def missing_ranks(self) -> list[int]:
        return sorted(set(range(self.world_size)) - {record.rank for record in self.records})

    def table(self, name: str) -> dict[str, list[Any]]:
        """A dict of equally long columns, ready for `pandas.DataFrame`. What was not measured is None."""
        if name not in TABLES:
            raise ValueError(f"there is no table {name!r}; choose from {', '.join(TABLES)}")
        names, rows_of = TABLES[name]
        columns: dict[str, list[Any]] = {column: [] for column in ("rank", *names)}
        for record in self.records:
            for row in rows_of(record):
                for column, value in zip(columns.values(), (record.rank, *row)):
                    column.append(value)
        return columns

    def __repr__(self) -> str:
        return f"<rankprof run {self.id!r}: config {self.config!r}, world size {self.world_size}, {self.status}>"
