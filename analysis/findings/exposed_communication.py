"""Transfers that take their usual time, but that no computation hides."""

from __future__ import annotations

import collections
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rankprof.analysis.findings.case import Case, Finding

# Every job pays something for communicating.
_LEAST_SLOWDOWN = 1.25


class ExposedCommunication(NamedTuple):
    exposed_ns: float
    operation: str  # the kind that is on the wire for longest
    in_ring: bool
    size_bytes: int | None
    wire_ns: float  # for one of them
    between_hosts: bool


def find(case: Case) -> Iterator[Finding]:
    sample = case.sample
    # An operation of which one end is known may have spent all its time waiting for the others.
    free = ~case.slow_transfers & np.array([transfer.members > 1 for transfer in sample.transfers], bool)
    if case.work is None or not free.any():
        return
    slowdown = case.slowdown(wire_ns=np.where(free, 0, sample.wire_ns))
    if slowdown >= _LEAST_SLOWDOWN:
        alike = collections.defaultdict(list)
        for index in np.flatnonzero(free).tolist():
            alike[sample.transfers[index].kind].append(index)
        longest = max(
            alike.values(), key=lambda indices: sample.wire_ns[indices].sum() * sample.transfers[indices[0]].members
        )
        one = sample.transfers[longest[0]]
        evidence = ExposedCommunication(
            case.measured_ns * (1 - 1 / slowdown),
            one.name,
            one.link is not None and bool(sample.ring_places),
            one.size_bytes,
            float(np.median(sample.wire_ns[longest])),
            one.between_hosts,
        )
        yield Finding("exposed_communication", [], slowdown, evidence)
