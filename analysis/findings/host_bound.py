"""A job whose devices idle while its hosts work or wait. Host time that the device hides costs nothing."""

from __future__ import annotations

import collections
import dataclasses
import re
from collections.abc import Iterable, Iterator

from rankprof.analysis.figures.breakdown import FEWEST_SAMPLES
from rankprof.analysis.figures.host_time import (
    HostTime,
    Spent,
    calls_another_process,
    costliest,
    exposed_by_site,
    functions_of,
    is_in_torch,
    may_miss_kernels,
)
from rankprof.analysis.figures.reads import HOST_CAUSES, without_token_reads
from rankprof.analysis.findings.candidate import HOST, OWN_CORE, SHORT_KERNELS, Candidate, Doubt, Words, move_threads
from rankprof.analysis.findings.case import Case
from rankprof.analysis.findings.prefetching import waits_for_room
from rankprof.analysis.findings.shared_loss import lost_alike, shared_loss
from rankprof.analysis.findings.spike import Spike
from rankprof.analysis.findings.turns import loss_in_turns
from rankprof.analysis.report import Function, Site
from rankprof.analysis.wording import listed, ranks, site_text, time_text, up_to
from rankprof.schema import (
    ALLOCATOR,
    CHECKPOINT,
    FORWARDS,
    GC,
    IO,
    LAUNCHING,
    LOCK,
    OTHER,
    PROFILER,
    PYTHON,
    READ,
    RECOMPUTE,
    TRANSFER,
    Frame,
)

# Every job has some idle time, so it takes more of it if no one function of the user's holds it.
_LEAST_SLOWDOWN_IF_SPREAD = 1.25
_LEAST_NS = 5e6
_MOST_IDLE_SHARE = 0.9  # past this, samples are too coarse to say how much the device computes
_MOST_LINES, _LEAST_LISTED = 3, 0.08  # of the idle time
_FEWEST_IDLE = 6  # samples
_STEADY_SHARE = 0.75  # of the sampled iterations
_DOING = {
    PYTHON: "runs Python",
    IO: "sleeps or waits for I/O",
    LOCK: "waits for a lock",
    ALLOCATOR: "frees memory",
    LAUNCHING: "launches kernels on torch-npu's own thread",
}
_ADVICE = {
    PYTHON: "Make that code faster, or run it after the device has been given its work.",
    IO: "Move that call to another thread, or make it less often.",
    LOCK: "Find the thread that it waits for, and move that thread's work to another process.",
    ALLOCATOR: "Remove the call of empty_cache(), which waits for the device and makes it allocate everything again.",
    LAUNCHING: f"Launch fewer kernels, with larger batches or fused operators, and {OWN_CORE}",
}
_IF_REMOTE = "Make the process that it waits for faster, or go on with other work while that runs."
_IF_SPREAD = "Use larger batches, or launch fewer kernels with torch.compile, a fused optimizer or captured graphs."


@dataclasses.dataclass(frozen=True)
class HostBound(Candidate):
    idle_ns: float
    iteration_ns: float
    cause: str
    worst: Function | None
    functions: list[Function]
    is_spread: bool  # the time goes on launching kernels, or on many functions
    on_cpu: bool
    busy_threads: list[str]
    read: Function | None  # where the host waits for the device for longer than the device is idle
    is_steady: bool  # nearly every iteration loses time at the worst line
    waits_for_gil: bool
    ahead: list[int]  # ranks whose devices spend that time in waiting for a peer
    may_miss_kernels: bool
    part_of_turns: str | None = None  # in which the ranks lose that time at different times

    kind, generality, least_slowdown, is_replayed, json_keys = "host_bound", 3, 1.15, False, ("cause",)

    @property
    def explains(self) -> set[str]:
        return {HOST, *filter(None, [self.part_of_turns])}

    @property
    def weight(self) -> float:
        return self.slowdown or 1 / (1 - _MOST_IDLE_SHARE)

    def replaces(self, other: Candidate) -> bool:
        """A line that is always slow is also slower now and then."""
        if self.waits_for_gil and isinstance(other, Spike) and other.busy_threads:
            return True
        if not (self.is_steady and isinstance(other, Spike) and HOST in other.explains):
            return False
        return self.worst is not None and other.site is not None and other.site.location == self.worst.site.location

    def apart_from(self, case: Case, lines: set[Frame | None]) -> Candidate:
        is_named = any(each.site.location in lines for each in self.functions)
        return (is_named and _at_other_lines(case, lines - {None})) or self

    def why_an_upper_bound(self, case: Case, fixed_ns: float) -> str | None:
        return SHORT_KERNELS if self.may_miss_kernels else None

    def whole_ns(self, case: Case) -> float:
        return self.iteration_ns

    def words(self) -> Words:
        doing, idle = "waits for Python's GIL" if self.waits_for_gil else _DOING[self.cause], time_text(self.idle_ns)
        advice = _IF_SPREAD if self.is_spread and self.cause == PYTHON else _ADVICE[self.cause]
        if self.cause in (LOCK, IO) and self.worst is not None and calls_another_process(self.worst.site):
            doing, advice = "waits for another process", _IF_REMOTE
        problem = f"The job {doing} outside the model" if self.on_cpu else f"The device is idle while the host {doing}"
        if self.worst is not None:
            problem += f", {'most of all ' * self.is_spread}at {site_text(*self.worst.site)}"
        waits = "The job waits for " if self.on_cpu else f"The device is idle for {up_to(self.may_miss_kernels)}"
        measured = (
            f"{waits}{self.idle_ns / self.iteration_ns:.0%} "
            f"of the time: {idle} of each {time_text(self.iteration_ns)} iteration."
        )
        # Where the cost is all of the idle time, this would only repeat it.
        differs = self.slowdown is not None and abs(1 - 1 / self.slowdown - self.idle_ns / self.iteration_ns) > 0.02
        evidence = [measured] if differs else []
        evidence += [
            f"{waits}{time_text(each.ns)} per iteration at {site_text(*each.site)}." for each in self.functions
        ]
        if self.part_of_turns is not None:
            evidence.append("Different ranks lose that time in different iterations, and the rest then wait for them.")
        if self.ahead:
            evidence.append(f"On {ranks(self.ahead)}, the host is ahead, so the device waits for its peers instead.")
        if self.read is not None:
            waits = f"The host also waits {time_text(self.read.ns)} for the device at {site_text(*self.read.site)}."
            evidence.append(f"{waits} Without that, it could run ahead and the device would hide this time.")
        if self.waits_for_gil:
            advice = move_threads(self.busy_threads)
        elif self.busy_threads:
            evidence.append(f"Other threads may compete for Python's GIL: {listed(self.busy_threads)}.")
        return Words(
            f"{problem}.", evidence, advice, location=self.worst and self.worst.site.location, other_cost=measured
        )


def _launches_kernels(site: Site) -> bool:
    """Some of torch's functions only pickle, such as `all_gather_object`."""
    return is_in_torch(site) and site.inside is not None and not re.search("_object|^load$", site.inside.function)


def _in_one_module_ns(spent: Iterable[Spent]) -> float:
    """The most idle time in one module. A file's forwards share a name, so their callers tell them apart."""
    by_callers_ns = collections.defaultdict[tuple[Frame, ...], float](float)
    for each in (each for each in spent if each.part in (*FORWARDS, RECOMPUTE)):
        by_callers_ns[tuple(frame for frame in each.stack if frame.function == "forward")[:-1]] += each.exposed_ns
    return max(by_callers_ns.values(), default=0)


def _counts(spent: Spent, on_cpu: bool) -> bool:
    """On the CPU, a host that works is computing. Only one that waits outside the model loses time."""
    if on_cpu:
        return spent.part == OTHER and spent.cause in (IO, LOCK) and not is_in_torch(spent.site)
    # Full collections are a part of their own. The frequent, short ones are a cost of the line that makes the garbage.
    return spent.cause in (*HOST_CAUSES, GC, LAUNCHING) and spent.part not in (CHECKPOINT, GC)


def _long_read(hosts: list[HostTime], idle_ns: float) -> Function | None:
    """Only a lone read is named. With others left, removing it would gain nothing."""
    waits_ns = collections.defaultdict[Site, float](float)
    for each in (each for host in hosts for each in host if each.cause == READ):
        waits_ns[each.site] += each.ns / len(hosts)
    return costliest(waits_ns, max(idle_ns, 0.95 * sum(waits_ns.values())))


def _is_steady(hosts: list[HostTime], site: Site) -> bool:
    iterations = [samples for host in hosts for samples in host.iterations]
    losing = (
        any(each.exposed_ns and each.site.location == site.location for each in samples) for samples in iterations
    )
    return sum(losing) >= _STEADY_SHARE * len(iterations)


def _idle_in_few_samples(case: Case) -> Iterator[Doubt]:
    """A short run that its host bounds gets few samples, since each one delays it. It must not pass for healthy."""
    samples = [each for host in case.hosts.by_rank.values() if not host.on_cpu for each in host]
    idle = sum(each.exposed_ns > 0 and each.cause not in (TRANSFER, PROFILER) for each in samples)
    if idle >= _FEWEST_IDLE and len(samples) / 2 < idle and len(samples) < FEWEST_SAMPLES:
        yield Doubt(
            f"The device was idle in {idle} of {len(samples)} stack samples, so the host may set the pace. "
            f"It takes {FEWEST_SAMPLES} samples to say where, so run the job for longer."
        )


def find(case: Case) -> Iterator[Candidate | Doubt]:
    if not case.sampled_hosts:
        yield from _idle_in_few_samples(case)
    elif (found := _at_other_lines(case, set())) is not None:
        yield found


def _at_other_lines(case: Case, lines: set[Frame | None]) -> HostBound | None:
    hosts, lost_ns = case.sampled_hosts, {}
    on_cpu = any(host.on_cpu for host in hosts.values())
    spent = {
        rank: [each for each in without_token_reads(host) if _counts(each, on_cpu) and each.site.location not in lines]
        for rank, host in hosts.items()
    }
    # `device_sync` explains only what the ranks lose alike. Their samples may give the same idle time different causes.
    for rank, to_reads_ns in lost_alike(case, {rank: case.reads[rank].lost_ns for rank in hosts}).items():
        lost_ns[rank] = collections.defaultdict[str, float](float, {part: -ns for part, ns in to_reads_ns.items()})
        for each in spent[rank]:
            lost_ns[rank][each.part] += each.exposed_ns
    idle_ns, saved_ns = shared_loss(case, dict(lost_ns))
    part_of_turns = None
    if idle_ns < _LEAST_NS or case.slowdown_by(saved_ns) < HostBound.least_slowdown:
        idle_ns, saved_ns, part_of_turns = loss_in_turns(case, spent) or (0, 0, None)
    if saved_ns < _LEAST_NS or (slowdown := case.slowdown_by(saved_ns)) < HostBound.least_slowdown:
        return None
    # A rank that loses far more than the rest would lend them its line.
    typical = [rank for rank in hosts if sum(lost_ns[rank].values()) < 2 * idle_ns] or list(hosts)
    typical = list(hosts) if case.sample.stages.any() or part_of_turns else typical
    by_site = exposed_by_site((each for rank in typical for each in spent[rank]), len(typical))
    worst = costliest(by_site)
    functions = [each for each in functions_of(by_site)[:_MOST_LINES] if each.ns > _LEAST_LISTED * idle_ns]
    is_spread = worst is None or worst.ns < idle_ns / 2 or not functions or functions[0].ns < idle_ns / 2
    is_spread |= worst is not None and _launches_kernels(worst.site)
    if functions and any(frame and frame.function == "forward" for frame in functions[0].site):
        is_spread |= _in_one_module_ns(each for rank in typical for each in spent[rank]) < len(typical) * idle_ns / 3
    causes_ns = collections.Counter[str]()
    for each in (each for rank in typical for each in spent[rank]):
        causes_ns[PYTHON if each.cause == GC else each.cause] += round(each.exposed_ns)
    if (cause := causes_ns.most_common(1)[0][0]) == LAUNCHING:  # that thread runs none of the user's lines
        worst, functions, is_spread = None, [], True
    # A thread waits for the GIL at whichever line it is on. One that sleeps at a single line is doing I/O there.
    gil_ns = sum(each.exposed_ns for rank in typical for each in spent[rank] if each.waits_for_gil) / len(typical)
    if waits_for_gil := (is_spread or worst is None or worst.ns < 0.75 * idle_ns) and gil_ns > idle_ns / 2:
        worst, functions, is_spread = None, [], True
    elif is_spread and slowdown < _LEAST_SLOWDOWN_IF_SPREAD:
        return None
    if not is_spread:  # the little that any job idles between its parts would stay
        named_ns = sum(each.ns for each in functions)
        saved_ns *= min(1, named_ns / sum(by_site.values()))
    is_by_chance = part_of_turns is not None or waits_for_room(worst)  # which ranks are behind
    losing = [rank for rank in hosts if sum(lost_ns[rank].values()) > idle_ns / 3]
    return HostBound(
        losing if case.hosts.has_all_ranks and not is_by_chance else [],
        case.slowdown_by(saved_ns) if saved_ns < _MOST_IDLE_SHARE * case.mean_ns else None,
        min(idle_ns, case.mean_ns),
        case.mean_ns,
        cause,
        worst,
        functions,
        is_spread,
        on_cpu,
        sorted({name for record in case.everyone.records for name in record.texts("busy_threads")}),
        None if is_spread or is_by_chance else _long_read([hosts[rank] for rank in typical], idle_ns),
        worst is not None and _is_steady([hosts[rank] for rank in typical], worst.site),
        waits_for_gil,
        sorted(case.hosts_ahead),
        cause in (PYTHON, LAUNCHING) and may_miss_kernels(hosts.values(), case.mean_ns),
        part_of_turns,
    )
