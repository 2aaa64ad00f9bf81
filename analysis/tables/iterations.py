"""One rank's iterations of one phase, as columns. A value that was not measured is NaN."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rankprof.analysis.arrays import Array
from rankprof.schema import COUNTS, DATA, FLOPS_ESTIMATED, OTHER, PARTS, UNTIMED, Iteration, Summary

MEMORY = ("peak_bytes", "allocated_bytes", "reserved_bytes")
PART_COLUMNS = tuple(f"{part}_us" for part in PARTS)
COLUMNS: dict[str, type] = {
    "number": np.int64,
    "flags": np.int16,
    "line": np.int32,  # in the record
    **dict.fromkeys(("at_us", "host_ns", "device_ns", *MEMORY, *PART_COLUMNS, *COUNTS), np.float64),
}


def _stored(values: Any, kind: type) -> Array:
    """A long run has millions of rows, so a column is kept in single precision wherever that loses nothing."""
    column: Array = np.array(values, kind)
    if kind is np.float64 and not (np.abs((single := column.astype(np.float32)) - column) > 0).any():
        return single
    return column


class Iterations:
    """The rows are in the order of their numbers."""

    def __init__(self, phase: str, columns: dict[str, Array]) -> None:
        self.phase, self._columns = phase, columns
        self.numbers, self.flags = columns["number"], columns["flags"]

    @classmethod
    def of(cls, phase: str, columns: Mapping[str, Any]) -> Iterations:
        """Columns that are not given were not measured."""
        unknown = np.full(len(columns["number"]), np.nan)
        return cls(phase, {name: _stored(columns.get(name, unknown), kind) for name, kind in COLUMNS.items()})

    @classmethod
    def of_summaries(cls, summaries: Sequence[Summary]) -> Iterations:
        """For a job's own iterations. Times are cut to microseconds where its record cuts them."""
        fields = dict(zip(Iteration._fields, zip(*summaries)))
        parts_ns = zip(*(each or [None] * len(PARTS) for each in fields["parts_ns"]))
        parts_us = (np.array(each, float) // 1000 for each in parts_ns)
        columns = {**fields, **dict(zip(PART_COLUMNS, parts_us)), "at_us": np.array(fields["at_ns"]) // 1000}
        columns["line"] = columns["number"]
        return cls(summaries[0][0], {name: np.array(columns[name], kind) for name, kind in COLUMNS.items()})

    @classmethod
    def joined(cls, tables: Sequence[Iterations]) -> Iterations:
        """Of two rows with one number, which only a damaged record has, the first is kept."""
        table = cls(
            tables[0].phase, {name: np.concatenate([each._columns[name] for each in tables]) for name in COLUMNS}
        )
        return table if (np.diff(table.numbers) > 0).all() else table.take(np.unique(table.numbers, True)[1])

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, name: str) -> Array:
        return np.asarray(self._columns[name], COLUMNS[name])

    def take(self, rows: Array | slice) -> Iterations:
        return Iterations(self.phase, {name: column[rows] for name, column in self._columns.items()})

    @property
    def timed(self) -> Array:
        """Which rows count in timings."""
        timed: Array = (self.flags & UNTIMED == 0) & ~np.isnan(self._columns["device_ns"])
        return timed

    def part_ns(self, part: str) -> Array:
        if part != OTHER:
            return self[f"{part}_us"] * 1000
        rest_ns: Array = self["device_ns"] - sum(self.part_ns(each) for each in PARTS)
        return rest_ns

    def flag(self, first: int, last: int, flag: int) -> None:
        self.flags[(first <= self.numbers) & (self.numbers <= last)] |= flag

    def row_of(self, number: int) -> int | None:
        row = int(self.numbers.searchsorted(number))
        return row if row < len(self) and self.numbers[row] == number else None

    def iteration(self, row: int) -> Iteration:
        values = [column.item(row) for column in self._columns.values()]
        whole: list[Any] = [int(value) if value == value else None for value in values]  # NaN is not equal to itself
        number, flags, _, at_us, host_ns, device_ns, *memory = whole[:9]
        counts = zip(COUNTS, values[9 + len(PARTS) :], whole[9 + len(PARTS) :])
        kept = (value if count is not None and name.endswith("flops") else count for name, value, count in counts)
        parts_ns = None if whole[9] is None else tuple([us * 1000 for us in whole[9 : 9 + len(PARTS)]])
        return Iteration._make((self.phase, number, at_us * 1000, host_ns, device_ns, flags, *memory, parts_ns, *kept))


def without_estimates(iteration: Iteration) -> Iteration:
    """For showing one iteration by itself."""
    return iteration._replace(flops=None, hardware_flops=None) if iteration.flags & FLOPS_ESTIMATED else iteration


def parts_of(iteration: Iteration, loads_data: bool) -> dict[str, int]:
    """They add up to the iteration's time. Empty if they are unknown."""
    if iteration.parts_ns is None or iteration.device_ns is None:
        return {}
    measured = {part: ns for part, ns in zip(PARTS, iteration.parts_ns) if loads_data or part != DATA}
    return {**measured, OTHER: iteration.device_ns - sum(iteration.parts_ns)}
