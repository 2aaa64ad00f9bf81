"""Memory that keeps growing."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from rankprof.analysis.figures.totals import Growth, growth_of, has_stopped_growing, late_growth_of
from rankprof.analysis.findings.candidate import MEMORY, Candidate, Words
from rankprof.analysis.findings.case import Case
from rankprof.analysis.findings.held_memory import HOST_MEMORY, HostGrowth, host_growth, lines_holding, lines_text
from rankprof.analysis.findings.host_bound import HostBound
from rankprof.analysis.findings.slow_rank import SlowRank
from rankprof.analysis.readers.record import Record
from rankprof.analysis.report import Site
from rankprof.analysis.runs.series import Series
from rankprof.analysis.wording import (
    ranks,
    site_text,
    size_text,
    up_to,
)

_LARGER_INPUTS = 1.2
_FASTER = 1.3  # if it grows so much faster lately, that pace is given


@dataclasses.dataclass(frozen=True)
class MemoryGrowth(Candidate):
    worst: int
    growth: Growth
    iterations_left: int | None  # until the device is full
    lines: list[tuple[Site, int]]
    cause: str | None
    is_uneven: bool  # some of its ranks grow much less than the worst

    # A leak ends a job, so it ranks with a cause that slows one by a tenth.
    kind, weight, is_replayed, json_keys = "memory_growth", 1.1, False, ("cause",)

    @property
    def explains(self) -> set[str]:
        return {MEMORY}

    def may_cause(self, other: Candidate) -> bool:
        """Taking new memory takes a host time. That does not explain a slow loader or an uneven batch."""
        is_theirs = isinstance(other, SlowRank) and other.ranks == self.ranks and other.held_up_by != "device"
        is_theirs = is_theirs and other.kind == "slow_rank"
        return is_theirs or (isinstance(other, HostBound) and other.is_spread) or other.kind == "allocator_retries"

    def words(self) -> Words:
        held, left = size_text(self.growth.allocated_bytes), self.iterations_left
        pace = up_to(self.is_uneven) + size_text(self.growth.per_iteration_bytes)
        return Words(
            f"Memory on {ranks(self.ranks)} grows by {pace} in each iteration.",
            [f"Rank {self.worst} holds {held} between iterations.", *lines_text(self.lines, " in earlier iterations")],
            f"Look for what keeps the tensors that are made at {site_text(*self.lines[0][0])}."
            if self.lines
            else "Look for tensors that are kept across iterations, such as a loss without .item() or .detach().",
            location=self.lines[0][0].location if self.lines else None,
            other_cost=""
            if left is None
            else f"At this rate, rank {self.worst}'s device is full in {left:,} more iterations.",
        )


@dataclasses.dataclass(frozen=True)
class HostMemoryGrowth(Candidate):
    worst: int
    growth: HostGrowth
    percent_full: float | None  # its host's memory

    kind, cause, weight, is_replayed, json_keys = "memory_growth", HOST_MEMORY, 1.1, False, ("cause",)

    def may_cause(self, other: Candidate) -> bool:
        return other.kind in ("data_loading", "drift") and self.growth.is_in_workers

    def words(self) -> Words:
        evidence = [f"It grows on {ranks(self.ranks)}."] * (len(self.ranks) > 1)
        full = "" if self.percent_full is None else f"The host's memory is {self.percent_full:.0f}% full."
        return Words(self.growth.text(self.worst), evidence, self.growth.advice, other_cost=full)


def _leak(case: Case, record: Record) -> Growth | None:
    """The last batch's results outlive its iteration, and the CPU's allocator keeps what the largest batch needed."""
    totals, on_cpu = case.totals[record.rank], record.device == "cpu"
    # Resident memory wanders too much for a part of the run to tell.
    growth, late = growth_of(totals), None if on_cpu else late_growth_of(totals)
    is_late = growth is None or not growth.is_steady
    if growth is None or is_late or (late and late.per_iteration_bytes > _FASTER * growth.per_iteration_bytes):
        growth = late
    # The C allocator's heap swells and shrinks by whole tensors, and may trend upwards for a while.
    if growth is None or (not growth.outgrows_its_falls if on_cpu else has_stopped_growing(totals, growth)):
        return None
    series = Series(case.everyone.run, case.everyone.phase, [record])
    third = len(series) // 3
    if not third or (factor := series.input_growth(slice(third), slice(-third, None))) < _LARGER_INPUTS:
        return growth
    explained_bytes = (
        growth.allocated_bytes * (1 - 1 / factor) if on_cpu else (record.peak_bytes or 0) - growth.allocated_bytes
    )
    return None if is_late or growth.per_iteration_bytes * 2 * third < explained_bytes else growth


def find(case: Case) -> Iterator[Candidate]:
    if steady := {record: each for record in case.everyone.records if (each := _leak(case, record)) is not None}:
        worst = max(steady, key=steady.__getitem__)
        snapshot, left = worst.snapshot("peak"), None
        if snapshot is not None and snapshot.device_total_bytes and worst.peak_bytes is not None:
            left = max(0, (snapshot.device_total_bytes - worst.peak_bytes) // max(1, steady[worst].per_iteration_bytes))
        lines, cause = lines_holding(worst, "leak_lines"), HOST_MEMORY if worst.device == "cpu" else None
        is_uneven = steady[worst].per_iteration_bytes > _FASTER * min(steady.values()).per_iteration_bytes
        growing = [record.rank for record in steady]
        yield MemoryGrowth(growing, None, worst.rank, steady[worst], left, lines, cause, is_uneven)
    # On the CPU, the rank's own memory has been judged above.
    on_hosts = {record: growth for record in case.everyone.records if (growth := host_growth(record)) is not None}
    if on_hosts := {record: each for record, each in on_hosts.items() if each.is_in_workers or record.device != "cpu"}:
        worst = max(on_hosts, key=lambda record: on_hosts[record].per_s_bytes)
        percent = worst.health[-1].host_memory_percent if worst.health else None
        yield HostMemoryGrowth([record.rank for record in on_hosts], None, worst.rank, on_hosts[worst], percent)
