"""Memory that keeps growing."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from rankprof.analysis.figures.totals import Growth, growth_of
from rankprof.analysis.findings.candidate import MEMORY, Candidate, Words
from rankprof.analysis.findings.case import Case
from rankprof.analysis.findings.slow_rank import SlowRank
from rankprof.analysis.wording import (
    ranks,
    size_text,
)


@dataclasses.dataclass(frozen=True)
class MemoryGrowth(Candidate):
    worst: int
    growth: Growth
    iterations_left: int | None  # until the device is full

    # A leak ends a job, so it ranks with a cause that slows one by a tenth.
    kind, weight, is_replayed = "memory_growth", 1.1, False

    @property
    def explains(self) -> set[str]:
        return {MEMORY}

    def may_cause(self, other: Candidate) -> bool:
        """Taking new memory takes a host time."""
        return isinstance(other, SlowRank) and other.ranks == self.ranks and other.held_up_by != "device"

    def words(self) -> Words:
        evidence = f"rank {self.worst} holds {size_text(self.growth.allocated_bytes)} between iterations"
        if self.iterations_left is not None:
            evidence += f", and its device would be full in {self.iterations_left:,} more"
        return Words(
            f"memory on {ranks(self.ranks)} grows by {size_text(self.growth.per_iteration_bytes)} in each iteration",
            [evidence],
            "looking for tensors that are kept across iterations, such as a loss without .item() or .detach()",
        )


def find(case: Case) -> Iterator[Candidate]:
    growths = {record: growth_of(case.totals[record.rank]) for record in case.everyone.records}
    if steady := {record: each for record, each in growths.items() if each is not None and each.is_steady}:
        worst = max(steady, key=steady.__getitem__)
        snapshot, left = worst.snapshot("peak"), None
        if snapshot is not None and snapshot.device_total_bytes and worst.peak_bytes is not None:
            left = max(0, (snapshot.device_total_bytes - worst.peak_bytes) // max(1, steady[worst].per_iteration_bytes))
        yield MemoryGrowth([record.rank for record in steady], None, worst.rank, steady[worst], left)
