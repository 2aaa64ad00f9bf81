"""What we know about each of the job's process groups."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Hashable
from typing import Any

import torch
import torch.distributed as dist

from rankprof.hooks.guard import guarded, hidden
from rankprof.schema import Group

COLLECTIVE = "collective"


class KnownGroup:
    def __init__(self, group: Any) -> None:
        world = dist.distributed_c10d._world
        ranks = sorted(world.pg_group_ranks.get(group, {}).items(), key=lambda pair: pair[1])
        self.group = Group(str(world.pg_names.get(group, "")), tuple(rank for rank, _ in ranks))
        self.position: int = group.rank()
        self.counts: dict[Hashable, int] = {}  # of collectives, and of sends to and receives from each peer

    def global_rank(self, peer: int | None) -> int | None:
        return self.group.ranks[peer] if peer is not None and 0 <= peer < len(self.group.ranks) else None


class Groups:
    def __init__(self) -> None:
        self._known: dict[int, KnownGroup] = {}  # by id, which is the quickest

    def get(self, group: Any) -> KnownGroup:
        known = self._known.get(id(group))
        if known is None:
            known = self._known[id(group)] = KnownGroup(group)
            weakref.finalize(group, self._known.pop, id(group), None).atexit = False
        return known

    _meet = guarded(get)

    @hidden
    def count(self, group: Any, key: Hashable) -> int:
        """Returns an operation's place among those like it, which the other ranks give their halves too.

        Between samples this is all that an operation costs.
        """
        known = self._known.get(id(group)) or self._meet(group)
        if known is None:
            return 0
        counts = known.counts
        place = counts.get(key, 0)
        counts[key] = place + 1
        return place

    def issued(self) -> dict[str, int]:
        """Safe to call from any thread."""
        return {known.group.name: sum(list(known.counts.values())) for known in list(self._known.values())}


def backend_of(group: Any, device: torch.device) -> Any:
    """None if the group has no backend for the device."""
    with contextlib.suppress(RuntimeError):
        backend = group._get_backend(device)
        return getattr(backend, "wrapped_pg", backend)  # under TORCH_DISTRIBUTED_DEBUG=DETAIL
    return None


def group_of(backend: Any, device: torch.device) -> Any:
    groups = (group for group in list(dist.distributed_c10d._world.pg_map) if group.size() == backend.size())
    return next((group for group in groups if backend_of(group, device) is backend), None)
