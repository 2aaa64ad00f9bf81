"""Hosts that never wait for their devices drift apart, and only the device of the one that is furthest behind idles.

The other devices spend that time waiting for it in collectives. That looks like one slow rank, though every host has
the same work, and making that one faster would gain nothing.
"""

from __future__ import annotations

import collections
import math

from rankprof.analysis.figures.host_time import HostTime, is_in_torch
from rankprof.analysis.report import Site
from rankprof.schema import PROFILER, PYTHON, READ, TRANSFER

_LEAST_SHARE = 0.05  # of an iteration
_BLOCKED = READ, TRANSFER


def _extra_work_ns(host: HostTime, peer: HostTime) -> float:
    """By how much it spends longer than its peer on the same lines, whether or not its device hides that.

    A peer that is far ahead blocks once its launch queue is full, and that looks like work inside torch. So there,
    only idle time is compared.
    """
    may_be_blocked = _idle_ns(peer) < _LEAST_SHARE * sum(each.ns for each in peer)
    more_ns = collections.defaultdict[Site, float](float)
    for sign, samples in ((1, host), (-1, peer)):
        for each in (each for each in samples if each.cause not in (*_BLOCKED, PROFILER)):
            is_unsure = may_be_blocked and each.cause == PYTHON and is_in_torch(each.site)
            more_ns[each.site] += sign * (each.exposed_ns if is_unsure else each.ns)
    return sum(ns for ns in more_ns.values() if ns > 0)


def _blocked_ns(host: HostTime) -> float:
    return sum(each.ns for each in host if each.cause in _BLOCKED)


def _idle_ns(host: HostTime) -> float:
    return sum(each.exposed_ns for each in host if each.cause != TRANSFER)


def most_saved_ns(slow: HostTime, peer: HostTime, excess_ns: float) -> float:
    """As far as a slow rank's excess is idle time, a fix saves no more than its host's extra work."""
    more_idle_ns = _idle_ns(slow) - _idle_ns(peer)
    if slow.on_cpu or not peer.count or more_idle_ns < excess_ns / 2:
        return math.inf
    return _extra_work_ns(slow, peer) + max(0, excess_ns - more_idle_ns)


def if_they_kept_step(
    hosts: dict[int, HostTime], waiting_ns: dict[int, float], iteration_ns: float
) -> dict[int, HostTime]:
    """For each rank of one stage whose host is ahead: what it would lose if it were not.

    `waiting_ns` is the time that each rank's device waits for transfers.
    """
    last = max(hosts, key=lambda rank: _idle_ns(hosts[rank]))
    idle_ns, least_ns, found = _idle_ns(hosts[last]), _LEAST_SHARE * iteration_ns, {}
    for rank, host in hosts.items():
        # As far as a host waits along with its device, it keeps step.
        more_blocked_ns = max(0, _blocked_ns(host) - _blocked_ns(hosts[last]))
        if (more_waiting_ns := waiting_ns[rank] - waiting_ns[last] - more_blocked_ns) > least_ns:
            lost_ns = min(idle_ns - _extra_work_ns(hosts[last], host), _idle_ns(host) + more_waiting_ns)
            if lost_ns > _idle_ns(host) + least_ns:
                found[rank] = hosts[last].with_exposure_scaled(lost_ns / idle_ns)
    return found
