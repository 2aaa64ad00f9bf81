"""An allocator that keeps running out of room, so that it must wait for the device, empty its cache and try again."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

import numpy as np

from rankprof.analysis.findings.candidate import MEAN_COST, Candidate, Words
from rankprof.analysis.findings.case import Case
from rankprof.analysis.report import FEWEST_ITERATIONS
from rankprof.analysis.wording import memory_sentences, moment, subject
from rankprof.schema import RETRIED, MemorySnapshot

_LEAST_SHARE = 0.05  # of the iterations


@dataclasses.dataclass(frozen=True)
class AllocatorRetries(Candidate):
    worst: int
    count: int | None  # on that rank, in the whole run
    iterations: int
    of_iterations: int
    at_peak: MemorySnapshot | None

    # The job is close to running out of memory, so this is named however little time it costs.
    kind, generality, least_slowdown, is_replayed, json_keys = "allocator_retries", 1, 1, False, ("count",)

    @property
    def weight(self) -> float:
        return max(self.slowdown or 1, 1.1)

    def may_cause(self, other: Candidate) -> bool:
        return other.kind in ("host_bound", "device_sync", "spike") or other.ranks == self.ranks

    def words(self) -> Words:
        evidence = [] if self.count is None else [f"Rank {self.worst}'s allocator retried {self.count:,} times in all."]
        if self.at_peak is not None:
            peak = f"Rank {self.worst} reached its peak memory {moment(self.at_peak)}."
            evidence.append(" ".join([peak, *memory_sentences(self.at_peak)]))
        return Words(
            f"Memory is nearly full on {subject(self.ranks, None)}. The allocator had to empty its cache and try again "
            f"in {self.iterations} of {self.of_iterations} iterations.",
            evidence,
            "Set expandable_segments:True in the allocator's settings, or use less memory.",
            MEAN_COST,
        )


def find(case: Case) -> Iterator[Candidate]:
    series = case.everyone
    retried = series.column("flags").astype(int) & RETRIED != 0
    rows = retried.any(axis=1)
    if rows.sum() < max(FEWEST_ITERATIONS, _LEAST_SHARE * len(series)):
        return
    # The cost shows only beside iterations that had no retry and as many tokens.
    slowdown, tokens = None, np.nan_to_num(series.column("tokens")).sum(axis=1)
    if (~rows).sum() >= FEWEST_ITERATIONS and tokens[rows].mean() <= 1.02 * tokens[~rows].mean():
        more_ns = series.slowest_ns[rows].mean() - series.slowest_ns[~rows].mean()
        slowdown = case.slowdown_by(max(0, float(more_ns * rows.mean())))
    worst = series.records[int(np.argmax(retried.sum(axis=0)))]
    named = [series.ranks[position] for position in np.flatnonzero(retried.any(axis=0))]
    counts = worst.fact("allocator_retries", int), int(rows.sum()), len(series)
    yield AllocatorRetries(named, slowdown, worst.rank, *counts, worst.snapshot("peak"))
