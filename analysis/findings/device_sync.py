"""Reads back from the device, at which the host and the device take turns."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterator

from rankprof.analysis.figures.host_time import costliest, may_miss_kernels
from rankprof.analysis.findings.candidate import SHORT_KERNELS, Candidate, Words
from rankprof.analysis.findings.case import Case
from rankprof.analysis.findings.shared_loss import shared_loss
from rankprof.analysis.report import Function, Site
from rankprof.analysis.wording import counted, site_text, time_text, up_to

_LEAST_NS = 2e6
_IF_READ = "Keep those values on the device, and read them once per iteration or less often."
_IF_UNCOUNTED = (
    "If that line reads values back, keep them on the device. "
    "If it copies values to the device, make that tensor once, or copy it with non_blocking=True. "
    "If it only works on the host's tensors, make it faster."
)


@dataclasses.dataclass(frozen=True)
class DeviceSync(Candidate):
    worst: Function  # with the time that the host waits there
    lost_ns: float
    count: int | None  # in an iteration, at that line
    count_in_all: int | None
    may_miss_kernels: bool

    kind, generality, least_slowdown, is_replayed, json_keys = "device_sync", 1, 1.1, False, ("count",)

    def why_an_upper_bound(self, case: Case, fixed_ns: float) -> str | None:
        return SHORT_KERNELS if self.may_miss_kernels else None

    def words(self) -> Words:
        often = "" if self.count is None else f" {counted(self.count, 'time')} per iteration"
        evidence = [
            f"The host waits there for {time_text(self.worst.ns)} per iteration. "
            f"The device is then idle for {up_to(self.may_miss_kernels)}{time_text(self.lost_ns)} "
            "while the host catches up."
        ]
        if self.count is not None and self.count_in_all != self.count:
            evidence.append(f"The job made {self.count_in_all} such reads in all, in the iteration that was counted.")
        site, why, advice = self.worst.site, " to read a value back", _IF_READ
        if _calls(site, "synchronize") or _calls(site, "barrier"):
            why, advice = "", "Remove that call, or make it once per iteration or less often."
        elif self.count is None:
            why, advice = "", _IF_UNCOUNTED
        problem = f"The host waits for the device{often}{why}, at {site_text(*site)}."
        return Words(problem, evidence, advice, location=site.location)


def _calls(site: Site, function: str) -> bool:
    return site.inside is not None and site.inside.function == function


def are_the_same_reads(other: Candidate, site: Site | None, slowdown: float) -> bool:
    """Whether a slowdown at a site, which grows or comes now and then, is most of what the other's reads cost."""
    is_there = isinstance(other, DeviceSync) and site is not None and site.location == other.worst.site.location
    return is_there and slowdown - 1 > (other.weight - 1) / 2


def find(case: Case) -> Iterator[Candidate]:
    reads = case.reads
    if not any(each.blocked_ns for each in reads.values()):
        return
    lost_ns, saved_ns = shared_loss(case, {rank: each.lost_ns for rank, each in reads.items()})
    losing = [rank for rank, each in reads.items() if sum(each.lost_ns.values()) > lost_ns / 3]
    blocked_ns, idle_after_ns = collections.defaultdict[Site, float](float), collections.defaultdict[Site, float](float)
    for own in (reads[rank] for rank in losing):
        for site, ns in own.blocked_ns.items():
            blocked_ns[site] += ns / len(losing)
            idle_after_ns[site] += own.idle_after_ns.get(site, 0)
    # The longest wait is at the first read after backward, which need not be the read that leaves the device idle.
    if lost_ns < _LEAST_NS or (worst := costliest(idle_after_ns)) is None:
        return
    worst = worst._replace(ns=sum(ns for site, ns in blocked_ns.items() if site.location == worst.site.location))
    counted_on = max((case.sampled_hosts[rank] for rank in losing), key=lambda host: host.reads_at(worst.site))
    count, count_in_all = counted_on.reads_at(worst.site) or None, counted_on.reads_in_all
    # Even the last rank to come to a barrier waits for it.
    saved_ns += min(each.in_collective_ns.get(worst.site, 0) for each in reads.values())
    named = losing if case.hosts.has_all_ranks else []
    is_bound = may_miss_kernels(case.sampled_hosts.values(), case.mean_ns)
    yield DeviceSync(named, case.slowdown_by(saved_ns), worst, lost_ns, count, count_in_all, is_bound)
