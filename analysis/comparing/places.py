"""The parts, ranks and ring steps in which two runs clearly differ."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Callable

import numpy as np

from rankprof.analysis.arrays import Array, median
from rankprof.analysis.comparing.changes import Change, change_of
from rankprof.analysis.diagnosis import affordable
from rankprof.analysis.figures.details import WAITING, RingKey
from rankprof.analysis.figures.engine import report_from, totals_of, with_details
from rankprof.analysis.mapping import Mapper
from rankprof.analysis.report import RingStep
from rankprof.analysis.runs.run import Run
from rankprof.analysis.runs.series import Series
from rankprof.schema import ALL_PARTS

_MOST_PLACES = 4  # of each kind
_LEAST_SHARE = 0.005  # of the iteration, for a place to be worth a line
# By name: a report's figure, and a function that gives its values in single iterations.
_Places = dict[str, tuple[float, Callable[[], Array]]]


class Side:
    """One of the two runs, in the phase that is compared."""

    def __init__(self, run: Run, phase: str, mapper: Mapper) -> None:
        totals = with_details(totals_of(run), affordable(run, [], for_charts=True), mapper, keeps_samples=True)
        self.report, self.series = report_from(totals), Series(run, phase)
        self.phase = next(each for each in self.report.phases if each.name == phase)
        self.samples = {rank: own.phases[phase].samples for rank, own in totals.details.items() if phase in own.phases}
        self.numbers = sorted(set.intersection(*map(set, self.samples.values()))) if self.samples else []

    def on_a_rank(self, name: str) -> float | None:
        counts = [count for own in self.phase.ranks.values() if (count := own.counts[name])]
        return float(np.mean(counts)) if counts else None

    @property
    def pads_to_fit(self) -> bool:
        """Whether its tokens vary from one iteration to the next, as they do with dynamic padding."""
        tokens = np.nansum(self.series.column("tokens"), axis=1)
        return bool(np.ptp(tokens) > 0.01 * tokens.mean())

    def parts(self) -> _Places:
        parts = {part: each.ns for part, each in self.phase.parts.items() if part in ALL_PARTS}
        places: _Places = {part: (ns, functools.partial(self._mean_part_ns, part)) for part, ns in parts.items()}
        if self.phase.waiting is not None:
            places[WAITING] = self.phase.waiting.mean, lambda: self._sampled(WAITING)[:, :, 0].sum(axis=2).mean(axis=1)
        return places

    def _mean_part_ns(self, part: str) -> Array:
        return np.asarray(self.series.part_ns(part).mean(axis=1))

    def _sampled(self, key: str) -> Array:
        values = [[own[number][key] for own in self.samples.values()] for number in self.numbers]
        return np.array(values).reshape(len(self.numbers), len(self.samples), 2, len(ALL_PARTS))

    def work(self, rank: int, part: str) -> tuple[float, Callable[[], Array]]:
        sampled = (each[WAITING][:, ALL_PARTS.index(part)] for each in self.samples[rank].values())
        return self.phase.ranks[rank].parts[part].work_ns or 0, lambda: np.array(
            [ns - waiting for waiting, ns in sampled]
        )

    def ring_steps(self) -> _Places:
        """Of the first ring profile, as medians over the ranks."""
        return {
            f"ring {step.direction} step {step.step} {field}": (ns, functools.partial(self._step_ns, step, at))
            for ring in self.report.rings[:1]
            for step in ring.steps
            for at, (field, ns) in enumerate(zip(("comm", "compute", "wait"), step.times))
            if ns is not None
        }

    def _step_ns(self, step: RingStep, field: int) -> Array:
        times_ns = []
        for mean in self.report.rings[0].means:
            if (mean.phase, mean.direction) == (self.phase.name, step.direction) and step.step < len(mean.steps):
                sums = (
                    self.samples[mean.rank][each].get(RingKey(*mean[2:6], len(mean.steps))) for each in self.numbers
                )
                times_ns.append([None if each is None else each[step.step, field] / each[-1, 0] for each in sums])
        return median(np.array(times_ns or [[None]], float), axis=0)


def changed_places(pair: tuple[Side, Side]) -> Iterator[Change]:
    least_ns = _LEAST_SHARE * (pair[0].phase.step_ns or 0)
    for base, new in ([each.parts() for each in pair], _odd_work(pair), [each.ring_steps() for each in pair]):
        shifts_ns = {name: abs(new[name][0] - base[name][0]) for name in base if name in new}
        largest = sorted((name for name, ns in shifts_ns.items() if ns > least_ns), key=lambda name: -shifts_ns[name])
        changes = (
            change_of(name, (base[name][0], new[name][0]), base[name][1](), new[name][1]()) for name in largest[:16]
        )
        yield from [each for each in changes if each.interval and each.interval[0] * each.interval[1] > 0][
            :_MOST_PLACES
        ]


def _odd_work(pair: tuple[Side, Side]) -> list[_Places]:
    """The work of ranks that changed unlike the rest. A part's time cannot show those, as the others wait in it."""
    odd = []
    for part in ALL_PARTS if pair[0].series.ranks == pair[1].series.ranks else ():
        base_ns, new_ns = (
            [own.parts[part].work_ns if part in own.parts else None for own in each.phase.ranks.values()]
            for each in pair
        )
        shifts_ns = np.abs(np.array(new_ns, float) - np.array(base_ns, float))
        odd += [
            (rank, part)
            for rank, is_odd in zip(pair[0].phase.ranks, shifts_ns > 2 * np.fmin.reduce(shifts_ns))
            if is_odd
        ]
    return [{f"rank {rank}'s work in {part}": each.work(rank, part) for rank, part in odd} for each in pair]
