"""A link, a pipeline stage or a router that holds the job up for only a stretch of the run."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

from rankprof.analysis.findings import expert_imbalance, slow_link, slow_stage
from rankprof.analysis.findings.candidate import Candidate, Words
from rankprof.analysis.findings.case import Case
from rankprof.analysis.findings.stretches import Period, period_in

_SLIGHT = 0.1


@dataclasses.dataclass(frozen=True)
class Onset(Candidate):
    """Its slowdown is that of the stretch."""

    cause: Candidate
    period: Period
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
        return self.period.weight_of(self.slowdown or 1)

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
        return {**self.cause.details(), "iteration": self.period.first}

    def words(self) -> Words:
        said = self.cause.words()
        problem = f"{said.problem} That {'shows' if self.is_only_then else 'is worst'} {self.period.text}."
        if self.kind == "slow_stage" and self.is_only_then:  # its layers are the same as before
            said = said._replace(advice="Check that stage's devices and hosts, and whether its work changed.")
        return said._replace(problem=problem, cost=self.period.cost)


def _saved_ns(candidate: Candidate, case: Case) -> float:
    return candidate.whole_ns(case) * (1 - 1 / (candidate.slowdown or 1))


def find(case: Case) -> Iterator[Candidate]:
    if case.slower is None:
        return
    stretch, within = case.slower
    for finder in (slow_link, slow_stage, expert_imbalance):
        for cause in (each for each in finder.find(within) if isinstance(each, Candidate) and each.slowdown):
            outside = case.outside(stretch.rows)
            usual = (each for each in finder.find(outside) if isinstance(each, Candidate) and each.ranks == cause.ranks)
            saved_ns, usual_ns = _saved_ns(cause, within), sum(_saved_ns(each, outside) for each in usual)
            if saved_ns - usual_ns > (stretch.time_ns - stretch.usual_ns) / 2:
                period, is_only_then = period_in(case.everyone, stretch), usual_ns < _SLIGHT * saved_ns
                yield Onset(cause.ranks, cause.slowdown, cause, period, cause.whole_ns(within), is_only_then)
