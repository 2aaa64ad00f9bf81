"""Chooses among the finders' candidates, so that one cause gives one finding and no blame rests on a guess."""

from __future__ import annotations

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from rankprof.analysis.findings.candidate import LEAST_SLOWDOWN, Candidate, Doubt
from rankprof.analysis.findings.case import Case
from rankprof.analysis.findings.prefetching import most_that_workers_allow
from rankprof.analysis.replay.work import MODEL
from rankprof.analysis.wording import listed, ranks, time_text
from rankprof.schema import DATA, GRAPH, SEND

_PLAINLY_MORE = 1.03
_ONE_QUEUE = "in the device's one work queue"


class Cause(NamedTuple):
    candidate: Candidate
    is_a_rest: bool = False  # what narrower causes explain has been taken out of its slowdown
    with_more_workers: float | None = None  # its slowdown, if a DataLoader's workers would not limit the gain


def resolve(case: Case, candidates: list[Candidate]) -> tuple[list[Cause], list[Doubt]]:
    """Gives those that stand, worst first, and what is left in doubt."""
    doubts = []
    if case.replay is not None and case.work is None:
        doubts.append(
            Doubt(
                f"The recorded work and transfers do not add up to the iteration time (the replay is off by "
                f"{case.replay.error:+.0%}), so the ranks were not compared. They may be waiting for work outside "
                "iterations, or for transfers that rankprof cannot see."
            )
        )
    kept = _unless_waiting(case, _without_overlaps(case, _without_echoes(candidates)), doubts)
    kept = _worst_first([_at_the_workers_pace(case, each) for each in kept])
    if unheard := case.series.run.unheard_in(case.series.phase):
        kept = _with_ranks_missing(case, kept, unheard, doubts)
    return kept, doubts


def _unless_waiting(case: Case, causes: list[Cause], doubts: list[Doubt]) -> list[Cause]:
    """Where communication hides inside kernels or graphs, a rank that waits there looks like one that works."""
    fused, is_hidden = case.series.run.fused_communication, case.series.run.hides_waiting
    inside = (
        f"inside the kernels of {listed(fused)}" if fused else _ONE_QUEUE if is_hidden else "inside replayed graphs"
    )
    kept = []
    for cause in causes:
        each = cause.candidate
        hiding = each.explains.intersection(MODEL if is_hidden else [GRAPH])
        if hiding and each.ranks and each.generality == 0:
            differ = f"The ranks differ in their time in {' and '.join(sorted(hiding))}."
            doubts.append(Doubt(f"{differ} That may be waiting, since communication hides {inside}."))
        elif each.kind == "slow_rank" and len(each.ranks) == len(case.everyone.ranks):
            doubts.append(
                Doubt("Each rank is slower than its peers in some part, so some of that may be unseen waiting.")
            )
        else:
            kept.append(cause)
    return kept


def _without_echoes(candidates: list[Candidate]) -> list[Candidate]:
    """One that costs too little for a finding of its own stands if it takes the place of another."""
    kept = (each for each in candidates if not any(other.replaces(each) for other in candidates))
    return [
        each
        for each in kept
        if each.slowdown is None or each.slowdown >= each.least_slowdown or any(map(each.replaces, candidates))
    ]


def _without_overlaps(case: Case, candidates: list[Candidate]) -> list[Cause]:
    kept: list[Cause] = []
    for each in sorted(candidates, key=lambda each: each.generality):
        narrower = [other for other, *_ in kept if other.generality < each.generality and _overlap(each, other)]
        # A slowdown that began late ranks by how bad it has become, but explains only what it has cost so far.
        explained = sum(1 - 1 / min(other.weight, other.slowdown or math.inf) for other in narrower)  # a share
        if not narrower:
            kept.append(Cause(each))
        elif each.slowdown is None:
            kept += [Cause(each)] * bool(set(each.ranks).difference(*(other.ranks for other in narrower)))
        elif (1 - explained) * each.slowdown >= each.least_slowdown:  # it would still stand once those were fixed
            slowdown = 1 / (1 / each.slowdown + explained)
            rest = each.apart_from(case, {other.words().location for other in narrower})
            if 1 - 1 / rest.weight < (1 - 1 / slowdown) / 2:  # their lines hold most of the rest too
                rest = each
            kept.append(Cause(dataclasses.replace(rest, slowdown=slowdown), True))
    return kept


def _overlap(first: Candidate, second: Candidate) -> bool:
    same_ranks = not first.ranks or not second.ranks or not set(first.ranks).isdisjoint(second.ranks)
    return first.yields_to_narrower and same_ranks and not first.explains.isdisjoint(second.explains)


def _at_the_workers_pace(case: Case, cause: Cause) -> Cause:
    """No fix but a loader's makes the job faster than its DataLoaders' workers can feed it."""
    each = cause.candidate
    if each.slowdown is None or DATA in each.explains:
        return cause
    if not 1 < (most := most_that_workers_allow(case, each.whole_ns(case))) < each.slowdown / _PLAINLY_MORE:
        return cause
    return Cause(dataclasses.replace(each, slowdown=most), cause.is_a_rest, each.slowdown)


def _worst_first(causes: list[Cause]) -> list[Cause]:
    def place(cause: Cause) -> tuple[float, int, float]:
        effects = [other.weight for other, *_ in causes if cause.candidate.may_cause(other)]
        return -max([cause.candidate.weight, *effects]), -len(effects), -(cause.with_more_workers or 0)

    return sorted(causes, key=place)


def _with_ranks_missing(case: Case, causes: list[Cause], unheard: list[int], doubts: list[Doubt]) -> list[Cause]:
    """A missing rank may be slower than any other. So a cause stands only if it costs more than the waiting for that
    rank, and its gain is not known.
    """
    text, waiting = f"There is no record of {ranks(unheard)}, where the cause may lie.", 1.0
    if case.work is not None and case.lacks_ends:
        sample = case.sample
        waiting = case.slowdown(wire_ns=np.where([each.with_missing for each in sample.transfers], 0, sample.wire_ns))
        # Stages are told from an unbroken chain of sends. Without them, no two ranks are known to be alike.
        if not (sample.stages.any() or sample.ring_places) and any(each.name == SEND for each in sample.transfers):
            causes = [
                each for each in causes if not each.candidate.is_replayed or each.candidate.explains.isdisjoint(MODEL)
            ]
    if waiting >= LEAST_SLOWDOWN:
        lost_ns = case.saved_by_ns(waiting)
        text += f" The others spend {time_text(lost_ns)} of each iteration communicating with {ranks(unheard)}."
    standing = [each for each in causes if not each.candidate.is_replayed or each.candidate.weight > waiting]
    if not standing or waiting >= LEAST_SLOWDOWN:
        doubts.insert(0, Doubt(text))
    return [
        Cause(dataclasses.replace(each.candidate, slowdown=None))
        if each.candidate.is_replayed and case.lacks_ends
        else each
        for each in standing
    ]
