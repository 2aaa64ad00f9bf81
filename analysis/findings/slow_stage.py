"""A pipeline stage that has more work than the others."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rankprof.analysis.arrays import lower_median
from rankprof.analysis.findings.case import LEAST_SLOWDOWN, Case, Finding
from rankprof.analysis.replay.work import MODEL, numbers_of


class SlowStage(NamedTuple):
    stage: int
    work_ns: float
    others_ns: float
    slowdown_if_shared: float  # with the same work shared evenly between the stages
    also: list[int]  # stages that are nearly as heavy, and count in the slowdown


def find(case: Case) -> Iterator[Finding]:
    work, stages, model = case.work, case.sample.stages, numbers_of(MODEL)
    if work is None or not stages.any():
        return
    names, stage_of = np.unique(stages, return_inverse=True)
    by_iteration = work.own_ns[:, :, model].sum(axis=2)
    # A slow rank is not its stage's fault.
    healthy = np.where(np.isin(np.arange(len(stages)), case.slow_ranks), np.nan, by_iteration)
    loads = np.array([np.nanmedian(np.median(healthy[:, stage_of == each], axis=0)) for each in range(len(names))])
    typical_ns, worst = float(lower_median(loads, axis=0)), int(np.argmax(loads))
    heavy = loads - typical_ns > (loads[worst] - typical_ns) / 2
    lead_ns = np.median(by_iteration[:, stage_of == worst], axis=1) - typical_ns
    if not typical_ns or loads[worst] < LEAST_SLOWDOWN * typical_ns or np.mean(lead_ns > 0) < 0.8:
        return

    def slowdown(factors: np.ndarray) -> float:
        totals_ns = work.own_ns.copy()
        totals_ns[:, :, model] *= factors[stage_of][None, :, None]
        return case.slowdown(work.scaled_to(totals_ns))

    without = slowdown(np.where(heavy, typical_ns / np.maximum(loads, 1), 1))
    if without >= LEAST_SLOWDOWN:
        also = [int(name) for name in names[heavy] if name != names[worst]]
        shared = slowdown(loads.mean() / np.maximum(loads, 1))
        evidence = SlowStage(int(names[worst]), float(loads[worst]), typical_ns, shared, also)
        yield Finding("slow_stage", case.ranks_at(np.flatnonzero(stage_of == worst)), without, evidence)
