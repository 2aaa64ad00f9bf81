"""What we know about each of the job's process groups."""

from __future__ import annotations

import collections
import contextlib
import weakref
from typing import Any

import torch
import torch.distributed as dist

from rankprof.schema import Group


class KnownGroup:
    def __init__(self, group: Any) -> None:
        world = dist.distributed_c10d._world
        ranks = sorted(world.pg_group_ranks.get(group, {}).items(), key=lambda pair: pair[1])
        self.group = Group(str(world.pg_names.get(group, "")), tuple(rank for rank, _ in ranks))
        self.issued = 0
        self._sequences: collections.Counter[tuple[str, int]] = collections.Counter()

    def count(self, operation: str, peer: int) -> int:
        """Returns the operation's place among those like it, which the peer gives its half too."""
        self.issued += 1
        self._sequences[operation, peer] += 1
        return self._sequences[operation, peer] - 1

    def global_rank(self, peer: int) -> int | None:
        return self.group.ranks[peer] if 0 <= peer < len(self.group.ranks) else None


class Groups:
    def __init__(self) -> None:
        self._known: weakref.WeakKeyDictionary[Any, KnownGroup] = weakref.WeakKeyDictionary()
        self._in_order: list[KnownGroup] = []

    def get(self, group: Any) -> KnownGroup:
        known = self._known.get(group)
        if known is None:
            known = self._known[group] = KnownGroup(group)
            self._in_order = list(self._known.values())
        return known

    def issued(self) -> dict[str, int]:
        """Safe to call from any thread."""
        return {known.group.name: known.issued for known in self._in_order}


def backend_of(group: Any, device: torch.device) -> Any:
    """None if the group has no backend for the device."""
    with contextlib.suppress(RuntimeError):
        backend = group._get_backend(device)
        return getattr(backend, "wrapped_pg", backend)  # under TORCH_DISTRIBUTED_DEBUG=DETAIL
    return None


def group_of(backend: Any, device: torch.device) -> Any:
    groups = (group for group in list(dist.distributed_c10d._world.pg_map) if group.size() == backend.size())
    return next((group for group in groups if backend_of(group, device) is backend), None)
