"""Hosts that never wait for their devices drift apart, and only the device of the one that is furthest behind idles.

The other devices spend that time waiting for it in collectives. That looks like one slow rank, though every host has
the same work, and making that one faster would gain nothing.
"""

from __future__ import annotations

import collections

from rankprof.analysis.figures.host_time import HostTime
from rankprof.schema import READ, TRANSFER

_LEAST_SHARE = 0.05  # of an iteration


def _busy_by_line(host: HostTime) -> collections.Counter[object]:
    sums_ns = collections.Counter[object]()
    for each in host:
        if each.cause not in (READ, TRANSFER):
            sums_ns[each.site.location] += round(each.ns)
    return sums_ns


def _shared_work_ns(one: HostTime, other: HostTime) -> float:
    """The time that both hosts spend on the same lines, hidden or not.

    A host that is far ahead blocks in a kernel launch, which no sample can tell from work. But its peer does not.
    """
    return sum((_busy_by_line(one) & _busy_by_line(other)).values())


def _blocked_ns(host: HostTime) -> float:
    return sum(each.ns for each in host if each.cause in (READ, TRANSFER))


def _idle_ns(host: HostTime) -> float:
    return sum(each.exposed_ns for each in host if each.cause != TRANSFER)


def shortest_iteration_ns(slow: HostTime, peer: HostTime, excess_ns: float) -> float:
    """What both hosts would still need, if a slow rank's excess is idle time. Zero if it is not.

    Hosts may also share lines at which they wait for a slow device.
    """
    is_idle = not slow.on_cpu and peer.count and _idle_ns(slow) - _idle_ns(peer) > excess_ns / 2
    return _shared_work_ns(slow, peer) if is_idle else 0


def if_they_kept_step(
    hosts: dict[int, HostTime], waiting_ns: dict[int, float], iteration_ns: float
) -> dict[int, HostTime]:
    """For each rank whose host is ahead: what it would lose if it were not. `waiting_ns` is its device's, by rank."""
    known = [rank for rank in hosts if rank in waiting_ns]
    if not known:
        return {}
    last = max(known, key=lambda rank: _idle_ns(hosts[rank]))
    idle_ns, busy_ns, found = _idle_ns(hosts[last]), sum(_busy_by_line(hosts[last]).values()), {}
    for rank in known:
        own_ns, least_ns = _idle_ns(hosts[rank]), _LEAST_SHARE * iteration_ns
        # As far as a host waits along with its device, it keeps step.
        more_blocked_ns = max(0, _blocked_ns(hosts[rank]) - _blocked_ns(hosts[last]))
        if (more_waiting_ns := waiting_ns[rank] - waiting_ns[last] - more_blocked_ns) > least_ns:
            less_work_ns = busy_ns - _shared_work_ns(hosts[last], hosts[rank])
            lost_ns = min(idle_ns - less_work_ns, own_ns + more_waiting_ns)
            if lost_ns > own_ns + least_ns:
                found[rank] = hosts[last].with_exposure_scaled(lost_ns / idle_ns)
    return found
