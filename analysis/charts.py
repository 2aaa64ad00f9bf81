"""The arrays behind a page's charts. Where there are too many cells to draw, the most unusual stands for the rest."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from rankprof.analysis.arrays import Array, lower_median
from rankprof.analysis.communication import waiting_ns
from rankprof.analysis.diagnosis import Diagnosis
from rankprof.analysis.findings.spike import excess_ns
from rankprof.analysis.folders import Progress
from rankprof.analysis.replay.sample import Sample, candidates
from rankprof.analysis.ring import RingProfile
from rankprof.analysis.series import Series
from rankprof.schema import ALL_PARTS

# Each row and column of a map must be a few pixels wide, or a browser would drop some.
_MOST_ROWS, _MOST_COLUMNS, _MOST_POINTS = 128, 200, 1500
_MOST_DETAILS = 30_000
_MOST_SPIKES = 12
_MOST_MODULES = 25


class Map(NamedTuple):
    """By row and column. Each cell gives the rank and the iteration or step that its value is from."""

    value_ns: Array
    rank: Array
    column: Array
    row_starts: list[int]
    column_starts: list[int]
    pooled: bool


class Extremes(NamedTuple):
    """Over the ranks, for each point."""

    median: Array
    most: Array
    rank: Array


class Module(NamedTuple):
    name: str
    mean_ns: list[float]  # forward, backward and recomputation
    slowest_rank: int
    slowest_ns: float


class Charts(NamedTuple):
    numbers: Array  # of the iterations that are drawn as points
    spikes: Array
    points: dict[str, Extremes]  # `time`, and each part
    memory_numbers: Array
    memory: Extremes
    maps: dict[str, Map]
    ring_maps: dict[str, Map]
    ring_steps: list[str]
    modules: list[Module]


def charts_of(diagnosis: Diagnosis, progress: Progress) -> Charts | None:
    case = diagnosis.case
    if case is None or not len(case.series):
        return None
    series, ranks = case.series, np.array(case.series.ranks)
    spikes_ns, rows = excess_ns(series.slowest_ns), _largest_in_each_bin(series.slowest_ns)
    numbers, waited_ns = _waiting(series, case.sample, spikes_ns, progress)
    maps, points = {}, {"time": _extremes(series.time_ns[rows], ranks)}
    if len(numbers):
        work_ns = series.time_ns[np.searchsorted(series.numbers, numbers)] - waited_ns
        maps = {"work": pooled(work_ns, ranks, numbers), "waiting": pooled(waited_ns, ranks, numbers)}
    maps["time"] = pooled(series.time_ns, ranks, series.numbers)
    for part in ALL_PARTS:
        if part in series.mean_parts_ns and np.nanmax(series.mean_parts_ns[part]) >= 1000:
            part_ns = series.part_ns(part)
            maps[part], points[part] = pooled(part_ns, ranks, series.numbers), _extremes(part_ns[rows], ranks)
    sizes = series.column("allocated_bytes")
    memory_rows = _largest_in_each_bin(np.nan_to_num(sizes).max(axis=1))
    return Charts(
        series.numbers[rows],
        spikes_ns[rows] > 0,
        points,
        series.numbers[memory_rows],
        _extremes(sizes[memory_rows], ranks),
        maps,
        *_ring(diagnosis.overview.ring),
        _modules(diagnosis),
    )


def _largest_in_each_bin(values: Array) -> Array:
    size = math.ceil(len(values) / _MOST_POINTS)
    return np.array([start + np.argmax(values[start : start + size]) for start in range(0, len(values), size)])


def _extremes(values: Array, ranks: Array) -> Extremes:
    most = np.nan_to_num(values, nan=-1).argmax(axis=1)
    return Extremes(lower_median(values, axis=1), values[np.arange(len(values)), most], ranks[most])


def pooled(values: Array, ranks: Array, columns: Array) -> Map:
    """`values` is by column and rank. A block's value is the one farthest from the median of all."""
    width, height = math.ceil(len(columns) / _MOST_COLUMNS), math.ceil(len(ranks) / _MOST_ROWS)
    usual = lower_median(values[::width, ::height].reshape(-1), axis=0)
    starts = np.arange(0, len(ranks), height)
    at_column, at_rank = [], []
    for start in range(0, len(columns), width):
        distance = np.nan_to_num(np.abs(values[start : start + width] - np.nan_to_num(usual)), nan=-1)
        farthest = np.pad(distance.max(axis=0), (0, -len(ranks) % height), constant_values=-1)
        at_rank.append(starts + farthest.reshape(-1, height).argmax(axis=1))
        at_column.append(start + distance.argmax(axis=0)[at_rank[-1]])
    column, rank = np.array(at_column).T, np.array(at_rank).T
    firsts = ranks[::height].tolist(), columns[::width].tolist()
    return Map(values[column, rank], ranks[rank], columns[column], *firsts, width * height > 1)


def _waiting(series: Series, sample: Sample, spikes_ns: Array, progress: Progress) -> tuple[Array, Array]:
    """For all iterations with detail; or, if those are too many, for the sample and the longest spikes."""
    numbers = candidates(series)
    if len(numbers) * len(series.records) > _MOST_DETAILS:
        spikes = series.numbers[np.argsort(-spikes_ns)[: np.count_nonzero(spikes_ns)]]
        numbers = sorted({*sample.numbers, *spikes[np.isin(spikes, numbers)][:_MOST_SPIKES].tolist()})
    row_of = {number: row for row, number in enumerate(numbers)}
    waited_ns = np.full((len(numbers), len(series.records)), np.nan)
    waited_ns[[row_of[number] for number in sample.numbers]] = sample.waiting_ns
    rest = set(numbers) - set(sample.numbers)
    for position, record in enumerate(series.records if rest else ()):
        progress("reading waits", position, len(series.records))
        for _, detail in record.details(series.phase, rest):
            waited_ns[row_of[detail.number], position] = waiting_ns(detail)
    return np.array(numbers, int), waited_ns


def _ring(ring: RingProfile | None) -> tuple[dict[str, Map], list[str]]:
    if ring is None:
        return {}, []
    steps = {(mean.rank, mean.direction, step): each for mean in ring.means for step, each in enumerate(mean.steps)}
    ranks = sorted({rank for rank, _, _ in steps})
    columns = sorted({key[1:] for key in steps}, key=lambda key: (key[0] != "fwd", key))
    times = np.array([[steps.get((rank, *column), [None] * 4) for rank in ranks] for column in columns], float)
    maps = {
        name: pooled(times[:, :, field], np.array(ranks), np.arange(len(columns)))
        for field, name in enumerate(("comm", "compute", "wait"))
    }
    return maps, [f"{direction} {step}" for direction, step in columns]


def _modules(diagnosis: Diagnosis) -> list[Module]:
    modules = []
    for name, by_rank in diagnosis.overview.modules.items():
        means = np.array(
            [np.nan_to_num(np.array([each[2:5] for each in own], float)).mean(axis=0) for own in by_rank.values()]
        )
        slowest = int(means.sum(axis=1).argmax())
        modules.append(Module(name, means.mean(axis=0).tolist(), list(by_rank)[slowest], float(means[slowest].sum())))
    return sorted(modules, key=lambda module: -module.slowest_ns)[:_MOST_MODULES]
