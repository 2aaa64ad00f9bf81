"""Transfers that no computation hides."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Hashable, Iterator
from statistics import median_low

import numpy as np

from rankprof.analysis.findings.candidate import TRANSFERS, Candidate, Words
from rankprof.analysis.findings.case import Case
from rankprof.analysis.replay.sample import Sample, Transfer
from rankprof.analysis.tables.frames import location_in
from rankprof.analysis.wording import line_text, size_text, speed_text, time_text

_MANY, _SMALL_BYTES = 20, 1 << 20  # a collective of under that size takes more time in latency than in moving bytes


@dataclasses.dataclass(frozen=True)
class ExposedCommunication(Candidate):
    longest: Transfer  # of the kind that is on the wire for longest, with the median time of those
    in_ring: bool
    small_ones: int  # how many small collectives its line issues in an iteration

    # Every job pays something for communicating.
    kind, generality, least_slowdown = "exposed_communication", 3, 1.25

    @property
    def explains(self) -> set[str]:
        return {TRANSFERS}

    def replaces(self, other: Candidate) -> bool:
        """A large transfer that comes now and then also makes pauses. This names the transfer."""
        return other.kind == "spike" and other.explains == {TRANSFERS} and other.weight - 1 > (self.weight - 1) / 2

    def words(self) -> Words:
        one = self.longest
        size = "" if one.size_bytes is None else f" of {size_text(one.size_bytes)}"
        what = f"{'ring transfer' if self.in_ring else one.name}{size}{' between hosts' * one.between_hosts}"
        each = f"{time_text(one.wire_ns)}{speed_text(one.size_bytes, one.wire_ns)}"
        location = location_in([one.site or ""])
        evidence = [f"The costliest transfer is the {what}, at {each} each."]
        evidence += [] if location is None else [f"It is issued at {line_text(location)}."]
        advice = "Overlap it with computation, or do more work per iteration for the same traffic."
        if self.in_ring:
            advice = "Put fewer ranks in the ring, so that each step computes for longer than it sends."
        elif location is not None and self.small_ones >= _MANY and _is_a_small_collective(one):
            evidence.append(f"That line issues {self.small_ones} collectives of under 1 MiB in an iteration.")
            advice = "Combine those collectives into a few large ones, or else do more work for each."
        problem = "The ranks wait for communication that does not overlap with computation."
        return Words(problem, evidence, advice, location=location)


def find(case: Case) -> Iterator[Candidate]:
    sample = case.sample
    free = np.array([each.complete and each.members > 1 for each in sample.transfers], bool)
    if case.work is None or not free.any():
        return
    slowdown = case.slowdown(wire_ns=np.where(free, 0, sample.wire_ns))
    if slowdown >= ExposedCommunication.least_slowdown:
        at_line = _costliest(sample, np.flatnonzero(free).tolist(), lambda each: (each.name, each.site))
        longest = _costliest(sample, at_line, lambda each: each.kind)
        one = sample.transfers[longest[0]]._replace(wire_ns=int(np.median(sample.wire_ns[longest])))
        in_ring = one.link is not None and bool(sample.ring_places)
        small = (each for each in map(sample.transfers.__getitem__, at_line) if _is_a_small_collective(each))
        counts = collections.Counter((each.iteration, each.key[0]) for each in small)  # by iteration and group
        yield ExposedCommunication([], slowdown, one, in_ring, median_low(counts.values() or [0]))


def _costliest(sample: Sample, indices: list[int], key: Callable[[Transfer], Hashable]) -> list[int]:
    """Of the transfers that have the same key, those that keep the ranks on the wire for longest."""
    alike = collections.defaultdict(list)
    for index in indices:
        alike[key(sample.transfers[index])].append(index)
    return max(alike.values(), key=lambda own: sample.wire_ns[own] @ [sample.transfers[at].members for at in own])


def _is_a_small_collective(transfer: Transfer) -> bool:
    return transfer.link is None and transfer.size_bytes is not None and transfer.size_bytes < _SMALL_BYTES
