"""Idle time that a rank spends in waiting for transfers.

Where the hosts set the pace, only the device of the one that is furthest behind idles. The other devices wait for it
in collectives, however small their hosts' lead is, and so seem to have less work. Without that, they would idle.
"""

from __future__ import annotations

import collections
from typing import NamedTuple

import numpy as np

from rankprof.analysis.arrays import Array
from rankprof.analysis.figures.host_time import HostTime, differences_ns
from rankprof.analysis.replay.sample import Sample
from rankprof.schema import ALL_PARTS, READ, TRANSFER

_LEAST_IDLE_SHARE = 0.1  # of a part, on some rank. Otherwise the devices set its pace
_MUCH_BLOCKED = 0.1  # of a part
_MUCH_LONGER = 0.2  # of a part. Among many lines, some differ by less than this by chance
_MOST_WITHOUT_A_WAIT = 1.1  # times the host's usual work in that part


class HiddenIdle(NamedTuple):
    ns: Array  # by iteration, rank and part, as far as the last rank's device is idle for that time
    in_all_ns: Array  # by iteration and rank. It is more where the ranks take turns at being last
    host_ns: Array  # by iteration and rank: the host's own work, in the parts whose pace the hosts set


def hidden_idle(sample: Sample, own_ns: Array, hosts: dict[int, HostTime]) -> HiddenIdle:
    """`own_ns` is the devices' time without their waits, by iteration, rank and part."""
    found = HiddenIdle(np.zeros(own_ns.shape), np.zeros(own_ns.shape[:2]), np.zeros(own_ns.shape[:2]))
    for stage in np.unique(sample.stages):
        members = np.flatnonzero(sample.stages == stage)
        of_members = [hosts.get(sample.series.ranks[each]) for each in members]
        sampled = [host for host in of_members if host is not None and not host.on_cpu]
        if not sampled:
            continue
        work_ns, idle_ns = own_ns[:, members], np.array([_idle_ns(host) for host in sampled])
        # Ranks may take turns at being last.
        room_ns = np.sort(idle_ns, axis=0)[-2:].sum(axis=0)
        room_ns *= idle_ns.max(axis=0) > _LEAST_IDLE_SHARE * work_ns.mean(axis=0).max(axis=0)
        last = sampled[int(idle_ns.sum(axis=1).argmax())]
        shares = {id(host): _blocked_shares(host, last) for host in sampled}
        most = np.max(list(shares.values()), axis=0)
        blocked_shares = np.array([shares.get(id(each), most) for each in of_members])
        host_ns = _unblocked_ns(sample.host_ns[:, members], work_ns, blocked_shares)
        needed_ns, waited_ns = np.minimum(host_ns, work_ns + room_ns) * (room_ns > 0), sample.waited_ns[:, members]
        found.ns[:, members] = _hidden_ns(work_ns, host_ns, room_ns, waited_ns.sum(axis=2))
        in_turns_ns = np.clip(needed_ns - work_ns, 0, waited_ns).sum(axis=2)
        for_peers_ns = np.minimum(in_turns_ns, waited_ns.sum(axis=2) - sample.mean_wire_ns)
        found.in_all_ns[:, members] = np.maximum(found.ns[:, members].sum(axis=2), for_peers_ns)
        found.host_ns[:, members] = needed_ns.sum(axis=2)
    return found


def _hidden_ns(work_ns: Array, host_ns: Array, room_ns: Array, waiting_ns: Array) -> Array:
    """A rank stays ahead of the last one by as much as its host has less to do, in each part and in all."""
    hidden_ns = np.clip(np.minimum(host_ns, _if_last_ns(work_ns, host_ns)) - work_ns, 0, room_ns)
    total_ns = work_ns.sum(axis=2)
    most_ns = np.clip(_if_last_ns(total_ns, host_ns.sum(axis=2)) - total_ns, 0, waiting_ns)
    scaled_ns: Array = hidden_ns * np.minimum(1, most_ns / np.maximum(hidden_ns.sum(axis=2), 1))[:, :, None]
    return scaled_ns


def _if_last_ns(work_ns: Array, host_ns: Array) -> Array:
    last = work_ns.argmax(axis=1)[:, None]
    last_work_ns, last_host_ns = (np.take_along_axis(each, last, axis=1) for each in (work_ns, host_ns))
    if_last_ns: Array = last_work_ns - np.maximum(last_host_ns - host_ns, 0)
    return if_last_ns


def _unblocked_ns(host_ns: Array, work_ns: Array, blocked_shares: Array) -> Array:
    """Where a host waits much, only the mean of its work is known. It has no lead left to hide that work behind."""
    usual_ns = host_ns.mean(axis=0) * (1 - blocked_shares)
    if_much_ns = np.where(host_ns > _MOST_WITHOUT_A_WAIT * usual_ns, np.minimum(usual_ns, work_ns), host_ns)
    unblocked_ns: Array = np.where(blocked_shares > _MUCH_BLOCKED, if_much_ns, host_ns * (1 - blocked_shares))
    return unblocked_ns


def _idle_ns(host: HostTime) -> list[float]:
    idle_ns = collections.defaultdict[str, float](float)
    for each in host:
        idle_ns[each.part] += each.exposed_ns * (each.cause != TRANSFER)
    return [idle_ns[part] for part in ALL_PARTS]


def _blocked_shares(host: HostTime, last: HostTime) -> list[float]:
    """A line at which it spends much longer than the last host may wait for the device too, in a way not known."""
    all_ns, blocked_ns = collections.defaultdict[str, float](float), collections.defaultdict[str, float](float)
    for each in host:
        all_ns[each.part] += each.ns
        blocked_ns[each.part] += each.ns * (each.cause in (READ, TRANSFER))
    for (part, _), ns in differences_ns(host, last)[0].items():
        blocked_ns[part] += ns * (ns > _MUCH_LONGER * all_ns[part])
    return [min(1, blocked_ns[part] / all_ns[part]) if all_ns[part] else 0 for part in ALL_PARTS]
