"""One phase's summaries as arrays, over the iterations after warm-up that all its ranks timed."""

from __future__ import annotations

import functools
from typing import Any, Callable

import numpy as np

from rankprof.analysis.arrays import Array
from rankprof.analysis.record import Record
from rankprof.analysis.run import Run
from rankprof.analysis.summaries import Columns
from rankprof.analysis.throughput import Throughput, Totals, throughput_from
from rankprof.schema import DATA, OTHER, PARTS, TRAIN, UNTIMED


def _timed(columns: Columns) -> Array:
    return np.flatnonzero((np.array(columns["flags"]) & UNTIMED == 0) & (np.array(columns["device_ns"]) >= 0))


def _p90(values: Array) -> float:
    return float(np.quantile(values, 0.9))


class Series:
    """Arrays are by iteration, then by position in `records`."""

    def __init__(self, run: Run, phase: str, last: int | None = None) -> None:
        self.run, self.phase = run, phase
        self.records: list[Record] = [record for record in run.records if phase in record.summaries.phases]
        self.counts: dict[int, int] = {}  # of timed iterations, by rank
        common: Array | None = None
        for record in self.records:
            columns = record.summaries.phases[phase]
            numbers = np.array(columns["number"])[_timed(columns)]
            self.counts[record.rank] = len(numbers)
            if common is None or not np.array_equal(common, numbers):
                common = np.unique(numbers) if common is None else np.intersect1d(common, numbers)
        self.numbers: Array = np.zeros(0, int) if common is None else common[-last if last else 0 :]
        self._rows = [self._rows_of(record.summaries.phases[phase]) for record in self.records]
        self.ranks = [record.rank for record in self.records]
        self.time_ns = self.column("device_ns")
        self.slowest_ns: Array = self.time_ns.max(axis=1, initial=0)

    def _rows_of(self, columns: Columns) -> Array | slice:
        timed = _timed(columns)
        numbers = np.array(columns["number"])[timed]
        order = np.argsort(numbers, kind="stable")
        rows: Array = timed[order[np.searchsorted(numbers[order], self.numbers)]]
        return slice(int(rows[0]), int(rows[-1]) + 1) if len(rows) and (np.diff(rows) == 1).all() else rows

    def __len__(self) -> int:
        return len(self.numbers)

    def column(self, name: str) -> Array:
        values = np.empty((len(self.records), len(self)))
        for own, record, rows in zip(values, self.records, self._rows):
            columns = record.summaries.phases[self.phase]
            own[:] = np.array(columns.flops if name == "flops" else columns[name])[rows]
        values[values < 0] = np.nan
        return values.T

    def part_ns(self, part: str) -> Array:
        if part != OTHER:
            return self.column(part) * 1000
        rest = self.time_ns.copy()
        for each in PARTS:
            rest -= self.part_ns(each)
        return rest

    @property
    def spread_ns(self) -> dict[str, float | None]:
        """Of the slowest rank's time in each iteration."""
        figures: dict[str, Callable[[Array], Any]] = {
            "median": np.median,
            "mean": np.mean,
            "min": np.min,
            "p90": _p90,
            "max": np.max,
        }
        return {name: float(figure(self.slowest_ns)) if len(self) else None for name, figure in figures.items()}

    @functools.cached_property
    def mean_parts_ns(self) -> dict[str, Array]:
        """For each rank, over the iterations whose parts are known. Empty if there are none."""
        known = ~np.isnan(self.column(PARTS[0]))
        if not known.any():
            return {}
        counts = np.where(known.any(axis=0), known.sum(axis=0), np.nan)
        means = {part: np.nansum(self.part_ns(part), axis=0) / counts for part in PARTS}
        means[OTHER] = (self.time_ns * known).sum(axis=0) / counts - sum(means.values())
        return {part: ns for part, ns in means.items() if part != DATA or self.loads_data}

    @functools.cached_property
    def loads_data(self) -> bool:
        return any(record.loads_data(self.phase) for record in self.records)

    @functools.cached_property
    def throughput(self) -> Throughput:
        tokens, flops = (
            [None if np.isnan(own).all() else float(np.nansum(own)) for own in self.column(name).T]
            for name in ("tokens", "flops")
        )
        totals = map(Totals, self.time_ns.sum(axis=0).tolist(), tokens, flops)
        return throughput_from(dict(zip(self.records, totals)), self.run.label, not self.run.missing_ranks)


def main_series(every: list[Series]) -> Series | None:
    """`train` if there is one, and otherwise the phase that took most time."""
    return max(every, key=lambda series: (series.phase == TRAIN, float(series.slowest_ns.sum())), default=None)
