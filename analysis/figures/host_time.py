"""What one rank's host does in an iteration, from its stack samples, and how much of that its device is idle for."""

from __future__ import annotations

import collections
import copy
import functools
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple, Optional

import numpy as np

from rankprof.analysis.arrays import Array
from rankprof.analysis.figures.transfer_places import TransferPlaces, transfer_places
from rankprof.analysis.figures.weights import weights_of
from rankprof.analysis.readers.facts import CountedStacks
from rankprof.analysis.readers.record import Record
from rankprof.analysis.report import Function, Site, StackProfile
from rankprof.analysis.runs.series import Series
from rankprof.analysis.tables.frames import frames_from, is_torch_file, site_of
from rankprof.schema import (
    ALL_PARTS,
    BACKWARD,
    CHECKPOINT,
    COMPILATION,
    DATA,
    FORWARDS,
    GC,
    IN_PLACE,
    IO,
    LAUNCHING,
    LOCK,
    OPTIMIZER,
    OTHER,
    PROFILER,
    PYTHON,
    READ,
    RECOMPUTE,
    TRANSFER,
    Frame,
    Stacks,
    StackSample,
)

_ASLEEP_SHARE = 0.25  # a thread that runs for less of its time at some line is waiting there
# On Ascend, each of many small reads sleeps until the launching thread answers. One that meets a backlog sleeps more.
_ASLEEP_SHARE_IN_ASCEND_READS = 0.1
_LONG_SAMPLE = 2  # periods. A call that holds Python's GIL gets one such sample, at its end
_STANDARD_ERRORS = 2.5
# A sample stops the host for about this long before it sees the queue, so it misses that much of a kernel.
_UNSEEN_NS = 100e3
_QUICKEST_LAUNCH_NS = 4e3
_MOST_UNSEEN_SHARE = 0.05  # of an iteration
_MOST_RANKS, _MOST_ITERATIONS, _ITERATIONS_IN_ALL = 64, 128, 1024
_WITH_OPERATORS = (*FORWARDS, OPTIMIZER)
_WAITING_FILES = "/threading.py", "/selectors.py", "/multiprocessing/connection.py"
_OTHER_PROCESSES = re.compile(r"/(multiprocessing|ray|zmq|grpc|http|httpx|requests|urllib3)/|/socket\.py$")
_Allocations = dict[str, Optional[dict[str, int]]]  # by phase and part


class Spent(NamedTuple):
    """One sample. On the CPU all of the host's time holds up the job, and on an accelerator only the idle time."""

    part: str
    cause: str
    site: Site
    ns: float
    exposed_ns: float
    stack: tuple[Frame, ...]
    waits_for_gil: bool  # it sleeps at a line that takes no lock, while other threads are busy

    @property
    def waits_for_a_prefetch(self) -> bool:
        """Whether it waits for a batch that another thread or process is making, as a queue or a future does."""
        return self.cause == DATA and any(frame.file.endswith(_WAITING_FILES) for frame in self.stack[-1:])


class HostTime:
    """Its times are weighted so that they add up to a mean iteration."""

    def __init__(
        self, record: Record, phase: str, places: TransferPlaces, numbers: Array, most: int, whole: bool
    ) -> None:
        """`numbers` are the iterations to stand for. Unless `whole`, those that were sampled only in part count too."""
        table, self.on_cpu = record.phases[phase], record.device == "cpu"
        self._places, self._on_ascend = places, record.device.startswith("npu")
        chosen = among(numbers, record.sampled.get(phase, ()))
        chosen = chosen[np.unique(np.linspace(0, len(chosen) - 1, min(len(chosen), most)).round().astype(int))]
        read = {
            each.number: each
            for each in record.stacks(phase, chosen.tolist())
            if (each.whole or not whole) and (self.on_cpu or all(one.idle_ns is not None for one in each.samples))
        }
        read = {number: read[number] for number in chosen.tolist() if number in read}
        times_ns = table["device_ns"][table.numbers.searchsorted(numbers)]
        weights = np.array(weights_of(times_ns, numbers.searchsorted(list(read)).tolist())) / max(len(numbers), 1)
        self._samples = [(weight, each.samples) for weight, each in zip(weights.tolist(), read.values())]
        self._scales = _scales(weights, list(read.values())) if whole else {}
        reads = record.fact_as("reads", CountedStacks)
        self._read_counts = collections.Counter[Site]() if reads is None else reads.by_site()  # in one iteration
        self._reading = {frames_from(each.stack[-1:]) for each in reads.stacks} if reads else set()  # innermost frames
        self._unseen_ns = 0 if self.on_cpu else _UNSEEN_NS
        self._allocations = (record.fact_as("allocations", _Allocations) or {}).get(phase, {})
        self.reads_in_all = None if reads is None else reads.count
        self.count = sum(len(each.samples) for each in read.values())
        sampled = table.take(table.numbers.searchsorted(list(read)))
        self.parts_ns = {part: float(np.nansum(weights * sampled.part_ns(part))) for part in ALL_PARTS}
        self._sampled = sampled
        self.iterations = list(self._described(bool(record.texts("busy_threads"))))

    def _described(self, has_busy_threads: bool) -> Iterator[list[Spent]]:
        # A host that is still gaining on its launching thread has shorter iterations than the device.
        host_ns = sum(weight * each.ns for weight, each in self._weighted_samples())
        stretch = max(1, sum(self.parts_ns.values()) / max(host_ns, 1)) if self._scales else 1
        sites: dict[int, Site] = {}  # by the id of a stack
        running: dict[Site, Array] = collections.defaultdict(lambda: np.zeros(2))
        asleep_shares = collections.defaultdict[Site, float](lambda: _ASLEEP_SHARE)
        for _, samples in self._samples:
            before: Site | None = None
            long_ns = _LONG_SAMPLE * min((each.ns for each in samples), default=0)
            for each in samples:
                site = sites.get(id(each.stack)) or sites.setdefault(id(each.stack), site_of(each.stack))
                # The CPU time is that since the sample before. A thread may also sleep while it waits for its device.
                is_repeat, before = site == before, None if each.idle_ns == 0 else site
                if each.cpu_ns is not None and (is_repeat or each.ns >= long_ns) and each.idle_ns != 0:
                    running[site] += each.cpu_ns, each.ns
                if self._on_ascend and each.cause == READ:
                    asleep_shares[site] = _ASLEEP_SHARE_IN_ASCEND_READS
        asleep = {site for site, (cpu_ns, ns) in running.items() if cpu_ns < asleep_shares[site] * ns}
        for weight, samples in self._samples:
            spent, launching = [], []
            for each in samples:
                site = sites[id(each.stack)]
                if self._waits_for_launches(each, site, asleep, has_busy_threads):
                    each = each._replace(idle_ns=0, starved_in=each.part)
                spent.append(own := self._spent(each, site, weight, asleep, has_busy_threads))
                if each.starved_in is not None:
                    ns = stretch * own.ns
                    launching.append(Spent(each.starved_in, LAUNCHING, Site(None, None), ns, ns, (), False))
            yield spent + launching

    def _waits_for_launches(self, sample: StackSample, site: Site, asleep: set[Site], busy_threads: bool) -> bool:
        """On Ascend, a read waits until the task queue is empty, and an operator until it has room."""
        in_an_operator = sample.cause in (PYTHON, IN_PLACE) and sample.part in _WITH_OPERATORS and is_in_torch(site)
        is_waiting = (sample.cause == READ or in_an_operator) and site in asleep and not busy_threads
        return self._on_ascend and is_waiting and bool(sample.idle_ns)

    def _spent(self, sample: StackSample, site: Site, weight: float, asleep: set[Site], busy_threads: bool) -> Spent:
        cause, waits_for_gil = sample.cause, False
        if cause in (PYTHON, IN_PLACE):
            cause = READ if sample.stack[-1:] in self._reading else PYTHON
        if cause == TRANSFER and not self._places.launching_lines.isdisjoint(sample.stack):
            cause = PYTHON
        elif cause == TRANSFER and sample.idle_ns == 0 and _is_in(sample, "barrier"):
            cause = READ  # it also waits for all the work that is queued
        # In backward, the training thread sleeps while autograd's thread works, or waits for the GIL.
        is_asleep = site in asleep and (self.on_cpu or busy_threads or sample.part not in (BACKWARD, RECOMPUTE))
        if cause not in (COMPILATION, PROFILER, TRANSFER, GC) and sample.part in (DATA, GC, CHECKPOINT):
            cause = IO if sample.part == CHECKPOINT else sample.part
        elif cause == READ and sample.idle_ns and sample.part in self._places.parts and _is_in(sample, "synchronize"):
            cause = TRANSFER  # the compute stream is empty, so it waits for another
        elif (cause == PYTHON or (cause == READ and (self.on_cpu or sample.idle_ns))) and is_asleep:
            cause, waits_for_gil = LOCK if busy_threads else IO, busy_threads
        elif cause == READ and (self.on_cpu or sample.idle_ns):  # nothing was there to wait for
            cause = PYTHON
        weight *= self._scales.get(sample.part, 1)
        exposed_ns = sample.ns if sample.idle_ns is None else sample.idle_ns
        return Spent(sample.part, cause, site, sample.ns * weight, exposed_ns * weight, sample.stack, waits_for_gil)

    def __iter__(self) -> Iterator[Spent]:
        return (each for samples in self.iterations for each in samples)

    def _weighted_samples(self) -> Iterator[tuple[float, StackSample]]:
        return ((weight * self._scales.get(each.part, 1), each) for weight, own in self._samples for each in own)

    def reads_at(self, site: Site) -> int:
        """In the iteration that was counted. One line of the user's may run a whole framework, with many reads."""
        if site.inside is not None and site in self._read_counts:
            return self._read_counts[site]
        at_line = (count for each, count in self._read_counts.items() if each.location == site.location)
        return sum(at_line) if site.inside is None else self._read_counts[Site(site.location, None)]

    @property
    def idle_ns(self) -> float:
        """For how long it leaves its device idle, other than by waiting for a transfer."""
        return sum(each.exposed_ns for each in self if each.cause != TRANSFER)

    @property
    def launching_ns(self) -> float:
        """For how much of that its device waits for torch-npu's launching thread."""
        return sum(each.exposed_ns for each in self if each.cause == LAUNCHING)

    def idle_share_of_variation(self, part: str) -> float:
        """Where the part takes longer than usual, how much of that is idle time."""
        times_ns = np.nan_to_num(self._sampled.part_ns(part))
        idle_ns = [sum(each.idle_ns or 0 for each in own if each.part == part) for _, own in self._samples]
        more_ns = times_ns - times_ns.mean()
        return float(np.clip(more_ns @ idle_ns / max(more_ns @ more_ns, 1), 0, 1))

    @property
    def prefetch_wait_ns(self) -> float:
        """For how long it leaves its device idle in waiting for a prefetcher of the job's own."""
        return sum(each.exposed_ns for each in self if each.part == OTHER and each.waits_for_a_prefetch)

    @functools.cached_property
    def _loader_ns(self) -> tuple[float, float]:
        samples = list(self._weighted_samples())
        return sum(weight * each.loader_idle_ns for weight, each in samples), sum(
            weight * each.ns for weight, each in samples
        )

    @property
    def loader_idle_share(self) -> float:
        """For how much of the time the workers or threads that fetch its batches ahead were seen to be idle."""
        idle_ns, all_ns = self._loader_ns
        return idle_ns / max(all_ns, 1)

    @property
    def loader_busy_ns(self) -> float:
        idle_ns, all_ns = self._loader_ns
        return all_ns - idle_ns

    @property
    def unseen_kernels_ns(self) -> float:
        """How much of its idle time could be filled by kernels that were over before a sample saw them."""
        idle_ns, kernels = (collections.defaultdict[str, float](float) for _ in range(2))  # by part
        for each in self:
            idle_ns[each.part] += each.exposed_ns * (each.cause in (PYTHON, PROFILER, LAUNCHING))
        if self._allocations is None:
            return sum(idle_ns.values())
        kernels.update(self._allocations)
        for weight, sample in self._weighted_samples():
            kernels[sample.part] += (sample.cause == IN_PLACE) * weight * (sample.idle_ns or 0) / _QUICKEST_LAUNCH_NS
        return sum(min(ns, kernels[part] * self._unseen_ns) for part, ns in idle_ns.items())

    @property
    def hidden_work_ns(self) -> float:
        """For how long it seems to work while its device is busy. That includes any wait for room in the queue."""
        return sum(each.ns - each.exposed_ns for each in self if each.cause not in (READ, TRANSFER))

    @property
    def without_launches_ns(self) -> float:
        """Its time in code that launches nothing, and so is not held up even by a full launch queue."""
        return sum(
            weight * each.ns
            for weight, each in self._weighted_samples()
            if each.cause in ((PYTHON, LOCK, IO, GC) if each.part == DATA else (IO, GC))
        )

    def as_lost_by(self, peer: HostTime, idle_ns: float) -> HostTime:
        """A peer's idle time if it were as far behind: this host's own, at the lines that the peer runs too."""
        own_ns, peer_ns = work_by_site(self), work_by_site(peer)
        shares = {site: min(1, peer_ns.get(site, 0) / max(ns, 1)) for site, ns in own_ns.items()}
        shared = self._exposure_times(lambda site: shares.get(site, 0))
        factor = idle_ns / max(shared.idle_ns, 1)
        return shared._exposure_times(lambda _: factor)

    def _exposure_times(self, factor: Callable[[Site], float]) -> HostTime:
        scaled = copy.copy(self)
        scaled.iterations = [
            [each._replace(exposed_ns=factor(each.site) * each.exposed_ns) for each in samples]
            for samples in self.iterations
        ]
        return scaled

    def profile(self, rank: int) -> StackProfile:
        sums: dict[tuple[Frame, ...], Array] = collections.defaultdict(lambda: np.zeros(2))
        for weight, each in self._weighted_samples():
            sums[each.stack] += weight * np.array([each.ns, each.idle_ns or 0])
        times_ns, idle_ns = np.array(list(sums.values())).reshape(-1, 2).T.tolist()
        return StackProfile(rank, list(sums), times_ns, None if self.on_cpu else idle_ns)


def among(numbers: Array, wanted: Iterable[int]) -> Array:
    """Unless it is told that they are unique, numpy takes long over a million numbers."""
    found: Array = np.intersect1d(numbers, np.array(list(set(wanted)), int), assume_unique=True)
    return found


def _is_in(sample: StackSample, function: str) -> bool:
    return any(frame.function == function for frame in sample.stack[-1:])


def _scales(weights: Array, iterations: list[Stacks]) -> dict[str, float]:
    """Chance gives a part too many samples or too few. These factors make them add up to its true time."""
    true_ns, sampled_ns = collections.defaultdict[str, float](float), collections.defaultdict[str, float](float)
    for weight, stacks in zip(weights.tolist(), iterations):
        for part, ns in stacks.host_ns.items():
            true_ns[part] += weight * ns
        for each in stacks.samples:
            sampled_ns[each.part] += weight * each.ns
    return {part: true_ns[part] / ns for part, ns in sampled_ns.items() if ns}


class Hosts:
    """A phase's ranks. Of a large job, an even spread stands for all."""

    def __init__(self, series: Series, also: Iterable[int] = ()) -> None:
        """`also` are ranks to read besides that spread."""
        self.series, records = series, series.records
        places = np.unique(np.linspace(0, len(records) - 1, min(len(records), _MOST_RANKS)).round().astype(int))
        places = np.union1d(places, np.flatnonzero(np.isin(series.ranks, list(also))))
        self._most = min(_MOST_ITERATIONS, max(1, _ITERATIONS_IN_ALL // len(places)))
        self._read: dict[int, HostTime] = {}  # by rank, over all of the iterations
        self._places: dict[int, TransferPlaces] = {}  # by rank
        every = {records[place].rank: self.of(records[place]) for place in places.tolist()}
        self.by_rank = {rank: each for rank, each in every.items() if each.count}
        self.is_complete = len(self.by_rank) == len(every)
        self.has_all_ranks = len(self.by_rank) == len(records)

    def pauses_of(self, rank: int) -> list[Spent]:
        """The overdue ends of iterations that were not chosen for sampling. Each stands only for itself."""
        record, series = self.series.records[self.series.ranks.index(rank)], self.series
        overdue = among(series.numbers, record.overdue(series.phase))
        host = self.of(record, overdue, whole=False) if len(overdue) else ()
        share = len(overdue) / len(series)
        return [each._replace(ns=each.ns * share, exposed_ns=each.exposed_ns * share) for each in host]

    def of(self, record: Record, numbers: Array | None = None, whole: bool = True) -> HostTime:
        series, rank = self.series, record.rank
        if rank not in self._places:
            self._places[rank] = transfer_places(record, series.phase)
        if numbers is not None:
            return HostTime(record, series.phase, self._places[rank], numbers, self._most, whole)
        if rank not in self._read:
            self._read[rank] = self.of(record, series.numbers)
        return self._read[rank]


def may_miss_kernels(hosts: Collection[HostTime], iteration_ns: float) -> bool:
    """If so, their idle time is only an upper bound."""
    return sum(host.unseen_kernels_ns for host in hosts) > _MOST_UNSEEN_SHARE * iteration_ns * len(hosts)


def is_in_torch(site: Site) -> bool:
    return site.inside is not None and is_torch_file(site.inside.file)


def calls_another_process(site: Site) -> bool:
    return site.inside is not None and _OTHER_PROCESSES.search(site.inside.file) is not None


def differences_ns(host: HostTime, peer: HostTime) -> tuple[dict[tuple[str, Site], float], float]:
    """How much longer a host works than its peer: at each line where chance cannot explain it, and elsewhere."""
    sums: dict[tuple[str, Site], Array] = collections.defaultdict(lambda: np.zeros(2))
    for sign, samples in ((1, host), (-1, peer)):
        for each in (each for each in samples if each.cause not in (READ, TRANSFER)):
            sums[each.part, each.site] += sign * each.ns, each.ns**2
    clear = {key: float(ns) for key, (ns, variance) in sums.items() if ns**2 > _STANDARD_ERRORS**2 * variance}
    return clear, float(sum(ns for key, (ns, _) in sums.items() if key not in clear))


def longer_at_shared_lines_ns(host: HostTime, peer: HostTime, most_ratio: float) -> float:
    """How much longer a host works than its peer, at the lines where their times are within that ratio."""
    own_ns, peer_ns = work_by_site(host), work_by_site(peer)
    pairs = ((ns, peer_ns.get(site, 0)) for site, ns in own_ns.items())
    return sum(own - other for own, other in pairs if max(own, other) <= most_ratio * min(own, other))


def work_by_site(spent: Iterable[Spent]) -> dict[Site, float]:
    """A host's time without its waits for the device and for transfers, whether or not the device hides it."""
    return summed_by_site((each.site, each.ns) for each in spent if each.cause not in (READ, TRANSFER))


def exposed_by_site(spent: Iterable[Spent], ranks: int = 1) -> dict[Site, float]:
    return summed_by_site(
        (each.site, each.exposed_ns / ranks) for each in spent if each.cause not in (TRANSFER, PROFILER)
    )


def _blocked_by_site(spent: Iterable[Spent]) -> dict[Site, float]:
    return summed_by_site((each.site, each.ns) for each in spent if each.cause == READ)


def summed_by_site(times_ns: Iterable[tuple[Site, float]]) -> dict[Site, float]:
    sums_ns: dict[Site, float] = collections.defaultdict(float)
    for site, ns in times_ns:
        sums_ns[site] += ns
    return sums_ns


def functions_of(by_site: dict[Site, float]) -> list[Function]:
    """Adds up the lines of each function, and names it by its costliest. The costliest function comes first."""
    members: dict[object, list[Site]] = collections.defaultdict(list)
    for site in sorted(by_site, key=by_site.__getitem__, reverse=True):
        if site.location is not None:
            members[tuple(frame and (frame.file, frame.function) for frame in site)].append(site)
    found = (Function(sites[0], sum(by_site[site] for site in sites)) for sites in members.values())
    return sorted((each for each in found if each.ns > 0), key=lambda each: -each.ns)


def costliest(by_site: dict[Site, float], least_ns: float = 0) -> Function | None:
    """The user's line that holds most of the time, whichever functions of libraries it calls."""
    by_line: dict[Site, float] = collections.defaultdict(float)
    for site, ns in by_site.items():
        by_line[Site(site.location, None)] += ns
    for (location, _), ns in functions_of(by_line)[:1]:
        inside = functions_of({site: own for site, own in by_site.items() if site.location == location})[0]
        if ns > least_ns:
            return Function(inside.site if inside.ns > ns / 2 else Site(location, None), ns)
    return None


def line_that_adds(more: list[Spent], less: list[Spent], least_ns: float) -> Function | None:
    """The line that leaves the device idle for longer in some samples than in others.

    The device also idles at lines that have not changed, once the host has lost its lead. So a line must itself take
    longer, or else be the read at which the host loses that lead.
    """
    idle_ns, work_ns, blocked_ns = (
        _excess_by_site(by_site(more), by_site(less)) for by_site in (exposed_by_site, work_by_site, _blocked_by_site)
    )
    if line := costliest({site: min(ns, work_ns.get(site, 0)) for site, ns in idle_ns.items()}, least_ns):
        return line
    if sum(idle_ns.values()) > least_ns and (line := costliest(work_ns, least_ns)):
        return line._replace(ns=min(line.ns, sum(idle_ns.values())))  # queued work hides some of its own time
    unexplained_ns = sum(idle_ns.values()) - max(0, sum(work_ns.values()))
    read = costliest(blocked_ns, least_ns) if unexplained_ns > least_ns else None
    return read and read._replace(ns=min(read.ns, unexplained_ns))


def _excess_by_site(more: dict[Site, float], less: dict[Site, float]) -> dict[Site, float]:
    return {site: more.get(site, 0) - less.get(site, 0) for site in {**more, **less}}
