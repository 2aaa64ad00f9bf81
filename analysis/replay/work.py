"""Each rank's work beside that of the ranks like it. Stages and causal ring positions differ by design."""

from __future__ import annotations

import collections
from typing import NamedTuple

import numpy as np

from rankprof.analysis.arrays import Array, lower_median
from rankprof.analysis.figures.host_time import HostTime
from rankprof.analysis.replay.hidden_idle import hidden_idle
from rankprof.analysis.replay.sample import KINDS, Pieces, Sample
from rankprof.analysis.replay.tracks import RING_KINDS
from rankprof.analysis.runs.series import Series
from rankprof.schema import (
    ALL_PARTS,
    BACKWARD,
    CHECKPOINT,
    DECODE,
    DENOISING,
    FORWARD,
    GC,
    GENERATION,
    GRAPH,
    NO_GRAD,
    PREFILL,
    RECOMPUTE,
)

# Work that grows with the batch.
MODEL = (FORWARD, NO_GRAD, PREFILL, DENOISING, BACKWARD, RECOMPUTE, GRAPH, *RING_KINDS.values())
# Work that grows with the length of the answers.
GENERATING = (GENERATION, DECODE)
# Work that comes now and then, and that the spikes account for.
OCCASIONAL = (GC, CHECKPOINT)
_PLAIN_SHARE = 0.05  # of an iteration
_IDLE_SHARE = 0.25  # of the rank's longest step
_FIRST, _LATER, _IDLE = range(3)


def numbers_of(kinds: tuple[str, ...]) -> list[int]:
    return [KINDS.index(kind) for kind in kinds]


class Comparison(NamedTuple):
    """By iteration, rank and kind."""

    numbers: Array  # of the iterations
    time_ns: Array  # of the iterations
    own_ns: Array
    typical_ns: Array


def _by_part(by_kind: Array) -> Array:
    by_part = by_kind[:, :, : len(ALL_PARTS)].copy()
    by_part[:, :, numbers_of((FORWARD, BACKWARD))] += by_kind[:, :, len(ALL_PARTS) :]
    return by_part


def typical_by_class(values: Array, classes: Array) -> Array:
    """The median of each rank's class, such as its stage. The ranks are the second axis."""
    typical = np.empty_like(values)
    for each in np.unique(classes):
        typical[:, classes == each] = lower_median(values[:, classes == each], axis=1)[:, None]
    return typical


def _for_own_steps(typical_ns: Array, own_ns: Array, steps: Array, stages: Array) -> Array:
    """A rank that generates a longer answer is compared with its peers' time for as many tokens."""
    if np.isnan(steps).all():
        return typical_ns
    for part, counts in ((GENERATION, np.fmax(steps, 1)), (DECODE, np.fmax(steps - 1, 1))):  # prefill makes one token
        kind = KINDS.index(part)
        scaled_ns = typical_by_class(own_ns[:, :, kind] / counts, stages) * counts
        # Some of the time does not grow with the tokens, so a shorter answer may take up to as long as a typical one.
        most_ns = np.maximum(scaled_ns, -typical_by_class(-own_ns[:, :, kind], stages))
        is_shorter = counts < -typical_by_class(-counts, stages)
        typical_ns[:, :, kind] = np.where(is_shorter, np.clip(own_ns[:, :, kind], scaled_ns, most_ns), scaled_ns)
    return typical_ns


def compare_summaries(series: Series, stages: Array, parts: list[str]) -> Comparison:
    """For iterations without detail. It can use only parts in which no rank waits."""
    own_ns = np.zeros((*series.time_ns.shape, len(KINDS)))
    for part in parts:
        own_ns[:, :, KINDS.index(part)] = np.nan_to_num(series.part_ns(part))
    typical_ns = _for_own_steps(typical_by_class(own_ns, stages), own_ns, series.column("steps"), stages)
    return Comparison(series.numbers, series.slowest_ns, own_ns, typical_ns)


class Work:
    def __init__(self, sample: Sample, hosts: dict[int, HostTime]) -> None:
        self.sample = sample
        self._shape = len(sample), len(sample.series.records), len(KINDS)
        self.cell: Array = (sample.iteration * self._shape[1] + sample.rank) * len(KINDS) + sample.kind
        self.in_ring: Array = sample.kind >= len(ALL_PARTS)
        self.own_ns = self.total(sample.work_ns)
        self.hidden = hidden_idle(sample, _by_part(self.own_ns), hosts)
        # What ranks are compared by. It includes the waiting that their own hosts would have turned into idle time.
        self.paced_ns = self.own_ns + np.pad(self.hidden.ns, ((0, 0), (0, 0), (0, len(RING_KINDS))))
        self.idle = self._idle_steps()
        self.graded = self._graded()
        self.typical_ns = self._typical_totals()
        self.paced_ns = self._where_trusted(self.paced_ns)

    def _where_trusted(self, paced_ns: Array) -> Array:
        """An estimate makes a rank stand out only along with one that does by its device's own times."""
        seen_ns, estimated_ns = (np.median(each - self.typical_ns, axis=0) for each in (self.own_ns, paced_ns))
        is_plain = seen_ns.max(axis=0) > _PLAIN_SHARE * self.sample.time_ns.mean()
        joins = is_plain & (estimated_ns > seen_ns.max(axis=0) / 2)
        return np.where(joins, paced_ns, np.clip(self.typical_ns, self.own_ns, paced_ns))

    def total(self, by_activity: Array) -> Array:
        return np.bincount(self.cell, by_activity, int(np.prod(self._shape))).astype(float).reshape(self._shape)

    def of_activity(self, by_cell: Array) -> Array:
        picked: Array = np.broadcast_to(by_cell, self._shape).reshape(-1)[self.cell]
        return picked

    @property
    def comparison(self) -> Comparison:
        return Comparison(
            np.array(self.sample.numbers), self.sample.time_ns.max(axis=1), self.paced_ns, self.typical_ns
        )

    def _idle_steps(self) -> Array:
        """Which activities are ring steps in which their rank has no block to compute."""
        sample, ring = self.sample, self.in_ring
        idle = np.zeros(len(ring), bool)
        if ring.any():
            shape = self._shape[1], len(RING_KINDS), int(sample.step.max()) + 1
            place = np.ravel_multi_index(
                (sample.rank[ring], sample.kind[ring] - len(ALL_PARTS), sample.step[ring]), shape
            )
            size = int(np.prod(shape))
            means = (
                np.bincount(place, sample.work_ns[ring], size) / np.maximum(np.bincount(place, None, size), 1)
            ).reshape(shape)
            idle[ring] = (means < _IDLE_SHARE * means.max(axis=2, keepdims=True)).reshape(-1)[place]
        return idle

    def _graded(self) -> bool:
        """Whether ring work rises at every position, as it does where a causal mask shortens blocks."""
        work_ns = self.own_ns[:, :, len(ALL_PARTS) :].sum(axis=(0, 2))
        rings = collections.defaultdict(list)
        for rank, (ring, position) in self.sample.ring_places.items():
            rings[ring].append((position, work_ns[rank]))
        ordered = [np.array([ns for _, ns in sorted(members)]) for members in rings.values()]
        rising = [len(each) > 2 and np.diff(each).min() > 0.3 * each.mean() / len(each) for each in ordered]
        return not self.idle.any() and bool(rising) and all(rising)

    def _typical_totals(self) -> Array:
        """A ring step is compared with its peers' steps that are as early and as busy."""
        sample, classes = self.sample, self.sample.stages
        steps = sample.series.column("steps")[sample.rows]
        typical_ns = _for_own_steps(typical_by_class(self.paced_ns, classes), self.paced_ns, steps, classes)
        typical_ns[:, :, len(ALL_PARTS) :] = 0
        if self.graded:
            positions = np.array([sample.ring_places.get(rank, (None, 0))[1] for rank in range(len(classes))])
            classes = classes * (positions.max() + 1) + positions
        sort = np.where(self.idle, _IDLE, np.where(sample.step == 0, _FIRST, _LATER))
        for each in np.unique(sort[self.in_ring]):
            chosen = self.in_ring & (sort == each)
            counts = self.total(chosen)
            step_ns = self.total(sample.work_ns * chosen) / np.where(counts, counts, np.nan)
            typical_ns += np.nan_to_num(typical_by_class(step_ns, classes)) * counts
        return self._by_first_steps(typical_ns) if self.graded or self.idle.any() else typical_ns

    def _by_first_steps(self, typical_ns: Array) -> Array:
        """In a causal ring, a late rank's later steps run while its peers idle, so the two are not alike. Short of
        taking twice as long, it counts as slow only as far as its first step keeps being, where all do the same.
        """
        first_ns = self.total(self.sample.work_ns * (self.in_ring & (self.sample.step == 0)))
        pace = np.maximum(first_ns / np.maximum(typical_by_class(first_ns, self.sample.stages), 1), 1)
        pace = np.where((pace > 1.03).mean(axis=0) >= 0.8, pace, 1)
        is_excused = (first_ns > 0) & (self.own_ns < 2 * typical_ns)
        return np.where(is_excused, np.maximum(typical_ns, self.own_ns / pace), typical_ns)

    def backward_passes(self, stage: int) -> float:
        """How many stretches of backward a rank of that stage has in a typical iteration."""
        counts = self.total(self.sample.kind == KINDS.index(BACKWARD)).sum(axis=2)
        return float(np.median(counts[:, self.sample.stages == stage]))

    def scaled_to(self, totals_ns: Array) -> Array:
        """The activities' lengths, such that they add up to these."""
        scaled: Array = self.sample.work_ns * self.of_activity(totals_ns / np.maximum(self.own_ns, 1))
        return scaled

    def cuts_to(self, totals_ns: Array, slow: list[int]) -> Array:
        """What to take off each piece of those ranks, so that their work is no more than these totals.

        It comes off the pieces that are longer than their peers', since only that shortens the peers' wait.
        """
        pieces = self.sample.pieces()
        cell, extra_ns = self.cell[pieces.activity], pieces.ns * self._extra_shares(pieces, slow)
        own_ns, all_extra_ns = self.own_ns.reshape(-1)[cell], np.bincount(cell, extra_ns)[cell]
        lost_ns = np.maximum(self.own_ns - totals_ns, 0).reshape(-1)[cell]
        evenly = np.maximum(lost_ns - all_extra_ns, 0) / np.maximum(own_ns - all_extra_ns, 1)
        cut_ns: Array = (
            extra_ns * np.minimum(lost_ns / np.maximum(all_extra_ns, 1), 1) + (pieces.ns - extra_ns) * evenly
        )
        return cut_ns

    def _extra_shares(self, pieces: Pieces, slow: list[int]) -> Array:
        """How much of each piece is beyond the mean of its stage's other ranks, between the same two transfers.

        It is zero where there is nothing to compare: in a ring's steps, and if the rank issues more or fewer transfers.
        """
        sample = self.sample
        iteration, rank, kind = (each[pieces.activity] for each in (sample.iteration, sample.rank, sample.kind))
        is_peer, stage = ~np.isin(np.arange(len(sample.stages)), slow), sample.stages[rank]
        moment = (pieces.issued * len(sample) + iteration) * len(KINDS) + kind
        of_rank, of_stage = (np.unique(moment * len(is_peer) + each, return_inverse=True)[1] for each in (rank, stage))
        own_ns, peers = np.bincount(of_rank, pieces.ns)[of_rank], np.bincount(sample.stages, is_peer)[stage]
        peers_ns = np.bincount(of_stage, pieces.ns * is_peer[rank])[of_stage] / np.maximum(peers, 1)
        issued = np.zeros(self._shape[:2])
        np.maximum.at(issued, (iteration, rank), pieces.issued)
        is_alike = (issued == typical_by_class(issued, sample.stages))[iteration, rank] & ~self.in_ring[pieces.activity]
        return np.where(is_alike, np.maximum(own_ns - peers_ns, 0) / np.maximum(own_ns, 1), 0)

    def levelled_to(self, totals_ns: Array) -> Array:
        """The same, with a rank's microbatches, or its ring steps, all of one length. A loss's call stays short."""
        sample, scaled = self.sample, self.scaled_to(totals_ns)
        longest = np.zeros(totals_ns.size)
        np.maximum.at(longest, self.cell, sample.work_ns)
        alike = self.in_ring | (np.isin(sample.kind, numbers_of(MODEL)) & (sample.work_ns >= longest[self.cell] / 10))
        level = (totals_ns - self.total(scaled * ~alike)) / np.maximum(self.total(alike), 1)
        return np.where(alike, self.of_activity(level), scaled)

    def all_typical(self) -> Array:
        """Each kind of work has its mean length over all ranks and iterations."""
        weights = np.array(self.sample.weights)
        having = weights @ (self.own_ns > 0).sum(axis=1)
        having[numbers_of(OCCASIONAL)] = weights.sum() * self._shape[1]
        means_ns = weights @ self.paced_ns.sum(axis=1) / np.maximum(having, 1)
        return self.levelled_to(np.broadcast_to(means_ns, self._shape))
