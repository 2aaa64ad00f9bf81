"""A job that waits for its data. One rank that waits longer than its peers is a `SlowRank`."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from rankprof.analysis.arrays import Array
from rankprof.analysis.figures.host_time import HostTime, costliest, exposed_by_site
from rankprof.analysis.findings.candidate import MEAN_COST, Candidate, Words
from rankprof.analysis.findings.case import Case
from rankprof.analysis.findings.pauses import epoch_start_ns
from rankprof.analysis.findings.prefetching import prefetching
from rankprof.analysis.findings.shared_loss import saved_without_ns, shared_loss, waits_in_ns
from rankprof.analysis.readers.facts import Fetches
from rankprof.analysis.replay.sample import KINDS
from rankprof.analysis.replay.work import Work
from rankprof.analysis.report import FEWEST_ITERATIONS, Function, Site
from rankprof.analysis.runs.series import Series
from rankprof.analysis.tables.frames import location_in
from rankprof.analysis.wording import (
    counted,
    ranks,
    sentence,
    site_text,
    subject,
    time_text,
)
from rankprof.schema import DATA, INFERENCE, OTHER

MORE_WORKERS = "Give the DataLoader more workers (num_workers, prefetch_factor), or keep the data on a local disk."
_MOST_RANKS = 8  # whose stacks are read
_STANDARD_ERRORS = 3
_MOST_SHARE = 0.999
_SLIGHT_SHARE = 0.2  # of the job's wait, for what one rank adds to it
_LEAST_OWN_LOADER_NS = 2e6


@dataclasses.dataclass(frozen=True)
class DataLoading(Candidate):
    data_ns: float  # in an iteration
    iteration_ns: float
    line: Function | None
    is_own_function: bool  # most of the time is in a function of the job's, and not in a DataLoader
    waits_for_a_prefetch: bool  # that function mostly does
    behind: list[int]  # the ranks that wait most, if the others' loaders may be as slow

    kind, generality, least_slowdown = "data_loading", 3, 1.15

    @property
    def explains(self) -> set[str]:
        return {DATA, *[OTHER] * self.is_own_function}

    def replaces(self, other: Candidate) -> bool:
        """A loader that is always too slow is also slower now and then, and a little slower on one rank."""
        if self.ranks and set(other.ranks) - set(self.ranks):
            return False
        if not self.ranks and other.kind == self.kind and other.generality == 0:
            return 1 - 1 / other.weight < _SLIGHT_SHARE * (1 - 1 / self.weight)
        is_a_pause = other.kind == "spike" and other.explains == {DATA}
        return other.fits_a_slow_loader or (is_a_pause and self.weight / other.weight >= self.least_slowdown)

    def whole_ns(self, case: Case) -> float:
        return self.iteration_ns

    def words(self) -> Words:
        who = subject(self.ranks, None, "waits", "wait") if self.ranks else "the job waits"
        evidence = [f"An iteration waits {time_text(self.data_ns)} for its batch."]
        if self.behind:
            others = "No other rank is seen to have a loader that is quick enough for the job."
            evidence.append(f"Most of that is on {ranks(self.behind)}. {others}")
        at, advice = "" if self.line is None else f" at {site_text(*self.line.site)}", MORE_WORKERS
        if self.is_own_function:
            evidence.append("That code counts as data loading because its result is passed to the model.")
            advice = "Move that code into a DataLoader with workers, or fetch the next batch on another thread."
            if self.waits_for_a_prefetch:
                advice = "Make whatever prepares those batches faster, or give it more threads or processes."
        return Words(
            sentence(f"{who} for data loading{at}"), evidence, advice, location=self.line and self.line.site.location
        )


@dataclasses.dataclass(frozen=True)
class EpochStart(Candidate):
    starts: int
    start_ns: float
    line: Function | None
    is_always: bool  # every iteration starts an epoch

    kind, generality, is_replayed = "data_loading", 1, False

    @property
    def explains(self) -> set[str]:
        return {DATA, *[OTHER] * self.is_always}  # there, stopping the workers is a cost of every iteration too

    def words(self) -> Words:
        evidence = [f"A loader started a new epoch {counted(self.starts, 'time')} after warm-up."]
        evidence += [] if self.line is None else [f"The job waits at {site_text(*self.line.site)}."]
        problem = f"The job waits {time_text(self.start_ns)} for its data at the start of each epoch."
        advice = "Pass persistent_workers=True to keep the DataLoader's workers alive, or make the epochs longer."
        if self.is_always:
            problem = f"The job waits {time_text(self.start_ns)} for a DataLoader that starts anew in every iteration."
            advice = "Make its iterator once, outside the loop, or pass persistent_workers=True."
        return Words(problem, evidence, advice, MEAN_COST, self.line and self.line.site.location)


@dataclasses.dataclass(frozen=True)
class LoadingBetweenCalls(Candidate):
    """In inference, the wait is in no iteration."""

    data_ns: float
    cycle_ns: float  # from the start of a call to the start of the next
    site: Site

    kind, generality, least_slowdown, is_replayed = "data_loading", 3, DataLoading.least_slowdown, False

    def whole_ns(self, case: Case) -> float:
        return self.cycle_ns

    def words(self) -> Words:
        who = subject(self.ranks, None, "waits", "wait") if self.ranks else "the job waits"
        at = "" if self.site.location is None else f" at {site_text(*self.site)}"
        evidence = [f"A call waits {time_text(self.data_ns)} for its batch. That is not in the iterations' times."]
        cost = "This costs {share} of the time: {lost} of the {whole} from one call to the next."
        return Words(sentence(f"{who} for data loading{at}"), evidence, MORE_WORKERS, cost, self.site.location)


def _between_calls(series: Series) -> Iterator[LoadingBetweenCalls]:
    """A fetch costs nothing while the device is still running the last call."""
    fetches = [record.fact_as("fetches_between_calls", Fetches) for record in series.records]
    between_ns, cycles_ns = series.between_ns(), series.cycle_ns()
    lost_ns = np.minimum([0 if each is None else each.mean_ns for each in fetches], between_ns)
    if (worst := fetches[int(lost_ns.argmax())]) is not None and not series.calls_overlap:
        waiting = [rank for rank, ns in zip(series.ranks, lost_ns) if ns > lost_ns.max() / 3]
        yield LoadingBetweenCalls(
            waiting if len(waiting) < len(series.ranks) else [],
            float(cycles_ns.max() / max((cycles_ns - lost_ns).max(), 1)),
            float(lost_ns.max()),
            float(cycles_ns.max()),
            Site(location_in(worst.stack), None),
        )


def _line(case: Case, named: list[int], part: str, numbers: Array | None = None) -> Function | None:
    records = [each for each in case.everyone.records if not named or each.rank in named][:_MOST_RANKS]
    hosts = (case.hosts.of(record, numbers, whole=numbers is None) for record in records)
    loading = (each for host in hosts for each in host if each.cause == DATA and each.part == part)
    return costliest(exposed_by_site(loading, len(records)))


def _exposed_ns(host: HostTime, part: str) -> float:
    return sum(each.exposed_ns for each in host if each.cause == DATA and each.part == part)


class _Waits(NamedTuple):
    saved_ns: float = 0  # without them
    ns: float = 0  # in an iteration
    ranks: Sequence[int] = ()  # that are to blame, unless all are
    behind: Sequence[int] = ()


def _in_loaders(case: Case) -> _Waits:
    if case.work is None:  # without a replay, only what like ranks all lose is known to hold up the job
        means_ns = np.nan_to_num(case.everyone.part_ns(DATA))[case.stolen_ns == 0].mean(axis=0).tolist()
        data_ns, saved_ns = shared_loss(case, {rank: {DATA: ns} for rank, ns in zip(case.everyone.ranks, means_ns)})
        return _Waits(saved_ns, data_ns)
    return _replayed(case, case.work, DATA, 0)


def _replayed(case: Case, work: Work, part: str, rest_ns: float) -> _Waits:
    """Of the waits that are all of a part but `rest_ns`."""
    waits_ns, kind = waits_in_ns(case, part, rest_ns), KINDS.index(part)
    if not work.own_ns[:, :, kind].any() or not waits_ns.any():
        return _Waits()
    means_ns = waits_ns.mean(axis=0)
    least_ns = means_ns.max() / 4
    ahead = [rank for rank, host in case.hosts_ahead.items() if _exposed_ns(host, part) > least_ns]
    waiting = np.flatnonzero((means_ns > least_ns) | np.isin(case.series.ranks, ahead))
    lead_ns = means_ns[waiting].mean() - np.delete(means_ns, waiting).max(initial=0)
    if lead_ns < _STANDARD_ERRORS * waits_ns.std() / np.sqrt(len(waits_ns)):  # the others have only been lucky
        waiting = np.arange(len(means_ns))
    named = case.ranks_at(waiting) if len(waiting) < len(means_ns) and case.sample.has_all_ranks else []

    def without(positions: Array) -> _Waits:
        saved_ns = saved_without_ns(case, work, part, rest_ns, positions)
        return _Waits(saved_ns, float(waits_ns[:, positions].max(axis=1).mean()))

    waits = without(waiting)
    loaders = prefetching(case, named, part)
    if loaders is not None and loaders.most_slowdown < case.slowdown_by(waits.saved_ns):
        return without(np.arange(len(means_ns)))._replace(behind=named)
    if loaders is not None and loaders.as_slow:
        named = sorted([*named, *loaders.as_slow])
        waits = without(np.flatnonzero(np.isin(case.series.ranks, named)))
    return waits._replace(ranks=named)


def _in_own_functions(case: Case) -> _Waits:
    hosts = case.sampled_hosts
    lost_ns = {rank: {OTHER: _exposed_ns(host, OTHER)} for rank, host in hosts.items()}
    last = max(hosts.values(), key=lambda host: host.prefetch_wait_ns, default=None)
    if last is None:
        return _Waits()
    # Each iteration waits for whichever prefetcher is behind, which the part's times show better than samples do.
    if case.work is not None and last.prefetch_wait_ns > max(own[OTHER] for own in lost_ns.values()) / 2:
        waits = _replayed(case, case.work, OTHER, max(0, last.parts_ns[OTHER] - _exposed_ns(last, OTHER)))
    else:
        own_ns, saved_ns = shared_loss(case, lost_ns)
        waits = _Waits(saved_ns, own_ns)
    return waits if waits.ns >= _LEAST_OWN_LOADER_NS else _Waits()


def find(case: Case) -> Iterator[Candidate]:
    series = case.everyone
    if len(series) < FEWEST_ITERATIONS or not case.mean_ns:
        return
    if series.phase == INFERENCE:
        yield from _between_calls(series)
    in_loaders, own = _in_loaders(case), _in_own_functions(case)
    slowdown = case.slowdown_by(min(in_loaders.saved_ns + own.saved_ns, case.mean_ns * _MOST_SHARE))
    starts_ns = epoch_start_ns(series)
    at_starts = case.slowdown_by(float(starts_ns.mean()))
    is_always = bool(starts_ns.all())
    if at_starts >= EpochStart.least_slowdown and (is_always or slowdown / at_starts < DataLoading.least_slowdown):
        line, start_ns = (
            _line(case, [], DATA, series.numbers[starts_ns > 0]),
            float(np.median(starts_ns[starts_ns > 0])),
        )
        yield EpochStart(
            [], slowdown if is_always else at_starts, int(np.sum(starts_ns > 0)), start_ns, line, is_always
        )
    elif slowdown >= DataLoading.least_slowdown:
        is_own = own.ns > in_loaders.ns
        larger = own if is_own else in_loaders
        named, behind = list(larger.ranks), list(larger.behind)
        line = _line(case, named or behind, OTHER if is_own else DATA)
        prefetches = is_own and any(host.prefetch_wait_ns > own.ns / 4 for host in case.sampled_hosts.values())
        yield DataLoading(named, slowdown, in_loaders.ns + own.ns, case.mean_ns, line, is_own, prefetches, behind)
