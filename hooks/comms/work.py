"""Operations that the job has issued, and what we know about the Work that they share."""

from __future__ import annotations

import weakref
from collections.abc import Hashable
from time import perf_counter_ns
from typing import Any, NamedTuple

import torch

from rankprof.hooks.comms.groups import KnownGroup
from rankprof.hooks.core.guard import guarded_cleanup
from rankprof.hooks.timing.marks import Interval, Mark
from rankprof.hooks.timing.timeline import Timeline


class Operation(NamedTuple):
    name: str
    tensors: list[torch.Tensor]  # all that it reads or writes
    size_bytes: int
    sequence: int
    peer: int | None = None  # its rank in the group
    rows: tuple[int, int] | None = None  # that an all-to-all with splits sends and receives


def size_of(tensors: list[torch.Tensor]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


class PendingWork:
    """Operations that share one Work."""

    def __init__(self, timeline: Timeline, batched: bool) -> None:
        self.timeline, self.batched = timeline, batched
        self.rows: list[Interval] = []
        self.group: KnownGroup | None = None
        self.backend: Any = None
        self.lane: Hashable = None  # on a device, transfers in one lane run one after another
        self.lone_peer: int | None = None  # of a send or receive that is in no batch
        self.tensors: list[torch.Tensor] = []
        self.point_to_point = True
        self.synchronous = False  # the job waits for it at once
        self.allocations: int | None = None  # the allocator's count as it was issued
        self.may_wait_early = False
        self.by_future = False  # the job waits for the Work's future, and its buffers outlive the iteration
        self.handles: list[weakref.ref[Any]] = []  # what the job may wait on: the Work, or its results' storages
        self.inner_work: Any = None  # a Work that the job never sees in Python
        self.stand_in: Any = None  # the job gets this in place of its Work
        self.end: Mark | None = None
        self.end_from_wait = False  # nothing but a wait can show its end
        self.waited = False  # the job has waited for it
        self.settled = False  # the compute stream has waited for it

    def end_at(self, mark: Mark) -> None:
        self.end = mark
        for row in self.rows:
            row.end = mark

    @guarded_cleanup
    def end_on_host(self) -> None:
        """The backend's threads call this. An error that rose in a future's callback would hang the job."""
        now_ns = perf_counter_ns()
        self.end_at(Mark(now_ns, now_ns))
