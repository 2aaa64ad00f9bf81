"""What we know about each of the job's process groups."""

from __future__ import annotations

import collections
import contextlib
import weakref
from collections.abc import Iterator
from typing import Any, Callable, NamedTuple

import torch
import torch.distributed as dist

from rankprof.hooks.comms.calls import CALLS_KEPT, Calls, GlooCalls
from rankprof.hooks.record.recorder import Recorder
from rankprof.schema import COLLECTIVE, REDUCTION, FirstCall, Group, Issued


class CounterBaseline(NamedTuple):
    """Where the backend's counter and ours stood when a backward began."""

    group: Any
    by_counter: int
    collectives: int
    interrupted: Callable[[], None]  # to call before any operation that Python issues meanwhile


class KnownGroup:
    def __init__(self, group: Any, write: Callable[[FirstCall], bool]) -> None:
        world = dist.distributed_c10d._world
        ranks = sorted(world.pg_group_ranks.get(group, {}).items(), key=lambda pair: pair[1])
        self.group = Group(str(world.pg_names.get(group, "")), tuple(rank for rank, _ in ranks))
        self.position: int = group.rank()
        uses_gloo = "gloo" in str(world.pg_map.get(group, [""])[0])
        self.calls = GlooCalls(lambda call: write(FirstCall(self.group, call))) if uses_gloo else Calls()
        self.counts = collections.defaultdict[tuple[str, Any], int](int)  # of sends to and receives from each peer
        self.baseline: CounterBaseline | None = None
        self._reference = weakref.ref(group)

    def has_counter(self) -> bool:
        try:
            return isinstance(self._reference()._get_sequence_number_for_group(), int)  # type: ignore[union-attr]
        except (AttributeError, RuntimeError):
            return False

    def start_baseline(self, interrupted: Callable[[], None]) -> None:
        if self.baseline is not None:  # another thread's backward is running
            interrupted()
        elif (group := self._reference()) is not None:
            self.baseline = CounterBaseline(
                group, group._get_sequence_number_for_group(), self.calls.count, interrupted
            )

    def end_baseline(self, add: bool) -> tuple[int, int]:
        """Returns how many reductions the backward had, by the backend's counter and by ours."""
        assert self.baseline is not None
        group, began, collectives, _ = self.baseline
        by_counter, by_us = group._get_sequence_number_for_group() - began, self.calls.count - collectives
        for _ in range(by_counter if add else 0):
            self.calls.add_unseen(REDUCTION)
        self.baseline = None
        return by_counter, by_us

    def global_rank(self, peer: int | None) -> int | None:
        return self.group.ranks[peer] if peer is not None and 0 <= peer < len(self.group.ranks) else None

    def issued(self, names: int) -> Iterator[Issued]:
        baseline = self.baseline
        total = named = self.calls.count
        if baseline is not None:
            total = max(
                named, baseline.collectives + baseline.group._get_sequence_number_for_group() - baseline.by_counter
            )
        latest = (*self.calls.latest.copy(), *[REDUCTION] * (total - named))[-min(names, CALLS_KEPT) :]
        yield Issued(self.group, COLLECTIVE, None, total, tuple(each.name for each in latest), latest * (names > 1))
        for (kind, peer), count in list(self.counts.items()):
            yield Issued(self.group, kind, self.global_rank(None if peer is None else int(peer)), count)


class Groups:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._disk_keeps_up = True
        self.known: dict[int, KnownGroup] = {}  # by id, which is the quickest
        # A job that destroys its groups on its way out must still be able to say what it had issued.
        self._destroyed: collections.deque[KnownGroup] = collections.deque(maxlen=16)

    def get(self, group: Any) -> KnownGroup:
        known = self.known.get(id(group))
        if known is None:
            known = self.known[id(group)] = KnownGroup(group, self._write_first_call)
            weakref.finalize(group, self._forget, id(group)).atexit = False
        return known

    def _write_first_call(self, line: FirstCall) -> bool:
        if self._recorder.header is None:
            return False
        self._recorder.write(line)
        self._disk_keeps_up = self._disk_keeps_up and self._recorder.flush()
        return True

    def _forget(self, key: int) -> None:
        self._destroyed.append(self.known.pop(key))

    def _before_issue(self, group: Any) -> KnownGroup:
        known = self.get(group)
        if known.baseline is not None:
            known.baseline.interrupted()
        return known

    def count_collective(self, group: Any, name: str, data: Any = None) -> int:
        """Returns its place among the group's, which the other ranks give their halves of it too.

        `data` is the operation's first tensor, or list of tensors.
        """
        calls = self._before_issue(group).calls
        calls.add(name, data)
        return calls.count - 1

    def count(self, group: Any, key: tuple[str, int | None]) -> int:
        """Returns the place of a send or receive among those with the same peer."""
        counts = self._before_issue(group).counts
        counts[key] += 1
        return counts[key] - 1

    def issued(self, names: int) -> tuple[Issued, ...]:
        """What has been issued in each group. Any thread may call this."""
        return tuple(each for known in (*self._destroyed, *self.known.values()) for each in known.issued(names))


def backend_of(group: Any, device: torch.device) -> Any:
    """None if the group has no backend for the device."""
    with contextlib.suppress(RuntimeError):
        backend = group._get_backend(device)
        return getattr(backend, "wrapped_pg", backend)  # under TORCH_DISTRIBUTED_DEBUG=DETAIL
    return None


def group_of(backend: Any, device: torch.device) -> Any:
    groups = (group for group in list(dist.distributed_c10d._world.pg_map) if group.size() == backend.size())
    return next((group for group in groups if backend_of(group, device) is backend), None)
