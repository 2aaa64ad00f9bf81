"""Memory that keeps growing, and ranks that need far more of it than the ranks like them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rankprof.analysis.arrays import lower_median
from rankprof.analysis.findings.case import Case, Finding
from rankprof.analysis.memory import LEAST_ITERATIONS, is_steady, picture_of
from rankprof.analysis.timings import FEWEST_ITERATIONS
from rankprof.schema import MemorySnapshot

_LEAST_RATIO = 1.2
_LEAST_BYTES = 32 << 20


class MemoryGrowth(NamedTuple):
    worst: int
    growth_bytes: int  # in each iteration
    allocated_bytes: int
    iterations_left: int | None  # until the device is full


class MemoryImbalance(NamedTuple):
    worst: int
    peak_bytes: int
    peers_bytes: int
    peak: MemorySnapshot | None


def find(case: Case) -> Iterator[Finding]:
    growing = list(_growth(case))
    yield from growing
    if len(case.series) >= FEWEST_ITERATIONS:
        yield from _imbalance(case, growing[0].ranks if growing else [])


def _growth(case: Case) -> Iterator[Finding]:
    series = case.series
    if len(series) < LEAST_ITERATIONS:
        return
    sizes, third = series.column("allocated_bytes"), len(series) // 3
    thirds = np.median(sizes[-3 * third :].reshape(3, third, -1), axis=1).T
    positions = [position for position, each in enumerate(thirds.tolist()) if is_steady(*each)]
    if positions:
        worst = max(positions, key=lambda position: thirds[position, 2] - thirds[position, 0])
        apart = max(1, series.numbers[-1] - series.numbers[-1 - 2 * third])
        growth, record = float(thirds[worst, 2] - thirds[worst, 0]) / apart, series.records[worst]
        picture, left = picture_of(record, "peak"), None
        if picture is not None and picture.device_total_bytes and record.peak_bytes is not None:
            left = max(0, int((picture.device_total_bytes - record.peak_bytes) / growth))
        evidence = MemoryGrowth(record.rank, round(growth), int(sizes[-1, worst]), left)
        yield Finding("memory_growth", case.ranks_at(positions), None, evidence)


def _imbalance(case: Case, growing: list[int]) -> Iterator[Finding]:
    records, stages, left_out = case.series.records, case.sample.stages, set(growing)
    peaks = np.array(
        [np.nan if each.peak_bytes is None or each.rank in left_out else each.peak_bytes for each in records]
    )
    peers = np.empty(len(peaks))
    for stage in np.unique(stages):
        peers[stages == stage] = lower_median(peaks[stages == stage], axis=0)
    positions = np.flatnonzero(peaks > np.maximum(_LEAST_RATIO * peers, peers + _LEAST_BYTES))
    if len(positions):
        worst = int(positions[np.argmax((peaks - peers)[positions])])
        evidence = MemoryImbalance(
            records[worst].rank, int(peaks[worst]), int(peers[worst]), picture_of(records[worst], "peak")
        )
        yield Finding("memory_imbalance", case.ranks_at(positions), None, evidence)
