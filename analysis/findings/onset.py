"""A cause, such as a link, a pipeline stage or a router, that holds the job up in only some stretches of the run."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from rankprof.analysis.arrays import Array
from rankprof.analysis.findings import device_sync, expert_imbalance, extra_communication, slow_link, slow_stage
from rankprof.analysis.findings.candidate import LEAST_SLOWDOWN, MEAN_COST, Candidate, Words, at_least
from rankprof.analysis.findings.case import Case
from rankprof.analysis.findings.stretches import Period, period_between_samples, period_in, plainly_slower

_SLIGHT = 0.1
_MUCH_MORE = 1.3  # times the iterations of one stretch


@dataclasses.dataclass(frozen=True)
class Onset(Candidate):
    """Its slowdown is that of its period. If it comes again and again it has none, and its slowdown is the run's."""

    cause: Candidate
    period: Period | None
    when: str
    iteration_ns: float
    is_only_then: bool  # otherwise it is milder in the rest of the run

    @property
    def kind(self) -> str:
        return self.cause.kind

    @property
    def explains(self) -> set[str]:
        return self.cause.explains

    @property
    def weight(self) -> float:
        return (self.slowdown or 1) if self.period is None else self.period.weight_of(self.slowdown or 1)

    @property
    def is_a_lower_bound(self) -> bool:
        return self.cause.is_a_lower_bound

    def may_cause(self, other: Candidate) -> bool:
        return self.cause.may_cause(other)

    def replaces(self, other: Candidate) -> bool:
        is_the_same = other is not self and (other.kind, other.ranks) == (self.kind, self.ranks)
        return is_the_same or other.kind == "drift" or self.cause.replaces(other)

    def why_an_upper_bound(self, case: Case, fixed_ns: float) -> None:
        """Outside the stretch, the hosts have shown that they can keep up."""

    def whole_ns(self, case: Case) -> float:
        return self.iteration_ns

    def details(self) -> dict[str, Any]:
        return self.cause.details() | ({} if self.period is None else {"iteration": self.period.first})

    def words(self) -> Words:
        said = self.cause.words_if_new() if self.is_only_then else self.cause.words()
        problem = f"{said.problem} That {'shows' if self.is_only_then else 'is worst'} {self.when}."
        if self.period is None:
            return said._replace(problem=problem, cost=MEAN_COST)
        cost = at_least(self.period.cost) if self.is_a_lower_bound else self.period.cost
        return said._replace(problem=problem, evidence=[*self.period.evidence, *said.evidence], cost=cost)


def _saved_ns(candidate: Candidate, case: Case) -> float:
    return candidate.whole_ns(case) * (1 - 1 / (candidate.slowdown or 1))


def _saved_in_ns(find: Callable[[Case], Iterable[object]], case: Case, cause: Candidate) -> float:
    """What a cause that was found in other iterations costs in one of these."""
    same = (each for each in find(case) if isinstance(each, Candidate) and each.ranks == cause.ranks)
    return sum(_saved_ns(each, case) for each in same)


def find(case: Case) -> Iterator[Candidate]:
    found = list(_in_slower_iterations(case)) if len(case.everyone.ranks) > 1 else []
    known = [(each.kind, each.ranks) for each in found]
    yield from (*found, *(each for each in _stages_in_turn(case) if (each.kind, each.ranks) not in known))
    yield from _added_to_the_loop(case)


def _added_to_the_loop(case: Case) -> Iterator[Onset]:
    """Reads or reductions that the job makes only in its slower stretch. One that it always makes explains no rise."""
    if case.slower is None:
        return
    stretch, within = case.slower
    outside, rise_ns = functools.cache(lambda: case.outside(stretch.rows)), stretch.time_ns - stretch.usual_ns
    for finder in (device_sync, extra_communication):
        for cause in (each for each in finder.find(within) if _saved_ns(each, within) > rise_ns / 2):
            if not (outside().sampled_hosts if finder is device_sync else outside().work):
                continue  # the rest of the run was not seen well enough
            usual = list(finder.find(outside()))
            added_ns = _saved_ns(cause, within) - sum(_saved_ns(each, outside()) for each in usual)
            if added_ns > rise_ns / 2 and all(each.words().location != cause.words().location for each in usual):
                whole_ns, period = cause.whole_ns(within), period_in(case.everyone, stretch.rows)
                slowdown = whole_ns / max(whole_ns - min(added_ns, rise_ns), 1)
                yield Onset(cause.ranks, slowdown, cause, period, period.text, whole_ns, True)


def _stages_in_turn(case: Case) -> Iterator[Onset]:
    """The iteration times do not show that one stage has recovered if another has turned slow."""
    series = case.everyone
    for numbers in slow_stage.heavy_stretches(case):
        rows = slice(*series.numbers.searchsorted([numbers[0], numbers[-1] + 1]).tolist())
        period = period_between_samples(series, np.array(case.sample.numbers), numbers[0], numbers[-1])
        within = case.within(rows)
        for cause in (each for each in slow_stage.find(within) if isinstance(each, Candidate) and each.slowdown):
            usual_ns = _saved_in_ns(slow_stage.find, case.outside(rows), cause)
            is_only_then = usual_ns < _SLIGHT * _saved_ns(cause, within)
            found = Onset(cause.ranks, cause.slowdown, cause, period, period.text, cause.whole_ns(within), is_only_then)
            if found.weight >= LEAST_SLOWDOWN and usual_ns < _saved_ns(cause, within) / 2:
                yield found


def _in_slower_iterations(case: Case) -> Iterator[Onset]:
    series, (stretch, within) = case.everyone, case.slower or (None, None)
    rows = np.flatnonzero(plainly_slower(series.slowest_ns))
    in_stretch = 0 if stretch is None else np.sum((stretch.rows.start <= rows) & (rows < stretch.rows.stop))
    is_the_stretch = within is not None and _MUCH_MORE * in_stretch >= max(len(rows), len(within.everyone))
    if len(rows) and not is_the_stretch:
        for cause, saved_ns, usual_ns in _causes(case, case.within(rows), rows):
            slowdown = case.slowdown_by(usual_ns + (saved_ns - usual_ns) * len(rows) / len(series))
            when = f"in {len(rows)} of {len(series)} iterations"
            yield Onset(cause.ranks, slowdown, cause, None, when, case.mean_ns, usual_ns < _SLIGHT * saved_ns)
    elif stretch is not None and within is not None:
        for cause, saved_ns, usual_ns in _causes(case, within, stretch.rows):
            period, is_only_then = period_in(series, stretch.rows), usual_ns < _SLIGHT * saved_ns
            yield Onset(cause.ranks, cause.slowdown, cause, period, period.text, cause.whole_ns(within), is_only_then)


def _causes(case: Case, within: Case, rows: slice | Array) -> Iterator[tuple[Candidate, float, float]]:
    """Each that explains most of why those iterations are slower, with its cost in one of them and in any other."""
    times_ns = case.everyone.slowest_ns
    rise_ns = np.median(times_ns[rows]) - np.median(np.delete(times_ns, rows))
    outside = functools.cache(lambda: case.outside(rows))
    for finder in (slow_link, slow_stage, expert_imbalance):
        for cause in (each for each in finder.find(within) if isinstance(each, Candidate) and each.slowdown):
            saved_ns, usual_ns = _saved_ns(cause, within), _saved_in_ns(finder.find, outside(), cause)
            if saved_ns - usual_ns > rise_ns / 2:
                yield cause, saved_ns, usual_ns
