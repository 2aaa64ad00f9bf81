"""Chooses among the finders' candidates, so that one cause gives one finding and no blame rests on a guess."""

from __future__ import annotations

import dataclasses
import math

import numpy as np

from rankprof.analysis.findings.candidate import LEAST_SLOWDOWN, Candidate, Doubt
from rankprof.analysis.findings.case import Case
from rankprof.analysis.replay.work import MODEL
from rankprof.analysis.wording import listed, ranks, time_text
from rankprof.schema import GRAPH, SEND


def resolve(case: Case, candidates: list[Candidate]) -> tuple[list[Candidate], list[Doubt]]:
    """Gives those that stand, worst first, and what is left in doubt."""
    doubts = []
    if case.replay is not None and case.work is None:
        cause = "ranks may be waiting for work outside iterations, or for transfers that rankprof cannot see"
        doubts.append(Doubt(f"the replay is off by {case.replay.error:+.0%}, so work was not judged; {cause}"))
    kept = _worst_first(_unless_waiting(case, _without_overlaps(_without_echoes(candidates)), doubts))
    if unheard := case.series.run.unheard_in(case.series.phase):
        kept = _with_ranks_missing(case, kept, unheard, doubts)
    return kept, doubts


def _unless_waiting(case: Case, candidates: list[Candidate], doubts: list[Doubt]) -> list[Candidate]:
    """Where communication hides inside kernels or graphs, a rank that waits there looks like one that works."""
    fused = sorted({name for record in case.series.run.records for name in record.texts("fused_communication")})
    kept = []
    for each in candidates:
        hiding = each.explains.intersection(MODEL if fused else [GRAPH])
        if hiding and each.ranks and each.generality == 0:
            inside = f"the kernels of {listed(fused)}" if fused else "replayed graphs"
            differ = f"ranks differ in their time in {' and '.join(sorted(hiding))}"
            doubts.append(Doubt(f"{differ}, but that may be waiting, since communication hides inside {inside}"))
        else:
            kept.append(each)
    return kept


def _without_echoes(candidates: list[Candidate]) -> list[Candidate]:
    """One that costs too little for a finding of its own stands if it takes the place of another."""
    kept = (each for each in candidates if not any(other.replaces(each) for other in candidates))
    return [
        each
        for each in kept
        if each.slowdown is None or each.slowdown >= each.least_slowdown or any(map(each.replaces, candidates))
    ]


def _without_overlaps(candidates: list[Candidate]) -> list[Candidate]:
    kept: list[Candidate] = []
    for each in sorted(candidates, key=lambda each: each.generality):
        narrower = [other for other in kept if other.generality < each.generality and _overlap(each, other)]
        if not narrower:
            kept.append(each)
        elif each.slowdown is None:
            kept += [each] * bool(set(each.ranks).difference(*(other.ranks for other in narrower)))
        elif (rest := max(1, each.slowdown / math.prod(other.weight for other in narrower))) >= each.least_slowdown:
            kept.append(dataclasses.replace(each, slowdown=rest))
    return kept


def _overlap(first: Candidate, second: Candidate) -> bool:
    same_ranks = not first.ranks or not second.ranks or not set(first.ranks).isdisjoint(second.ranks)
    return same_ranks and not first.explains.isdisjoint(second.explains)


def _worst_first(candidates: list[Candidate]) -> list[Candidate]:
    def place(each: Candidate) -> tuple[float, int]:
        effects = [other.weight for other in candidates if each.may_cause(other)]
        return -max([each.weight, *effects]), -len(effects)

    return sorted(candidates, key=place)


def _with_ranks_missing(
    case: Case, candidates: list[Candidate], unheard: list[int], doubts: list[Doubt]
) -> list[Candidate]:
    """A missing rank may be slower than any other. So a cause stands only if it costs more than the waiting for that
    rank, and its gain is not known.
    """
    text, waiting = f"there is no record of {ranks(unheard)}, where the cause may lie", 1.0
    if case.work is not None and case.lacks_ends:
        sample = case.sample
        waiting = case.slowdown(wire_ns=np.where([each.with_missing for each in sample.transfers], 0, sample.wire_ns))
        # Stages are told from an unbroken chain of sends. Without them, no two ranks are known to be alike.
        if not (sample.stages.any() or sample.ring_places) and any(each.name == SEND for each in sample.transfers):
            candidates = [each for each in candidates if not each.is_replayed or each.explains.isdisjoint(MODEL)]
    if waiting >= LEAST_SLOWDOWN:
        lost_ns = case.measured_ns * (1 - 1 / waiting)
        text += f": the others spend {time_text(lost_ns)} of each iteration in operations with what is missing"
    standing = [each for each in candidates if not each.is_replayed or each.weight > waiting]
    if not standing or waiting >= LEAST_SLOWDOWN:
        doubts.insert(0, Doubt(text))
    return [
        dataclasses.replace(each, slowdown=None) if each.is_replayed and case.lacks_ends else each for each in standing
    ]
