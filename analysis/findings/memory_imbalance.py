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
    contents,
    moment,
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
        sizes, peak = f"{size_text(self.peak_bytes)} against {size_text(self.peers_bytes)}", self.at_peak
        return Words(
            f"{subject(self.ranks, None, 'needs', 'need')} more memory than like ranks ({sizes})",
            [] if peak is None else [f"rank {self.worst}'s peak came {moment(peak)}: {contents(peak)}"],
            f"sharding what only rank {self.worst} holds, or evening out its batches",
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
