"""The slowest rank's time for each iteration of a phase. A long job has too many to hold, so it adds some at a time."""

from __future__ import annotations

import dataclasses
from array import array

import numpy as np

from rankprof.analysis.arrays import Array
from rankprof.analysis.report import Column, Slowest
from rankprof.analysis.runs.series import Series
from rankprof.schema import GATED, WARMUP


@dataclasses.dataclass
class Timings:
    """Over the iterations that every one of the phase's ranks timed."""

    ranks: list[int]
    by_rank_ns: list[float]  # sums
    places: Column = dataclasses.field(default_factory=lambda: array("q"))  # counted from the end of warm-up
    slowest_ns: Column = dataclasses.field(default_factory=lambda: array("q"))
    total_ns: float = 0  # these three are of the slowest times
    min_ns: float = 2.0**63
    max_ns: float = 0
    gated: int = 0  # how many were gated on every rank

    def add(self, places: Array, gated: Array, time_ns: Array) -> None:
        """`time_ns` is by iteration, then by rank."""
        slowest_ns = time_ns.max(axis=1, initial=0).astype(float)
        self.by_rank_ns = (self.by_rank_ns + time_ns.sum(axis=0, dtype=float)).tolist()
        self.places.extend(places.tolist())
        self.slowest_ns.extend(slowest_ns.astype(np.int64).tolist())
        self.total_ns += float(slowest_ns.sum())
        self.min_ns, self.max_ns = (
            float(slowest_ns.min(initial=self.min_ns)),
            float(slowest_ns.max(initial=self.max_ns)),
        )
        self.gated += int(gated.sum())

    @property
    def step_ns(self) -> float | None:
        """Between barriers, an iteration lasts as long as its slowest rank. Without them that mean would be too high,
        since a rank that is late in one iteration waits less in the next.
        """
        count = len(self.places)
        return (self.total_ns if self.gated == count else max(self.by_rank_ns)) / count if count else None

    @property
    def slowest(self) -> Slowest | None:
        if not len(self.places):
            return None
        in_memory = isinstance(self.slowest_ns, array)
        median_ns, p90_ns = np.quantile(np.array(self.slowest_ns), [0.5, 0.9]).tolist() if in_memory else (None, None)
        mean_ns = self.total_ns / len(self.places)
        return Slowest(self.places, self.slowest_ns, median_ns, mean_ns, self.min_ns, p90_ns, self.max_ns)


def timings_of(series: Series) -> Timings:
    warmups = np.unique(np.concatenate([table.numbers[table.flags & WARMUP > 0] for table in series.tables]))
    gated = np.all([table.flags[rows] & GATED for table, rows in zip(series.tables, series.rows)], axis=0)
    timings = Timings(series.ranks, [0] * len(series.ranks))
    timings.add(series.numbers - warmups.searchsorted(series.numbers), gated, series.time_ns)
    return timings
