"""Splits each part of an iteration into computing, waiting and idle time, and lists what fills the rest."""

from __future__ import annotations

import collections

from rankprof.analysis.figures.host_time import Hosts, functions_of, may_miss_kernels
from rankprof.analysis.figures.other_work import other_work
from rankprof.analysis.figures.reads import HOST_CAUSES, reads_by_rank
from rankprof.analysis.report import GAP_TO_SLOWEST, Account, Breakdown, Function, Phase, Site
from rankprof.analysis.runs.run import Run
from rankprof.schema import CHECKPOINT, DATA, GC, IO, OPTIMIZER, OTHER, PROFILER, READ, TRANSFER

FEWEST_SAMPLES = 40  # over all ranks
_OF_THE_HOST = (DATA, GC, CHECKPOINT)  # parts in which the device is idle, unless samples show otherwise
_MOST_FUNCTIONS = 10
_LEAST_OTHER_WORK = 0.05  # of an iteration
_FEWEST_FOR_A_FUNCTION = 3  # samples


def breakdown_of(phase: Phase, hosts: Hosts, on_cpu: bool, run: Run) -> Breakdown | None:
    """Samples give each part's idle share, and detail its waiting. They are applied to the part's mean over the run."""
    parts = {name: part for name, part in phase.parts.items() if name != GAP_TO_SLOWEST}
    count = sum(host.count for host in hosts.by_rank.values())
    is_sampled = hosts.is_complete and count >= FEWEST_SAMPLES
    if not parts or not (on_cpu or is_sampled):
        return None
    exposed_ns: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)  # by part and cause
    paused_ns = collections.defaultdict[str, float](float)  # by part
    for rank, reads in () if on_cpu else reads_by_rank(hosts.by_rank).items():
        host, pauses = hosts.by_rank[rank], hosts.pauses_of(rank)
        for each in (*host, *pauses):
            exposed_ns[each.part][each.cause] += round(each.exposed_ns)
        for each in pauses:
            paused_ns[each.part] += each.ns
        for name, lost_ns in reads.lost_ns.items():
            own, total_ns = exposed_ns[name], max(1, sum(exposed_ns[name][cause] for cause in HOST_CAUSES))
            own.subtract({cause: round(own[cause] * lost_ns / total_ns) for cause in HOST_CAUSES})
            own[READ] += round(lost_ns)
    accounts, causes_ns, hides_waiting = {}, collections.defaultdict[str, float](float), run.hides_waiting
    for name, part in parts.items():
        sampled_ns = paused_ns[name] + sum(host.parts_ns.get(name, 0) for host in hosts.by_rank.values())
        own = exposed_ns[name]
        shares = {cause: ns / max(sampled_ns, sum(own.values()), 1) for cause, ns in own.items()}
        if not on_cpu and name in _OF_THE_HOST and (name == GC or not own):
            shares = {IO if name == CHECKPOINT else name: 1 - (part.waiting_ns or 0) / max(part.ns, 1)}
        # While the host is blocked in a transfer, as in a barrier, the device counts as waiting.
        blocked_ns, idle_ns = shares.pop(TRANSFER, 0) * part.ns, sum(shares.values()) * part.ns
        for cause, share in shares.items():
            causes_ns[cause] += share * part.ns
        if run.world_size > 1 and (part.waiting_ns is None or hides_waiting):
            accounts[name] = Account(None, None, idle_ns)
        else:
            waiting_ns = min(max(part.waiting_ns or 0, blocked_ns), part.ns - idle_ns)
            accounts[name] = Account(part.ns - waiting_ns - idle_ns, waiting_ns, idle_ns)
    computing, waiting, idle = zip(*accounts.values())
    whole = Account(None, None, sum(idle)) if None in waiting else Account(sum(computing), sum(waiting), sum(idle))
    causes = {cause: ns for cause, ns in sorted(causes_ns.items(), key=lambda pair: -pair[1]) if ns > 0}
    iteration_ns = sum(part.ns for part in parts.values())
    is_bound = may_miss_kernels(hosts.by_rank.values(), iteration_ns)
    computes_in_other = not on_cpu and (accounts[OTHER].computing_ns or 0) > _LEAST_OTHER_WORK * iteration_ns
    other = other_work(hosts, parts[OTHER].ns) if computes_in_other else None
    return Breakdown(whole, accounts, causes, _functions(hosts, on_cpu) if is_sampled else [], is_bound, other)


def _functions(hosts: Hosts, on_cpu: bool) -> list[Function]:
    """On an accelerator, a function counts only for the time that it leaves the device idle."""
    listed = (OTHER, OPTIMIZER, *_OF_THE_HOST) if on_cpu else (OTHER,)
    times_ns: dict[Site, float] = collections.defaultdict(float)
    counts = collections.Counter[Site]()
    for host in hosts.by_rank.values():
        for each in host:
            if each.part in listed and each.cause != PROFILER and each.exposed_ns:
                times_ns[each.site] += each.exposed_ns / len(hosts.by_rank)
                counts[each.site] += 1
    return [each for each in functions_of(times_ns) if counts[each.site] >= _FEWEST_FOR_A_FUNCTION][:_MOST_FUNCTIONS]
