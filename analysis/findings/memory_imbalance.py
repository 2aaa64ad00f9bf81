"""Ranks that need far more memory than the ranks like them."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

import numpy as np

from rankprof.analysis.arrays import Array
from rankprof.analysis.findings.candidate import MEMORY, Candidate, Words
from rankprof.analysis.findings.case import Case
from rankprof.analysis.replay.work import MODEL, typical_by_class
from rankprof.analysis.report import FEWEST_ITERATIONS
from rankprof.analysis.wording import (
    memory_sentences,
    moment,
    sentence,
    size_text,
    subject,
)
from rankprof.schema import MemorySnapshot

_LEAST_RATIO = 1.2
_LEAST_RISE = 0.1  # of a peak
_LEAST_BYTES = 32 << 20


@dataclasses.dataclass(frozen=True)
class MemoryImbalance(Candidate):
    worst: int
    peak_bytes: float
    peers_bytes: float
    at_peak: MemorySnapshot | None

    kind, generality, is_replayed = "memory_imbalance", 3, False

    @property
    def explains(self) -> set[str]:
        return {MEMORY}

    def words(self) -> Words:
        who, more_bytes = (
            subject(self.ranks, None, "needs more memory than its", "need more memory than their"),
            self.peak_bytes - self.peers_bytes,
        )
        share = f", or {more_bytes / self.peers_bytes:.0%}," if self.peers_bytes else ""
        evidence = []
        if (peak := self.at_peak) is not None:
            evidence = [" ".join([f"Rank {self.worst} reached its peak {moment(peak)}.", *memory_sentences(peak)])]
        return Words(
            sentence(f"{who} peers ({size_text(self.peak_bytes)} against {size_text(self.peers_bytes)})"),
            evidence,
            f"Shard what only rank {self.worst} holds, or even out its batches.",
            other_cost=f"Rank {self.worst}'s peak is {size_text(more_bytes)}{share} above theirs.",
        )


def _had_the_largest_batch(case: Case, stages: Array, more_bytes: Array) -> Array:
    """By rank. Where a larger batch raises a peak now and then on several ranks, chance decides whose is highest."""
    series = case.everyone
    firsts = np.array([table["peak_bytes"][0] for table in series.tables])
    peaks, held = series.column("peak_bytes"), series.column("allocated_bytes")
    rises = peaks[-1] - peaks[0] - np.maximum(held[-1] - held[0], 0) > _LEAST_RISE * peaks[0]
    with_firsts = np.vstack([firsts, peaks])
    was_always_ahead = (with_firsts > _LEAST_RATIO * typical_by_class(with_firsts, stages)).all(axis=0)
    holds_more = (held - typical_by_class(held, stages)).max(axis=0) > more_bytes / 2
    moments = (record.snapshot("peak") for record in series.records)
    in_the_model = [each is not None and each.phase == series.phase and each.part in MODEL for each in moments]
    by_chance: Array = (rises.sum() > 1) & np.array(in_the_model) & ~was_always_ahead & ~holds_more
    return by_chance


def find(case: Case) -> Iterator[Candidate]:
    records, stages = case.everyone.records, case.stages_of(case.everyone)
    peaks = np.array([each.peak_bytes for each in records], float)
    peers = typical_by_class(peaks[None], stages)[0]
    needs_more = peaks > np.maximum(_LEAST_RATIO * peers, peers + _LEAST_BYTES)
    if not needs_more.any() or len(case.everyone) < FEWEST_ITERATIONS:
        return
    if len(positions := np.flatnonzero(needs_more & ~_had_the_largest_batch(case, stages, peaks - peers))):
        worst, named = int(positions[np.argmax((peaks - peers)[positions])]), [records[each].rank for each in positions]
        yield MemoryImbalance(
            named, None, records[worst].rank, peaks[worst], peers[worst], records[worst].snapshot("peak")
        )
