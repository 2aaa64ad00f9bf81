"""A pipeline stage that has more work than the others."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

import numpy as np

from rankprof.analysis.arrays import Array, lower_median
from rankprof.analysis.findings.candidate import LEAST_SLOWDOWN, Candidate, Doubt, Words
from rankprof.analysis.findings.case import Case
from rankprof.analysis.findings.inside import line_of_excess
from rankprof.analysis.findings.stretches import highest_sum, is_long_stretch
from rankprof.analysis.replay.sample import KINDS
from rankprof.analysis.replay.work import MODEL, numbers_of
from rankprof.analysis.report import Function
from rankprof.analysis.wording import (
    numbered,
    percent_text,
    ranks,
    site_text,
    time_text,
)

_QUIET = 0.2  # the quantile of a rank's work that stands for an undisturbed iteration
_PLAIN_LEAD = 0.1  # of the other stages' work
_LEAST_LIGHT_SHARE, _MOST_HEAVY_ELSEWHERE = 0.2, 0.1  # of the run, and of the iterations outside a stretch


@dataclasses.dataclass(frozen=True)
class SlowStage(Candidate):
    stage: int
    work_ns: float
    others_ns: float
    parts: list[str]  # in which it works
    slowdown_if_shared: float  # with the same work shared evenly between the stages
    also: list[int]  # stages that are nearly as heavy, and count in the slowdown
    line: Function | None  # at which its host loses the time

    kind, json_keys = "slow_stage", ("stage",)

    @property
    def explains(self) -> set[str]:
        return set(self.parts)

    def may_cause(self, other: Candidate) -> bool:
        """A heavy stage lengthens the bubble, and more micro-batches would not even it out."""
        return other.kind == "pipeline_bubble"

    def words_if_new(self) -> Words:
        """Its layers are the same as before."""
        return self.words()._replace(advice="Check that stage's devices and hosts, and whether its work changed.")

    def words(self) -> Words:
        evidence = []
        if self.slowdown_if_shared > 1:
            saved = percent_text(1 - 1 / self.slowdown_if_shared)
            evidence.append(f"Sharing the same work evenly between the stages would save {saved} of the time.")
        if self.also:
            evidence.append(f"There is nearly as much work in {numbered('stage', self.also)}.")
        if self.line is not None:
            evidence.append(
                f"Its host spends {time_text(self.line.ns)} more than another stage's at {site_text(*self.line.site)}."
            )
        elif len(self.ranks) == 1:
            evidence.append("The stage has one rank, so a slow device would look the same.")
        times = f"{time_text(self.work_ns)} against {time_text(self.others_ns)}"
        return Words(
            f"Pipeline stage {self.stage} ({ranks(self.ranks)}) has more work than the others ({times}).",
            evidence,
            f"Move layers out of stage {self.stage}.",
            location=self.line and self.line.site.location,
        )


def _loads(work_ns: Array, stage_of: Array) -> Array:
    """A slow rank is not its stage's fault, so a stage's load is that of its typical rank."""
    return np.array([lower_median(work_ns[stage_of == stage], axis=0) for stage in range(stage_of.max() + 1)])


def heavy_stretches(case: Case) -> Iterator[Array]:
    """For each stage that is heavy in only one stretch of the run, the sampled iterations of that stretch."""
    if case.work is None or not case.sample.stages.any():
        return
    stage_of = np.unique(case.sample.stages, return_inverse=True)[1]
    loads = _loads(case.work.paced_ns[:, :, numbers_of(MODEL)].sum(axis=2).T, stage_of)
    for leads in loads / np.maximum(lower_median(loads, axis=0), 1) - 1:
        if leads.max() > _PLAIN_LEAD:
            is_heavy = leads > np.median(leads[leads > _PLAIN_LEAD]) / 3
            inside = highest_sum(is_heavy - 0.5)
            numbers, weights = np.array(case.sample.numbers)[inside], np.array(case.sample.weights)
            if (
                is_long_stretch(numbers)
                and np.delete(weights, inside).sum() > _LEAST_LIGHT_SHARE * weights.sum()
                and np.delete(is_heavy, inside).mean() <= _MOST_HEAVY_ELSEWHERE
            ):
                yield numbers


def find(case: Case) -> Iterator[Candidate | Doubt]:
    work, stages, model = case.work, case.sample.stages, numbers_of(MODEL)
    if work is None or not stages.any():
        return
    names, stage_of = np.unique(stages, return_inverse=True)
    by_iteration = work.paced_ns[:, :, model].sum(axis=2)
    loads, quiet_loads = (_loads(np.quantile(by_iteration, each, axis=0), stage_of) for each in (0.5, _QUIET))
    typical_ns, worst = float(lower_median(loads, axis=0)), int(np.argmax(loads))
    heavy = loads - typical_ns > (loads[worst] - typical_ns) / 2
    lead_ns = np.median(by_iteration[:, stage_of == worst], axis=1) - typical_ns
    least = LEAST_SLOWDOWN if len(by_iteration) >= 5 else 1.2  # a few iterations show only a large difference
    if not typical_ns or loads[worst] < least * typical_ns or np.mean(lead_ns > 0) < 0.8:
        return

    def slowdown(factors: Array) -> float:
        totals_ns = work.own_ns.copy()
        totals_ns[:, :, model] *= factors[stage_of][None, :, None]
        return case.slowdown(work.scaled_to(totals_ns))

    without = slowdown(np.where(heavy, typical_ns / np.maximum(loads, 1), 1))
    # A busy host only ever adds time, so a stage that has more work also takes longer in its quiet iterations.
    comes_and_goes = quiet_loads[worst] - lower_median(quiet_loads, axis=0) < (loads[worst] - typical_ns) / 3
    if without >= LEAST_SLOWDOWN and comes_and_goes:
        text = f"Pipeline stage {names[worst]} takes longer than the others in most iterations, but not in all."
        yield Doubt(f"{text} A rank of it may be slow, or its host may be busy.")
    elif without >= LEAST_SLOWDOWN:
        also = [int(name) for name in names[heavy] if name != names[worst]]
        shared = slowdown(loads.mean() / np.maximum(loads, 1))
        members, parts = (
            case.ranks_at(np.flatnonzero(stage_of == worst)),
            [KINDS[at] for at in model if work.own_ns[..., at].any()],
        )
        own, peer = (case.series.records[int(np.argmax(stage_of == each))] for each in (worst, np.argmin(loads)))
        line = None
        if own.device != "cpu":
            line = line_of_excess(case.hosts.of(own), case.hosts.of(peer), parts, loads[worst] - typical_ns)
        yield SlowStage(members, without, int(names[worst]), float(loads[worst]), typical_ns, parts, shared, also, line)
