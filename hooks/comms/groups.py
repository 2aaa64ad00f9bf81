"""What we know about each of the job's process groups."""

from __future__ import annotations

import collections
import contextlib
import weakref
from collections.abc import Iterator
from typing import Any, Callable, NamedTuple

import torch
import torch.distributed as dist

from rankprof.hooks.core.guard import guarded, skip_dynamo
from rankprof.schema import COLLECTIVE, Group, Issued

# A host can run this many collectives ahead of the one in which its device is stuck, and we still know that one's name.
_NAMES_KEPT = 64


class CounterBaseline(NamedTuple):
    """Where the backend's counter and ours stood when a backward began."""

    group: Any
    by_counter: int
    collectives: int
    interrupted: Callable[[], None]  # to call before any operation that Python issues meanwhile


class KnownGroup:
    def __init__(self, group: Any) -> None:
        world = dist.distributed_c10d._world
        ranks = sorted(world.pg_group_ranks.get(group, {}).items(), key=lambda pair: pair[1])
        self.group = Group(str(world.pg_names.get(group, "")), tuple(rank for rank, _ in ranks))
        self.position: int = group.rank()
        self.collectives = 0
        self.names = [""] * _NAMES_KEPT  # a collective's is at its place, modulo the length
        self.counts: dict[tuple[str, int | None], int] = {}  # of sends to and receives from each peer
        self.baseline: CounterBaseline | None = None
        self.was_idle = False  # between the latest tally and the one before
        self._counter_at_end = -1
        self._reference = weakref.ref(group)

    @skip_dynamo
    def add(self, name: str) -> int:
        place = self.collectives
        self.collectives, self.names[place % _NAMES_KEPT] = place + 1, name
        return place

    def has_counter(self) -> bool:
        try:
            return isinstance(self._reference()._get_sequence_number_for_group(), int)  # type: ignore[union-attr]
        except (AttributeError, RuntimeError):
            return False

    def start_baseline(self, interrupted: Callable[[], None]) -> None:
        if self.baseline is not None:  # another thread's backward is running
            interrupted()
        elif (group := self._reference()) is not None:
            self.baseline = CounterBaseline(group, group._get_sequence_number_for_group(), self.collectives, interrupted)
            self.was_idle = self.baseline.by_counter == self._counter_at_end

    def end_baseline(self, add: bool) -> tuple[int, int]:
        """The reductions since its start, by the backend's counter and by ours."""
        assert self.baseline is not None
        group, began, collectives, _ = self.baseline
        self._counter_at_end = group._get_sequence_number_for_group()
        by_counter, by_us = self._counter_at_end - began, self.collectives - collectives
        for _ in range(by_counter if add else 0):
            self.add("all_reduce")
        self.baseline = None
        return by_counter, by_us

    def global_rank(self, peer: int | None) -> int | None:
        return self.group.ranks[peer] if peer is not None and 0 <= peer < len(self.group.ranks) else None

    def issued(self, names: int) -> Iterator[Issued]:
        baseline = self.baseline
        total = named = self.collectives
        if baseline is not None:
            total = max(named, baseline.collectives + baseline.group._get_sequence_number_for_group() - baseline.by_counter)
        places = range(max(0, total - min(names, _NAMES_KEPT)), total)
        latest = tuple(self.names[place % _NAMES_KEPT] if place < named else "all_reduce" for place in places)
        yield Issued(self.group, COLLECTIVE, None, total, latest)
        for (kind, peer), count in list(self.counts.items()):
            yield Issued(self.group, kind, self.global_rank(None if peer is None else int(peer)), count)


class Groups:
    def __init__(self) -> None:
        self._known: dict[int, KnownGroup] = {}  # by id, which is the quickest
        # A job that destroys its groups on its way out must still be able to say what it had issued.
        self._destroyed: collections.deque[KnownGroup] = collections.deque(maxlen=16)

    def get(self, group: Any) -> KnownGroup:
        known = self._known.get(id(group))
        if known is None:
            known = self._known[id(group)] = KnownGroup(group)
            weakref.finalize(group, self._forget, id(group)).atexit = False
        return known

    def _forget(self, key: int) -> None:
        self._destroyed.append(self._known.pop(key))

    _meet = guarded(get)

    @skip_dynamo
    def count_collective(self, group: Any, name: str) -> int:
        """Returns an operation's place among those like it, which the other ranks give their halves too.

        Between samples this is all that an operation costs.
        """
        known = self._known.get(id(group)) or self._meet(group)
        if known is None:
            return 0
        if (baseline := known.baseline) is not None:
            baseline.interrupted()
        return known.add(name)

    @skip_dynamo
    def count(self, group: Any, key: tuple[str, int | None]) -> int:
        """The same for a send or receive."""
        known = self._known.get(id(group)) or self._meet(group)
        if known is None:
            return 0
        if (baseline := known.baseline) is not None:
            baseline.interrupted()
        counts = known.counts
        place = counts.get(key, 0)
        counts[key] = place + 1
        return place

    def issued(self, names: int) -> tuple[Issued, ...]:
        """Safe to call from any thread."""
        return tuple(each for known in (*self._destroyed, *self._known.values()) for each in known.issued(names))


def backend_of(group: Any, device: torch.device) -> Any:
    """None if the group has no backend for the device."""
    with contextlib.suppress(RuntimeError):
        backend = group._get_backend(device)
        return getattr(backend, "wrapped_pg", backend)  # under TORCH_DISTRIBUTED_DEBUG=DETAIL
    return None


def group_of(backend: Any, device: torch.device) -> Any:
    groups = (group for group in list(dist.distributed_c10d._world.pg_map) if group.size() == backend.size())
    return next((group for group in groups if backend_of(group, device) is backend), None)
