"""Tells a rank whose loader is slower than its peers' from one whose loader is as slow, and happens to be behind.

Workers or threads that fetch ahead keep a rank waiting only if they are slower than the job. If all ranks' are that
slow, chance still puts some further ahead than others, and only the last ones wait. The same holds for threads that
take work from a queue, such as metrics to send.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from rankprof.analysis.arrays import Array, lower_median
from rankprof.analysis.figures.host_time import exposed_by_site
from rankprof.analysis.findings.case import Case
from rankprof.analysis.report import Function
from rankprof.schema import DATA, OTHER

_MOST_PEERS = 8  # whose stacks are read
_MOST_IDLE_IF_BEHIND = 0.5  # with idle workers, the time in a DataLoader is that of receiving batches
_LEAST_MORE_IDLE = 0.15
_LEAST_KNOWN_IDLE = 0.02  # a loader that is never seen idle may not be seen at all
_LEAST_SHARED = 0.1  # of a rank's wait


class Prefetching(NamedTuple):
    """For how much of the time the loaders were seen to be idle."""

    own_idle_share: float
    peers_idle_share: float
    as_slow: list[int]  # other ranks whose loaders are no quicker

    @property
    def most_slowdown(self) -> float:
        """That the waiting ranks can be blamed for. A job that was any faster would wait for their peers' loaders."""
        if self.peers_idle_share < self.own_idle_share + _LEAST_MORE_IDLE:
            return 1
        return 1 / (1 - self.peers_idle_share) if self.peers_idle_share < 1 else math.inf


def prefetching(case: Case, waiting: list[int], part: str | None, numbers: Array | None = None) -> Prefetching | None:
    """None unless the first of these ranks waits for a prefetch in that part, and other ranks may fetch ahead too."""
    records = case.everyone.records
    if part == DATA:  # under tensor or pipeline parallelism, some ranks have no loader
        records = [each for each in records if each.fact("batches_ahead", int)]
    own = next((each for each in records if [each.rank] == waiting[:1]), None)
    others = [each for each in records if each.rank not in waiting]
    if part not in (DATA, OTHER) or own is None or not others:
        return None
    host = case.hosts.of(own, numbers)
    if part == DATA and host.loader_idle_share > _MOST_IDLE_IF_BEHIND:
        return None
    if part == OTHER and host.prefetch_wait_ns <= sum(each.exposed_ns for each in host if each.part == OTHER) / 2:
        return None
    peers = [each for each in others if each.rank in case.hosts.by_rank] if numbers is None else []
    peers = peers or others[:: len(others) // _MOST_PEERS + 1]
    shares = np.array([case.hosts.of(each, numbers).loader_idle_share for each in peers])
    as_slow = [each.rank for each, share in zip(peers, shares) if share < host.loader_idle_share + _LEAST_MORE_IDLE]
    return Prefetching(host.loader_idle_share, float(lower_median(shares, axis=0)), as_slow)


def may_only_be_last(
    case: Case, waiting: list[int], part: str | None, slowdown: float, numbers: Array | None = None
) -> bool:
    """Whether these ranks wait for a prefetch, and the others' loaders may be too slow for a job without that wait."""
    found = prefetching(case, waiting, part, numbers)
    return found is not None and (found.most_slowdown < slowdown or bool(found.as_slow))


def waits_for_room(line: Function | None) -> bool:
    """Whether the host waits there for room in a queue that another thread or process empties."""
    inside = None if line is None else line.site.inside
    return inside is not None and inside.function == "put" and inside.file.endswith(("/queue.py", "/queues.py"))


def others_wait_for_room_too(case: Case, waiting: list[int], line: Function | None) -> bool:
    """If they do at any time, their threads are about as slow."""
    if line is None or not waits_for_room(line):
        return False
    hosts = (host for rank, host in case.hosts.by_rank.items() if rank not in waiting)
    return any(exposed_by_site(host).get(line.site, 0) > _LEAST_SHARED * line.ns for host in hosts)


def most_that_workers_allow(case: Case, iteration_ns: float) -> float:
    """By what factor such an iteration could speed up before a typical rank's DataLoader workers fall behind."""
    with_workers = (each.rank for each in case.everyone.records if each.fact("batches_ahead", int))
    hosts = [host for rank in with_workers if (host := case.undisturbed_hosts.get(rank))]
    if not hosts or np.median([host.loader_idle_share for host in hosts]) <= _LEAST_KNOWN_IDLE:
        return math.inf
    return iteration_ns / max(1, float(np.median([host.loader_busy_ns for host in hosts])))
