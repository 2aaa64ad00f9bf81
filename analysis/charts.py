"""The arrays behind a page's charts. Where there are too many cells to draw, the most unusual stands for the rest."""

from __future__ import annotations

import collections
import math

import numpy as np

from rankprof.analysis.arrays import Array, known, lower_median, median
from rankprof.analysis.figures.details import WAITING, DetailTotals, PhaseDetail
from rankprof.analysis.figures.flame import idle_of
from rankprof.analysis.figures.rings import step_times
from rankprof.analysis.findings.case import Case
from rankprof.analysis.findings.pauses import excess_ns
from rankprof.analysis.findings.stray_memory import stray_in
from rankprof.analysis.report import Charts, Line, Link, Map, Module, Part, Phase, Report, RingTimes, Stage
from rankprof.schema import ALL_PARTS

# Each row and column of a map must be a few pixels wide, or a browser would drop some.
_MOST_ROWS, _MOST_COLUMNS, _MOST_POINTS = 64, 100, 1000
_MOST_MODULES = 25
_MOST_RINGS = 12
_MOST_HOST_MEMORIES = 64


def charts_of(report: Report, case: Case, details: dict[int, DetailTotals], blamed: list[int]) -> Charts | None:
    series, main = case.everyone, report.main
    if main is None or not main.ranks:
        return None
    ranks, rows = np.array(series.ranks), _largest_in_each_bin(series.slowest_ns)
    read = {rank: own.phases[main.name] for rank, own in details.items() if main.name in own.phases}
    maps, points = _work_maps(read), {"time": _line(series.time_ns[rows], ranks)}
    maps["time"] = pooled(series.time_ns, ranks, series.numbers)
    for part in ALL_PARTS:
        if part in main.parts and main.parts[part].ns * len(ranks) >= 1000:
            part_ns = series.part_ns(part)
            maps[part], points[part] = pooled(part_ns, ranks, series.numbers), _line(part_ns[rows], ranks)
    sizes = series.column("allocated_bytes")
    memory_rows = _largest_in_each_bin(np.nan_to_num(sizes).max(axis=1))
    wholes_ns = np.array([own.whole for own in main.ranks.values()], float)
    medians_ns = dict(zip(("time", "waiting", "work"), map(known, median(wholes_ns, axis=0))))
    parts_ns = {part: [own.parts[part].ns for own in main.ranks.values() if part in own.parts] for part in main.parts}
    watched, stray = set(blamed[:_MOST_HOST_MEMORIES]), stray_in(series.run)
    return Charts(
        series.numbers[rows],
        excess_ns(series.slowest_ns)[rows] > 0,
        points,
        series.numbers[memory_rows],
        _line(sizes[memory_rows], ranks),
        maps,
        [RingTimes(*step_times(ring.means)[1:]) for ring in report.rings[:_MOST_RINGS]],
        _modules(read),
        stages=_stages(main, case.stage_by_rank),
        links=_links(case),
        idle=idle_of(case.hosts) if case.sampled_hosts else None,
        stray_bytes={} if stray is None else dict(zip(stray.ranks, stray.sizes)),
        host_memory={each.rank: each.host_memory for each in series.records if each.rank in watched},
        medians_ns={**medians_ns, **{part: float(np.median(ns)) for part, ns in parts_ns.items() if ns}},
    )


def _largest_in_each_bin(values: Array) -> Array:
    size = math.ceil(len(values) / _MOST_POINTS)
    return np.array([start + np.argmax(values[start : start + size]) for start in range(0, len(values), size)])


def _line(values: Array, ranks: Array) -> Line:
    most = np.nan_to_num(values, nan=-1).argmax(axis=1)
    return Line(median(values, axis=1), values[np.arange(len(values)), most], ranks[most])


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


def _work_maps(read: dict[int, PhaseDetail]) -> dict[str, Map]:
    """For the iterations that have detail on all the ranks."""
    numbers = sorted(set.intersection(*(set(own.samples) for own in read.values()))) if read else []
    if not numbers:
        return {}
    sums_ns = np.array([[own.samples[number][WAITING] for own in read.values()] for number in numbers]).sum(axis=3)
    by_name = {"work": sums_ns[..., 1] - sums_ns[..., 0], "waiting": sums_ns[..., 0]}
    return {name: pooled(ns, np.array(list(read)), np.array(numbers)) for name, ns in by_name.items()}


def _stages(main: Phase, stage_of: dict[int, int]) -> list[Stage]:
    members = collections.defaultdict(list)
    for rank in main.ranks:
        members[stage_of[rank]].append(rank)
    stages = []
    for number, ranks in sorted(members.items()) if len(members) > 1 else ():
        times = [main.ranks[rank] for rank in ranks]
        names = [name for name in main.parts if all(name in own.parts for own in times)]
        parts = {name: _mean([own.parts[name] for own in times]) for name in names}
        stages.append(Stage(number, ranks, _mean([own.whole for own in times]), parts))
    return stages


def _mean(parts: list[Part]) -> Part:
    ns, waiting_ns, work_ns = np.array(parts, float).mean(axis=0)
    return Part(float(ns), known(waiting_ns), known(work_ns))


def _links(case: Case) -> list[Link]:
    """A link is left out if the ends of most of its transfers were not seen."""
    alike = collections.defaultdict(list)
    for each in case.sample.transfers:
        if each.link is not None:
            alike[each.link, each.size_bytes, each.between_hosts].append(each)
    return [
        Link(*link, size_bytes, between_hosts, float(np.median([each.wire_ns for each in own])))
        for (link, size_bytes, between_hosts), own in alike.items()
        if 2 * sum(each.seen for each in own) >= len(own)
    ]


def _modules(read: dict[int, PhaseDetail]) -> list[Module]:
    by_name: dict[str, dict[int, list[float]]] = collections.defaultdict(dict)
    for rank, own in read.items():
        for name, times_ns in own.modules_ns.items():
            by_name[name][rank] = times_ns
    modules = []
    for name, by_rank in by_name.items():
        if not np.isnan(means := np.array(list(by_rank.values()))).any():
            slowest = int(means.sum(axis=1).argmax())
            modules.append(
                Module(name, means.mean(axis=0).tolist(), list(by_rank)[slowest], float(means[slowest].sum()))
            )
    return sorted(modules, key=lambda module: -module.slowest_ns)[:_MOST_MODULES]
