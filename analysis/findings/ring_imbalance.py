"""A causal ring, in which early positions have less to compute than late ones."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

import numpy as np

from rankprof.analysis.findings.candidate import Candidate, Words
from rankprof.analysis.findings.case import Case
from rankprof.analysis.replay.tracks import RING_KINDS
from rankprof.analysis.wording import (
    time_text,
)
from rankprof.schema import ALL_PARTS

_LEAST_RATIO = 1.3
# It is named even where slow transfers mask most of its cost, since it explains the early ranks' long waits.
_LEAST_IDLE_SHARE = 0.05


@dataclasses.dataclass(frozen=True)
class RingImbalance(Candidate):
    lightest: int
    lightest_ns: float
    heaviest: int
    heaviest_ns: float
    idle_steps: float  # the lightest's, in an iteration
    steps: float

    kind, generality, least_slowdown = "ring_imbalance", 1, 1

    @property
    def explains(self) -> set[str]:
        return set(RING_KINDS.values())

    def words(self) -> Words:
        evidence = [
            f"In the ring, rank {self.heaviest} works for {time_text(self.heaviest_ns)} in a typical iteration, "
            f"and rank {self.lightest} for {time_text(self.lightest_ns)}."
        ]
        if self.idle_steps:
            evidence.append(f"Rank {self.lightest} is idle in {self.idle_steps:.0f} of {self.steps:.0f} steps.")
        problem = (
            "Causal ring attention is unbalanced: the ranks that hold the start of the sequence have less to compute."
        )
        return Words(problem, evidence, "Split the sequence between the ranks in a zigzag or in stripes.")


def find(case: Case) -> Iterator[Candidate]:
    work, sample = case.work, case.sample
    if work is None or not work.in_ring.any():
        return
    steps, idle = (work.total(each).sum(axis=2).mean(axis=0) for each in (work.in_ring, work.idle))
    ring_ns = np.where(steps > 0, np.median(work.own_ns[:, :, len(ALL_PARTS) :].sum(axis=2), axis=0), np.nan)
    lightest, heaviest = int(np.nanargmin(ring_ns)), int(np.nanargmax(ring_ns))
    by_design = work.graded or idle[lightest] / steps[lightest] > idle[heaviest] / steps[heaviest]
    if not by_design or ring_ns[heaviest] < _LEAST_RATIO * ring_ns[lightest]:
        return
    if ring_ns[heaviest] - np.nanmean(ring_ns) < _LEAST_IDLE_SHARE * case.measured_ns:
        return
    totals_ns = work.own_ns.copy()
    for stage in np.unique(sample.stages):
        members = np.flatnonzero((sample.stages == stage) & (steps > 0))
        if len(members):
            totals_ns[:, members, len(ALL_PARTS) :] = totals_ns[:, members, len(ALL_PARTS) :].mean(
                axis=1, keepdims=True
            )
    slowdown = case.slowdown(np.where(work.in_ring, work.levelled_to(totals_ns), sample.work_ns))
    ends = case.series.ranks[lightest], ring_ns[lightest], case.series.ranks[heaviest], ring_ns[heaviest]
    yield RingImbalance([], max(slowdown, 1.0), *ends, idle[lightest], steps[lightest])
