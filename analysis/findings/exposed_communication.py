"""Transfers that no computation hides."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterator

import numpy as np

from rankprof.analysis.findings.candidate import TRANSFERS, Candidate, Words
from rankprof.analysis.findings.case import Case
from rankprof.analysis.replay.sample import Transfer
from rankprof.analysis.tables.frames import location_in
from rankprof.analysis.wording import line_text, size_text, speed_text, time_text


@dataclasses.dataclass(frozen=True)
class ExposedCommunication(Candidate):
    longest: Transfer  # of the kind that is on the wire for longest, with the median time of those
    in_ring: bool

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
        advice = (
            "Put fewer ranks in the ring, so that each step computes for longer than it sends."
            if self.in_ring
            else "Overlap it with computation, or do more work per iteration for the same traffic."
        )
        problem = "The ranks wait for communication that does not overlap with computation."
        return Words(problem, evidence, advice, location=location)


def find(case: Case) -> Iterator[Candidate]:
    sample = case.sample
    free = np.array([each.complete and each.members > 1 for each in sample.transfers], bool)
    if case.work is None or not free.any():
        return
    slowdown = case.slowdown(wire_ns=np.where(free, 0, sample.wire_ns))
    if slowdown >= ExposedCommunication.least_slowdown:
        alike = collections.defaultdict(list)
        for index in np.flatnonzero(free).tolist():
            alike[sample.transfers[index].kind, sample.transfers[index].site].append(index)
        longest = max(alike.values(), key=lambda own: sample.wire_ns[own].sum() * sample.transfers[own[0]].members)
        one = sample.transfers[longest[0]]._replace(wire_ns=int(np.median(sample.wire_ns[longest])))
        in_ring = one.link is not None and bool(sample.ring_places)
        yield ExposedCommunication([], slowdown, one, in_ring)
