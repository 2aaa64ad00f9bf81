"""Figures for a report that need detail: the ring's steps, modules, and which ranks have which spans."""

from __future__ import annotations

import collections
import statistics
from typing import NamedTuple

from rankprof.analysis.findings.case import Case
from rankprof.analysis.modules import ModuleTimes, module_times
from rankprof.analysis.ring import Means, RingMean, RingProfile, StepTimes, add_passes, profiles
from rankprof.analysis.run import Run
from rankprof.analysis.weights import weights_of
from rankprof.schema import SPAN

# Ranks times iterations.
_DETAILS_READ = 2000


class RingStep(NamedTuple):
    direction: str
    step: int
    times: StepTimes  # the medians over the ranks
    waits_most: int | None
    most_wait_ns: float | None


class Overview(NamedTuple):
    ring: RingProfile | None
    ring_steps: list[RingStep]
    partial_spans: dict[str, list[int]]  # the ranks that have each span which others of their stage lack
    fused_communication: list[str]
    modules: dict[str, dict[int, list[ModuleTimes]]]  # by name and rank, for each iteration


def overview_of(run: Run, case: Case | None) -> Overview:
    fused = sorted({name for record in run.records for name in record.texts("fused_communication")})
    if case is None:
        return Overview(None, [], {}, fused, {})
    series, numbers = case.series, case.sample.numbers
    numbers = numbers[:: len(numbers) * len(series.records) // _DETAILS_READ + 1]
    # Ranks of one job take the same time over an iteration, so the first rank's weights serve all.
    weights = weights_of(series.records[0].summaries.phases[series.phase], set(numbers))
    means: list[RingMean] = []
    modules: dict[str, dict[int, list[ModuleTimes]]] = collections.defaultdict(dict)
    spans: dict[str, list[int]] = collections.defaultdict(list)
    for position, record in enumerate(series.records):
        own: Means = {}
        names: set[str] = set()
        for _, detail in record.details(series.phase, numbers):
            add_passes(own, record.rank, series.phase, detail.rows, weights[detail.number])
            for times in module_times(detail.rows):
                modules[times.name].setdefault(record.rank, []).append(times)
            names.update(row.name for row in detail.rows if row.kind == SPAN)
        means += own.values()
        for name in sorted(names):
            spans[name].append(position)
    stages = case.sample.stages.tolist()
    sizes = collections.Counter(stages)
    partial = {
        name: case.ranks_at(positions)
        for name, positions in spans.items()
        if len(positions) < sum(sizes[stage] for stage in {stages[position] for position in positions})
    }
    ring = next(iter(profiles(means)), None)
    return Overview(ring, [] if ring is None else _steps(ring), partial, fused, modules)


def _steps(ring: RingProfile) -> list[RingStep]:
    by_step: dict[tuple[str, int], dict[int, StepTimes]] = collections.defaultdict(dict)
    for mean in ring.means:
        for step, times in enumerate(mean.steps):
            by_step[mean.direction, step][mean.rank] = times
    steps = []
    for (direction, step), by_rank in sorted(by_step.items(), key=lambda pair: (pair[0][0] != "fwd", pair[0])):
        known = ([ns for ns in column if ns is not None] for column in zip(*by_rank.values()))
        medians = StepTimes(*(statistics.median(each) if each else None for each in known))
        waits = {rank: times.wait_ns for rank, times in by_rank.items() if times.wait_ns}
        most = max(waits, key=waits.__getitem__, default=None)
        steps.append(RingStep(direction, step, medians, most, None if most is None else waits[most]))
    return steps
