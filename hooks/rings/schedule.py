"""Derives a ring step's schedule from the order of its markers."""

from __future__ import annotations

import collections
from typing import NamedTuple, Union

from rankprof.hooks.timing.marks import Interval
from rankprof.schema import StepPlan


class Communicate(NamedTuple):
    payload: str
    transfers: list[Interval]  # those that were seen inside the marker


class Compute(NamedTuple):
    block: tuple[int, int] | None


class Wait(NamedTuple):
    transfer: Interval | None  # None if it is not known what was waited for


Event = Union[Communicate, Compute, Wait]


def plan(events: list[Event]) -> StepPlan:
    """A part is some payloads sent together, and the blocks computed until more are sent or all have arrived."""
    parts: list[tuple[list[str], list[Compute]]] = []
    in_flight: list[Interval] = []
    joinable = False
    for event in events:
        if isinstance(event, Communicate):
            if not joinable or parts[-1][1]:
                parts.append(([], []))
                in_flight = []
            parts[-1][0].append(event.payload)
            in_flight += event.transfers
            joinable = True
        elif isinstance(event, Compute):
            if not joinable:
                parts.append(([], []))
                in_flight = []
            parts[-1][1].append(event)
            joinable = True
        elif joinable and parts[-1][0]:
            in_flight = [transfer for transfer in in_flight if event.transfer not in (None, transfer)]
            joinable = bool(in_flight)
    payloads = collections.Counter(event.payload for event in events if isinstance(event, Communicate))
    return StepPlan(
        communication=tuple(payloads.items()),
        computation=tuple(event.block for event in events if isinstance(event, Compute) and event.block is not None),
        parts=tuple((tuple(sent), len(computed)) for sent, computed in parts),
    )
