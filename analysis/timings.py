"""The slowest rank's time for each iteration of each phase."""

from __future__ import annotations

from typing import NamedTuple

from rankprof.analysis.record import Record, timed
from rankprof.schema import GATED, OTHER, PARTS, TRAIN, WARMUP, Iteration

FEWEST_ITERATIONS = 5  # to tell a cause from chance


class PhaseTimings(NamedTuple):
    name: str
    # For each iteration that all the phase's ranks timed: its place after warm-up, and the longest time.
    slowest_ns: dict[int, int]
    gated: int  # how many of those were gated on every rank
    mean_ns: dict[int, float]  # by rank
    parts_ns: dict[str, float]  # the means of the rank with the largest mean
    counts: dict[int, int]  # timed iterations, by rank; ranks that never ran the phase are absent

    @property
    def slowest_mean(self) -> tuple[int, float] | None:
        """The rank with the largest mean, and that mean. A mean of each iteration's maximum is biased upwards."""
        return max(self.mean_ns.items(), key=lambda pair: pair[1], default=None)


def phase_timings(records: list[Record]) -> list[PhaseTimings]:
    phases: dict[str, dict[int, list[Iteration]]] = {}
    for record in records:
        for iteration in record.iterations:
            phases.setdefault(iteration.phase, {}).setdefault(record.rank, []).append(iteration)
    return [_timings(name, by_rank) for name, by_rank in phases.items()]


def _timings(name: str, by_rank: dict[int, list[Iteration]]) -> PhaseTimings:
    measured = {
        rank: {iteration.number: iteration for iteration in iterations if timed(iteration)}
        for rank, iterations in by_rank.items()
    }
    common = set.intersection(*(set(iterations) for iterations in measured.values()))
    warmup = {each.number for iterations in by_rank.values() for each in iterations if each.flags & WARMUP}
    slowest_ns, gated, skipped = {}, 0, 0
    for number in sorted(common | warmup):
        if number in warmup:
            skipped += 1
            continue
        everyone = [iterations[number] for iterations in measured.values()]
        slowest_ns[number - skipped] = max(iteration.device_ns or 0 for iteration in everyone)
        gated += all(iteration.flags & GATED for iteration in everyone)
    mean_ns = {
        rank: sum(iteration.device_ns or 0 for iteration in iterations.values()) / len(iterations)
        for rank, iterations in measured.items()
        if iterations
    }
    slowest = measured[max(mean_ns, key=mean_ns.__getitem__)].values() if mean_ns else []
    split = [parts for iteration in slowest if (parts := parts_of(iteration))]
    parts_ns = {part: sum(parts[part] for parts in split) / len(split) for part in (split[0] if split else ())}
    counts = {rank: len(each) for rank, each in measured.items()}
    return PhaseTimings(name, slowest_ns, gated, mean_ns, parts_ns, counts)


def parts_of(iteration: Iteration) -> dict[str, int]:
    """They add up to the iteration's time. Empty if they are unknown."""
    if iteration.parts_ns is None or iteration.device_ns is None:
        return {}
    return {**dict(zip(PARTS, iteration.parts_ns)), OTHER: iteration.device_ns - sum(iteration.parts_ns)}


def main_phase(phases: list[PhaseTimings]) -> PhaseTimings | None:
    """`train` if there is one, and otherwise the phase that took most time."""
    return max(phases, key=lambda phase: (phase.name == TRAIN, sum(phase.slowest_ns.values())), default=None)
