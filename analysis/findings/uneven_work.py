"""Batches that differ in size, so that a different rank is late each time."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rankprof.analysis.arrays import Array, correlation
from rankprof.analysis.findings.case import LEAST_SLOWDOWN, Case, Finding
from rankprof.analysis.replay.tracks import RING_KINDS
from rankprof.analysis.replay.work import MODEL, numbers_of
from rankprof.schema import BACKWARD, FORWARD

_WITH_TOKENS = 0.7
# A hiccup slows a forward or a backward. A long sequence slows both.
_WITH_EACH_OTHER = 0.85


class UnevenWork(NamedTuple):
    busiest_ns: float  # the means, over the iterations, of the most and the mean work among like ranks
    mean_ns: float
    follows: str  # `tokens`, or `backward` if only forward and backward are seen to go together
    correlation: float


def find(case: Case) -> Iterator[Finding]:
    work, stages = case.work, case.sample.stages
    if work is None:
        return
    model = numbers_of(MODEL)
    total_ns = work.own_ns[:, :, model].sum(axis=2)
    tokens = case.series.column("tokens")[case.sample.rows]
    counted = ~np.isnan(tokens).any(axis=0)
    follows, strength = "tokens", 0.0
    if counted.any():
        strength = correlation(*(_varying(each[:, counted], stages[counted]) for each in (total_ns, tokens)))
    if strength < _WITH_TOKENS:
        halves = ((FORWARD, RING_KINDS["fwd"]), (BACKWARD, RING_KINDS["bwd"]))
        varying = (_varying(work.own_ns[:, :, numbers_of(half)].sum(axis=2), stages) for half in halves)
        follows, strength = BACKWARD, correlation(*varying)
        if strength < _WITH_EACH_OTHER:
            return
    # Each rank keeps its own pace against its stage, which is other findings' business.
    totals_ns, busiest_ns = work.own_ns.copy(), np.zeros(len(total_ns))
    for stage in np.unique(stages):
        members = np.flatnonzero(stages == stage)
        own_ns = work.own_ns[:, members][:, :, model]
        level_ns = np.broadcast_to(own_ns.mean(axis=1, keepdims=True), own_ns.shape).copy()
        kept = np.isin(members, case.slow_ranks)
        pace = own_ns.mean(axis=0) / np.maximum(level_ns.mean(axis=0), 1)
        level_ns *= pace if kept.any() else 1
        totals_ns[np.ix_(np.arange(len(own_ns)), members, np.array(model))] = level_ns
        busiest_ns += total_ns[:, members].max(axis=1) * len(members) / len(stages)
    levelled_ns = np.where(work.in_ring, work.scaled_to(totals_ns), work.levelled_to(totals_ns))
    if (slowdown := case.slowdown(levelled_ns)) >= LEAST_SLOWDOWN:
        evidence = UnevenWork(float(busiest_ns.mean()), float(total_ns.mean()), follows, strength)
        yield Finding("uneven_work", [], slowdown, evidence)


def _varying(values: Array, stages: Array) -> Array:
    """What is left without each rank's own level, and without what its whole stage does at once."""
    rest: Array = values - values.mean(axis=0)
    for stage in np.unique(stages):
        if np.sum(stages == stage) > 1:
            rest[:, stages == stage] -= rest[:, stages == stage].mean(axis=1, keepdims=True)
    return rest
