"""A router that sends more tokens to the experts of some ranks than to the rest."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Hashable, Iterator

import numpy as np

from rankprof.analysis.figures.experts import RoundTrip, layers_of
from rankprof.analysis.findings.candidate import Candidate, Words
from rankprof.analysis.findings.case import Case
from rankprof.analysis.findings.slow_rank import SlowRank
from rankprof.analysis.findings.spike import Spike
from rankprof.analysis.replay.work import MODEL
from rankprof.analysis.report import ExpertLayer
from rankprof.analysis.wording import time_text

_LEAST_RATIO = 1.05  # of a rank's tokens to the mean
_LEAST_RATIO_IF_UNTIMED = 1.5
_STANDARD_ERRORS, _NEARLY_ALL = 4, 0.9


@dataclasses.dataclass(frozen=True)
class ExpertImbalance(Candidate):
    worst: int
    worst_layer: ExpertLayer
    extra_ns: dict[int, float]  # by rank: the work that its tokens give it beyond a typical rank's
    most_extra_ns: dict[int, float]  # the same, in the iteration where it is most
    lost_ns: float
    iteration_ns: float
    fullest_tokens: float  # in that layer, on whichever rank has most in an iteration

    kind, generality, json_keys = "expert_imbalance", 1, ("layer",)

    @property
    def layer(self) -> str:
        return self.worst_layer.name

    def replaces(self, other: Candidate) -> bool:
        """A rank that has more tokens works longer and needs more memory, and its device is not to blame."""
        if isinstance(other, SlowRank):
            extra_ns = self.most_extra_ns if other.period or other.scattered else self.extra_ns
            is_explained = self.slowdown is None or extra_ns.get(other.worst, 0) > other.excess_ns / 2
            return other.part in MODEL and other.worst in self.extra_ns and is_explained
        if isinstance(other, Spike) and other.explains <= set(MODEL):
            is_theirs = self._covers(other) and self.most_extra_ns[self.worst] > other.pause_ns / 2
            return is_theirs and self.weight - 1 > (other.weight - 1) / 2
        if other.kind == "uneven_work":
            return self.weight - 1 > (other.weight - 1) / 2
        return other.kind == "memory_imbalance" and self._covers(other)

    def _covers(self, other: Candidate) -> bool:
        return set(other.ranks) <= set(self.ranks or self.extra_ns)

    def whole_ns(self, case: Case) -> float:
        return self.iteration_ns

    def words(self) -> Words:
        received, sent = self.worst_layer.received, self.worst_layer.sent[self.worst]
        others = np.median([count for rank, count in received.items() if rank != self.worst])
        evidence = [f"The other ranks wait {time_text(self.lost_ns)} per iteration for the busiest."] * bool(
            self.lost_ns
        )
        advice = "Add a load-balancing loss or a capacity limit to the router"
        if not self.ranks:
            mean = np.mean([*received.values()])
            return Words(
                f"The router loads the experts unevenly, and the fullest rank changes. In {self.layer[-80:]}, it gets "
                f"{self.fullest_tokens:,.0f} tokens per iteration, against a mean of {mean:,.0f}.",
                evidence,
                f"{advice}.",
            )
        return Words(
            f"The router overloads the experts of rank {self.worst}. In {self.layer[-80:]}, they get "
            f"{received[self.worst]:,.0f} tokens per iteration, against {others:,.0f} on its peers.",
            [*evidence, f"Rank {self.worst} itself sends {sent:,.0f} tokens in that layer."],
            f"{advice}, or move experts between ranks.",
        )


def _beyond_ns(trip: RoundTrip, position: int, tokens: float, work_ns: float) -> float:
    """How much longer a rank works than that, as far as its tokens can explain it."""
    own_ns = trip.work_ns[position]
    return max(
        0.0, float(np.nan_to_num(min(own_ns - work_ns, own_ns * (1 - tokens / max(trip.received[position], 1)))))
    )


def _keeps_its_lead(trips: list[RoundTrip], rank: int) -> bool:
    leads = np.array([each.received[each.ranks.index(rank)] - each.received.mean() for each in trips])
    return bool(leads.mean() > _STANDARD_ERRORS * leads.std() / np.sqrt(len(leads)))


def find(case: Case) -> Iterator[Candidate]:
    iterations = case.expert_trips
    lost_ns: dict[Hashable, float] = collections.defaultdict(float)  # by group
    extra_ns: dict[int, float] = collections.defaultdict(float)
    by_iteration_ns: dict[int, dict[int, float]] = collections.defaultdict(lambda: collections.defaultdict(float))
    surplus: dict[tuple[int, str], float] = collections.defaultdict(float)  # tokens, by rank and layer
    ratios = []
    for (number, share, _), trip in ((each, trip) for each in iterations for trip in each.trips if trip.received.any()):
        fullest = int(np.argmax(trip.received))
        ratios.append(trip.received[fullest] / trip.received.mean())
        lost_ns[trip.group] += _beyond_ns(trip, fullest, trip.received.mean(), trip.work_ns.mean()) * share
        for position in np.flatnonzero(trip.received > _LEAST_RATIO * trip.received.mean()).tolist():
            typical = int(np.argsort(trip.received)[(len(trip.ranks) - 1) // 2])
            beyond_ns = _beyond_ns(trip, position, trip.received[typical], trip.work_ns[typical])
            extra_ns[trip.ranks[position]] += beyond_ns * share
            by_iteration_ns[trip.ranks[position]][number] += beyond_ns
            if trip.layer is not None:
                surplus[trip.ranks[position], trip.layer] += (trip.received[position] - trip.received.mean()) * share
    is_timed = len(case.sample) > 0
    if not surplus or not (is_timed or np.mean(ratios) >= _LEAST_RATIO_IF_UNTIMED):
        return
    by_rank = collections.defaultdict[int, float](float)
    for (rank, _), tokens in surplus.items():
        by_rank[rank] += tokens
    worst, most = max(by_rank.items(), key=lambda pair: pair[1])
    name = max((key for key in surplus if key[0] == worst), key=surplus.__getitem__)[1]
    in_layer = [
        (each.share, trip) for each in iterations for trip in each.trips if trip.layer == name and worst in trip.ranks
    ]
    is_named = most > _NEARLY_ALL * sum(by_rank.values()) or _keeps_its_lead([trip for _, trip in in_layer], worst)
    saved_ns = max(lost_ns.values()) * is_timed
    sampled_ns = 0.0
    if is_timed:
        rows = case.series.numbers.searchsorted([each.number for each in iterations])
        sampled_ns = float(np.average(case.series.time_ns[rows], 0, [each.share for each in iterations]).max())
    yield ExpertImbalance(
        sorted(rank for rank, tokens in by_rank.items() if is_named and tokens >= most / 2),
        sampled_ns / max(sampled_ns - saved_ns, 1) if is_timed else None,
        worst,
        next(layer for layer in layers_of(iterations) if layer.name == name),
        dict(extra_ns),
        {rank: max(own.values()) for rank, own in by_iteration_ns.items()},
        saved_ns,
        sampled_ns,
        sum(share * trip.received.max() for share, trip in in_layer),
    )
