"""Ranks that need far more memory than the ranks like them."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

import numpy as np

from rankprof.analysis.arrays import lower_median
from rankprof.analysis.findings.candidate import MEMORY, Candidate, Words
from rankprof.analysis.findings.case import Case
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


def find(case: Case) -> Iterator[Candidate]:
    records, stages = case.everyone.records, case.stages_of(case.everyone)
    peaks, peers = np.array([each.peak_bytes for each in records], float), np.empty(len(records))
    for stage in np.unique(stages):
        peers[stages == stage] = lower_median(peaks[stages == stage], axis=0)
    positions = np.flatnonzero(peaks > np.maximum(_LEAST_RATIO * peers, peers + _LEAST_BYTES))
    if len(positions) and len(case.everyone) >= FEWEST_ITERATIONS:
        worst, named = int(positions[np.argmax((peaks - peers)[positions])]), [records[each].rank for each in positions]
        yield MemoryImbalance(
            named, None, records[worst].rank, peaks[worst], peers[worst], records[worst].snapshot("peak")
        )
