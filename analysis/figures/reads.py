"""What a rank loses by reading from its device while work is queued there.

The host waits in the read, and the device then idles until the host has caught up. Without the read the host would be
ahead by the time that it spent there. So the loss is that time or the idle time that follows, whichever is less.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Container
from typing import NamedTuple

import numpy as np

from rankprof.analysis.figures.host_time import HostTime, Spent, summed_by_site
from rankprof.analysis.report import Site
from rankprof.schema import (
    ALLOCATOR,
    BACKWARD,
    DECODE,
    FORWARDS,
    GENERATION,
    IO,
    LOCK,
    PREFILL,
    PYTHON,
    READ,
    RECOMPUTE,
    TRANSFER,
    Frame,
)

HOST_CAUSES = (PYTHON, IO, LOCK, ALLOCATOR)  # of idle time, that no more particular finding accounts for
_IN_THE_MODEL = (*FORWARDS, BACKWARD, RECOMPUTE)
_READ_EACH_TOKEN = (GENERATION, PREFILL, DECODE)  # they must, to know when to stop
_REPEATED = 1.5  # times in an iteration
_MANY_IN_A_ROW = 8  # more than a line of logging makes. Only the first has much to wait for, so samples show just one


class Reads(NamedTuple):
    blocked_ns: dict[Site, float]
    lost_ns: dict[str, float]  # by part
    idle_after_ns: dict[Site, float]  # until the next read that the samples show
    reading: dict[tuple[Frame, ...], Site]  # by innermost frame. The user's line may be the call of a whole model
    in_collective_ns: dict[Site, float]  # where the read is a barrier, which then waits for its own transfer


def reads_by_rank(hosts: dict[int, HostTime]) -> dict[int, Reads]:
    """A read that seldom has much to wait for shows as one in only some samples, so all ranks' are searched first."""
    reads = {rank: _reads_of(host, {}) for rank, host in hosts.items()}
    reading = {frame: site for each in reads.values() for frame, site in each.reading.items()}
    return {rank: _reads_of(host, dict(reading)) for rank, host in hosts.items()} if reading else reads


def _reads_of(host: HostTime, reading: dict[tuple[Frame, ...], Site]) -> Reads:
    """Most loops read their loss once in an iteration. A read counts only inside the model, or if it is repeated."""
    runs = collections.Counter[Site]()
    for samples in host.iterations:
        sites = (each.cause == READ and each.part not in _READ_EACH_TOKEN and each.site for each in samples)
        runs.update(site for site, _ in itertools.groupby(sites) if site)
    blocked_ns: dict[Site, float] = collections.defaultdict(float)
    repeats: dict[str, float] = collections.defaultdict(lambda: 1)  # by part: the most reads that one line makes
    following_ns: dict[tuple[str, Site], float] = collections.defaultdict(float)  # idle time, by part and site
    idle_ns: dict[tuple[str, Site], float] = collections.defaultdict(float)
    for samples in host.iterations:
        follows_a_read = False
        for each in samples:
            if each.part in _READ_EACH_TOKEN:
                follows_a_read = False
            elif each.cause == READ:
                seen, counted = runs[each.site] / len(host.iterations), host.reads_at(each.site)
                is_repeated = seen >= _REPEATED or counted >= _MANY_IN_A_ROW
                follows_a_read = is_repeated or each.part in _IN_THE_MODEL
                if follows_a_read:
                    blocked_ns[each.site] += each.ns
                    reading[each.stack[-1:]] = each.site
                    repeats[each.part] = max(repeats[each.part], seen, counted)
            elif each.cause in HOST_CAUSES:
                follows_a_read |= each.stack[-1:] in reading  # the sample came just as that read returned
                idle_ns[each.part, each.site] += each.exposed_ns
                following_ns[each.part, each.site] += each.exposed_ns * follows_a_read
    lost_ns: dict[str, float] = collections.defaultdict(float)
    for part in [part for part, count in repeats.items() if count >= _REPEATED]:
        repeats[part] = max(repeats[part], _repeats_by_first_read(host, part, blocked_ns))
    for (part, site), ns in following_ns.items():
        # Samples miss many reads. Where a line reads again and again, only what precedes its first is spared.
        lost_ns[part] += max(ns, idle_ns[part, site] * (1 - 1 / repeats[part])) if ns else 0
    # A read returns some time after the device has run dry, and the host would be spared that too.
    returning_ns = sum(each.exposed_ns for each in host if each.cause in HOST_CAUSES and each.stack[-1:] in reading)
    share = min(1, (sum(blocked_ns.values()) + returning_ns) / max(sum(lost_ns.values()), 1))
    in_barriers = (each for each in host if each.cause == TRANSFER and each.site in blocked_ns)
    in_collective_ns = summed_by_site((each.site, each.exposed_ns) for each in in_barriers)
    lost_ns = {part: ns * share for part, ns in lost_ns.items()}
    return Reads(blocked_ns, lost_ns, _idle_after(host, reading), reading, in_collective_ns)


def _repeats_by_first_read(host: HostTime, part: str, sites: Container[Site]) -> float:
    """Sparse samples show few of many reads. If the first comes after a tenth of the idle time, there are about ten.

    Samples often miss the first read, so this goes by the iterations in which they show it early.
    """
    shares, part_ns, idle_ns = [], 0.0, 0.0
    for samples in host.iterations:
        own = [each for each in samples if each.part == part]
        firsts = (at for at, each in enumerate(own) if each.cause == READ and each.site in sites)
        shares += [(at + 0.5) / len(own) for at in itertools.islice(firsts, 1)]
        part_ns += sum(each.ns for each in own)
        idle_ns += sum(each.exposed_ns for each in own)
    return idle_ns / max(float(np.quantile(shares, 0.25)) * part_ns, 1)


def without_token_reads(host: HostTime) -> list[Spent]:
    """Its samples, less those at a line that reads each token back. Returning from that read is no work to speed up."""
    reading = {each.stack[-1:] for each in host if each.cause == READ and each.part in _READ_EACH_TOKEN}
    return [each for each in host if each.part not in _READ_EACH_TOKEN or each.stack[-1:] not in reading]


def _idle_after(host: HostTime, reading: dict[tuple[Frame, ...], Site]) -> dict[Site, float]:
    idle_ns: dict[Site, float] = collections.defaultdict(float)
    for samples in host.iterations:
        last = None
        for each in samples:
            last = reading.get(each.stack[-1:], None if each.cause == READ else last)
            if last is not None and each.cause in HOST_CAUSES:
                idle_ns[last] += each.exposed_ns
    return idle_ns
