"""Pauses: garbage collection, checkpoints, one rank's evaluation, and iterations far longer than those round them."""

from __future__ import annotations

import collections
import dataclasses
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rankprof.analysis.arrays import Array
from rankprof.analysis.figures.host_time import line_that_adds
from rankprof.analysis.findings.candidate import (
    HOST,
    LEAST_SLOWDOWN,
    MEAN_COST,
    TRANSFERS,
    Candidate,
    Doubt,
    Words,
    move_threads,
)
from rankprof.analysis.findings.case import Case
from rankprof.analysis.findings.data_loading import MORE_WORKERS
from rankprof.analysis.findings.device_sync import are_the_same_reads
from rankprof.analysis.findings.inside import look_inside
from rankprof.analysis.findings.pauses import (
    FEWEST_SPIKES,
    LEAST_PAUSE_NS,
    NEIGHBOURS,
    excess_ns,
    period_of,
    without_pauses_ns,
)
from rankprof.analysis.findings.steal import stealing_text, stolen_pauses
from rankprof.analysis.readers.facts import CountedStack
from rankprof.analysis.replay.sample import KINDS
from rankprof.analysis.replay.work import MODEL, OCCASIONAL
from rankprof.analysis.report import FEWEST_ITERATIONS, Site
from rankprof.analysis.runs.series import Series
from rankprof.analysis.tables.frames import counts_by_site
from rankprof.analysis.wording import (
    part_name,
    percent_text,
    ranks,
    site_text,
    time_text,
)
from rankprof.schema import CHECKPOINT, DATA, GC, OPTIMIZER, OTHER, TRANSFER

_GLARING_NS, _LONE_NS = 100e6, 250e6
_LEAST_GLARING_SLOWDOWN = 1.02
_MOST_FIRST_COLLECTIONS = 2  # iterations
_LONGEST_FIRST_COLLECTION_NS = 1e9
_MOST_EXAMINED = 200
_MOST_RANKS = 4  # whose stacks are read
_ADVICE = {
    GC: "Call gc.freeze() and gc.disable() after set-up, and gc.collect() on all ranks at once now and then.",
    CHECKPOINT: "Save asynchronously, or less often.",
    DATA: MORE_WORKERS,
}


class _Cause(NamedTuple):
    name: str | None  # a kind of work, or another phase
    paused: list[tuple[int, ...]]  # in each of some pauses, the ranks that were busy with it
    is_phase: bool = False
    inside: str | None = None  # a span or a module
    is_transfer: bool = False  # all ranks wait longer for communication


@dataclasses.dataclass(frozen=True)
class Spike(Candidate):
    found: _Cause
    iterations: int
    of_iterations: int
    pause_ns: float  # the median
    period: int | None
    worst_iteration: int
    site: Site | None  # at which the host pauses, or asks for a collection
    busy_threads: list[str]  # that hold Python's GIL during the pauses

    kind, generality, least_slowdown, is_replayed, json_keys = "spike", 2, _LEAST_GLARING_SLOWDOWN, False, ("cause",)

    @property
    def cause(self) -> str | None:
        return self.found.name

    @property
    def explains(self) -> set[str]:
        is_in_the_hosts_code = self.site is not None and self.cause not in (*OCCASIONAL, DATA)
        if self.found.is_transfer:
            return {TRANSFERS}
        return {*([] if self.cause is None else [self.cause]), *[HOST] * is_in_the_hosts_code}

    @property
    def fits_a_slow_loader(self) -> bool:
        """Slow workers deliver in bursts."""
        return self.cause == DATA and self.iterations > self.of_iterations / 9

    @property
    def is_a_first_collection(self) -> bool:
        """Python collects once some time after large imports. That shows only in a short run."""
        paused = [rank for each in self.found.paused for rank in each]
        is_once = self.iterations <= _MOST_FIRST_COLLECTIONS and len(paused) == len(set(paused))
        return self.cause == GC and self.site is None and is_once and self.pause_ns < _LONGEST_FIRST_COLLECTION_NS

    def replaces(self, other: Candidate) -> bool:
        """Collections or checkpoints that grow longer are in its cost already, and so are reads at its line."""
        is_theirs = other.kind == "drift" and self.cause in OCCASIONAL and self.cause in other.explains
        return (is_theirs and self.weight > other.weight) or are_the_same_reads(other, self.site, self.weight)

    def as_a_doubt(self) -> Doubt:
        said = self.words()
        return Doubt(f"{said.problem} That is {1 - 1 / self.weight:.1%} of the time. {said.evidence[0]}", is_minor=True)

    def whole_ns(self, case: Case) -> float:
        return float(case.everyone.slowest_ns.mean())

    def words(self) -> Words:
        problem = f"{self.iterations} of {self.of_iterations} iterations paused for about {time_text(self.pause_ns)}"
        evidence = [f"The {'longest ' * (self.iterations > 1)}pause was in iteration {self.worst_iteration}."]
        paused = set[int]().union(*self.found.paused)
        if self.period is not None and self.period > 1:
            evidence[0] += f" The pauses come every {self.period} iterations."
        if self.found.inside is not None:
            evidence.append(f"Most of a pause is in {self.found.inside}.")
        if len(paused) > 1 and not self.ranks:
            evidence.append(f"The pauses were on {ranks(paused)}, and no rank is to blame more than another.")
        if self.found.is_phase:
            busy = f"only {ranks(self.ranks)} ran" if self.ranks else "some ranks ran more"
            advice = f"Share {self.cause} evenly between all ranks, or run it less often or in a job of its own."
            return Words(f"{problem} while {busy} {self.cause}.", evidence, advice, MEAN_COST)
        if self.found.is_transfer:
            advice = "Look for a large transfer in those iterations, or for other traffic on the network."
            return Words(f"{problem}, waiting for communication.", evidence, advice, MEAN_COST)
        problem += "" if self.cause is None else f" in {part_name(self.cause)}"
        problem += f" on {ranks(self.ranks)}" * bool(self.ranks)
        advice = f"Find what else runs in iteration {self.worst_iteration}, such as logging or another job."
        if self.found.inside is not None:
            advice = f"Run {self.found.inside} less often, or in the background."
        advice = _ADVICE.get(self.cause or "", advice)
        if self.site is not None and self.cause == GC:
            problem += f". The job itself asks for it, at {site_text(*self.site)}"
            advice = "Remove that call, or make it far less often."
        elif self.site is not None:
            problem += f", at {site_text(*self.site)}"
            advice = _ADVICE.get(self.cause or "", "Run that code less often, or in the background.")
        elif self.busy_threads:
            problem, advice = f"{problem}, waiting for Python's GIL", move_threads(self.busy_threads)
        return Words(f"{problem}.", evidence, advice, MEAN_COST, self.site and self.site.location)


def find(case: Case) -> Iterator[Candidate | Doubt]:
    series = case.everyone
    if len(series) < FEWEST_ITERATIONS:
        return
    rest_ns = without_pauses_ns(series)
    for lost_ns, cause in itertools.chain(_occasional(case), _other_phases(series)):
        rest_ns -= lost_ns
        is_telling = len(series) > NEIGHBOURS or lost_ns.all()  # a very short run cannot say how rare a pause is
        if is_telling and (spike := _spike(case, cause, lost_ns)).weight >= LEAST_SLOWDOWN:
            yield spike.as_a_doubt() if spike.is_a_first_collection else spike
    if not (lost_ns := excess_ns(rest_ns)).any() or _only_let_others_catch_up(series, lost_ns):
        return
    is_stolen, hosts = stolen_pauses(series, lost_ns)
    if _is_worth_naming(series, stolen_ns := lost_ns * is_stolen):
        pause = time_text(float(np.median(lost_ns[is_stolen])))
        often = f"{is_stolen.sum()} of {len(series)} iterations paused for about {pause}"
        share = percent_text(stolen_ns.sum() / series.slowest_ns.sum())
        why = stealing_text(hosts)
        yield Doubt(f"{often} {why}. That is {share} of the time, and dedicated cores would avoid it.", is_minor=True)
    lost_ns = lost_ns - stolen_ns
    for own_ns in _outside_the_model(case, lost_ns):
        lost_ns = lost_ns - own_ns
        yield _spike(case, _cause(case, own_ns), own_ns)
    if not lost_ns.any():
        return
    spike = _spike(case, _cause(case, lost_ns), lost_ns)
    if _is_worth_naming(series, lost_ns):
        yield spike
    elif len(_glaring_ns(series, lost_ns)):
        yield spike.as_a_doubt()


def _outside_the_model(case: Case, lost_ns: Array) -> Iterator[Array]:
    """The pauses in each such part need a fix of their own, unless a busy thread causes them wherever the job is."""
    parts = [part for part in (DATA, OPTIMIZER, OTHER) if part in case.parts_without_waits]
    if not lost_ns.any() or not parts or any(record.texts("busy_threads") for record in case.everyone.records):
        return
    rows = np.flatnonzero(lost_ns)
    shares = np.array([_growth_ns(case.everyone, part, rows).max(axis=1) for part in parts]) / lost_ns[rows]
    for index, share in enumerate(shares):
        own_ns = np.zeros(len(lost_ns))
        own_ns[rows] = lost_ns[rows] * (shares.argmax(axis=0) == index) * (share > 1 / 4)
        if own_ns[rows] @ share > own_ns.sum() / 2 and _is_worth_naming(case.everyone, own_ns):
            yield own_ns


def _growth_ns(series: Series, part: str, rows: Array) -> Array:
    """By those iterations and by rank: how much longer than usual the part took."""
    part_ns = np.nan_to_num(series.part_ns(part), copy=False)
    more_ns: Array = part_ns[rows] - np.median(part_ns[:: len(part_ns) // 1000 + 1], axis=0)
    return more_ns


def _only_let_others_catch_up(series: Series, lost_ns: Array) -> bool:
    """Ranks that meet only now and then wait there for the slowest. It never pauses, and takes as long in all."""
    totals_ns, is_paused = series.time_ns.sum(axis=0), lost_ns > 0
    paused_ns = series.time_ns[is_paused].sum(axis=0)
    more_ns = paused_ns - (totals_ns - paused_ns) * is_paused.sum() / max(np.sum(~is_paused), 1)
    return bool(((more_ns < lost_ns.sum() / 10) & (totals_ns.max() - totals_ns < lost_ns.sum() / 4)).any())


def _glaring_ns(series: Series, lost_ns: Array) -> Array:
    return np.asarray(lost_ns[lost_ns > max(_GLARING_NS, 2 * np.median(series.slowest_ns))])


def _is_worth_naming(series: Series, lost_ns: Array) -> bool:
    """A busy host stretches the odd iteration of any job, so it takes several, or very long ones."""
    total_ns, glaring_ns = series.slowest_ns.sum(), _glaring_ns(series, lost_ns)
    slowdown = total_ns / max(total_ns - lost_ns.sum(), 1)
    if len(glaring_ns) > 1 or glaring_ns.sum() > _LONE_NS:
        return bool(slowdown >= _LEAST_GLARING_SLOWDOWN)
    return bool(slowdown >= LEAST_SLOWDOWN and np.count_nonzero(lost_ns) >= FEWEST_SPIKES)


def _ranks_in(series: Series, paused: Array) -> list[tuple[int, ...]]:
    return [tuple(itertools.compress(series.ranks, row)) for row in paused[paused.any(axis=1)][:_MOST_EXAMINED]]


def _occasional(case: Case) -> Iterator[tuple[Array, _Cause]]:
    for part in OCCASIONAL:
        paused_ns, kind = np.nan_to_num(case.everyone.part_ns(part), copy=False), KINDS.index(part)
        lost_ns = paused_ns.max(axis=1)
        # The job need not lose the longest pause in an iteration. A pipeline may hide it, or meet several.
        if case.work is not None and case.work.own_ns[:, :, kind].any():
            sampled_ns = np.average(case.work.own_ns[:, :, kind].max(axis=1), weights=case.sample.weights)
            lost_ns *= case.saved_ns(np.where(case.sample.kind == kind, 0, case.sample.work_ns)) / sampled_ns
        if part == GC and (unmarked_ns := case.unmarked_collections_ns).any():
            paused_ns, lost_ns = paused_ns + unmarked_ns, lost_ns + unmarked_ns.max(axis=1)
        if (lost_ns > 0).any():
            yield lost_ns, _Cause(part, _ranks_in(case.everyone, paused_ns > np.median(lost_ns[lost_ns > 0]) / 2))


def _other_phases(series: Series) -> Iterator[tuple[Array, _Cause]]:
    """A rank's evaluation is taken out of its own iterations. The others wait for it, in that iteration or the next."""
    for phase in (each for each in series.run.phases if each != series.phase):
        spent_ns = series.time_in_ns(phase)
        uneven_ns = np.ptp(spent_ns, axis=1)
        rows = np.flatnonzero((uneven_ns > LEAST_PAUSE_NS / 2) & (uneven_ns.max() > LEAST_PAUSE_NS))
        ahead_ns = spent_ns[rows] - spent_ns[rows].min(axis=1, keepdims=True)
        pairs, busiest = np.minimum([rows, rows + 1], len(series) - 1), ahead_ns.argmax(axis=1)
        gaps_ns = series.slowest_ns[pairs] - series.time_ns[pairs, busiest]
        waited_ns = np.minimum(gaps_ns.max(axis=0), ahead_ns.max(axis=1))
        # After an evaluation in every iteration both have a gap, and each pause must still get an iteration of its own.
        usual = int(gaps_ns.sum(axis=1).argmax())
        which = np.where(gaps_ns[usual] > waited_ns / 2, usual, gaps_ns.argmax(axis=0))
        lost_ns = np.bincount(np.choose(which, pairs), waited_ns, len(series))
        if lost_ns.any():
            yield lost_ns, _Cause(phase, _ranks_in(series, ahead_ns > ahead_ns.max(axis=1, keepdims=True) / 2), True)


def _cause(case: Case, lost_ns: Array) -> _Cause:
    """The part whose work grew, and on which ranks. Where ranks wait in a part, only detail can tell."""
    rows, grown = np.sort(np.argsort(-lost_ns)[: min(_MOST_EXAMINED, np.count_nonzero(lost_ns))]), {}
    for part in set(case.parts_without_waits) - set(OCCASIONAL):
        grown[part] = case.everyone, rows, _growth_ns(case.everyone, part, rows)
    if case.work is not None and (sampled := np.isin(case.sample.rows, rows)).any():
        more_ns = (case.work.own_ns - np.median(case.work.own_ns, axis=0))[sampled]
        for kind, name in enumerate(KINDS):
            if name not in OCCASIONAL:
                grown.setdefault(name, (case.series, case.sample.rows[sampled], more_ns[:, :, kind]))
    shares = {part: grown[part][2].max(axis=1).sum() / lost_ns[grown[part][1]].sum() for part in sorted(grown)}
    cause = max(shares, key=shares.__getitem__, default=None)
    if cause is None or shares[cause] < 0.5:
        more_waiting_ns = case.more_waiting_ns(lost_ns == 0, lost_ns > 0)
        return _Cause(None, [], is_transfer=bool(more_waiting_ns > np.median(lost_ns[lost_ns > 0]) / 2))
    series, at, more_ns = grown[cause]
    order, detailed = np.argsort(more_ns.sum(axis=0)), np.intersect1d(series.numbers[at], series.detailed).tolist()
    inside = look_inside(series, int(order[-1]), int(order[0]), detailed, float(np.median(lost_ns[at])))
    paused = _ranks_in(series, more_ns > lost_ns[at, None] / 2)
    if len(paused) < FEWEST_SPIKES and cause in MODEL:  # few pauses have detail, but all show the parts without waits
        seen_ns = sum((grown[part][2] for part in MODEL if part in case.parts_without_waits), np.zeros((len(rows), 1)))
        paused = max(paused, _ranks_in(case.everyone, seen_ns > lost_ns[rows, None] / 5), key=len)
    return _Cause(cause, paused, inside=inside.name)


def _asking_site(series: Series, pauses: int) -> Site | None:
    """Where the job calls `gc.collect`, if that is most of the pauses. Its counts are written only as they double."""
    for record in series.records[:_MOST_EXAMINED]:
        asked = record.fact_as("asked_collections", list[CountedStack]) or ()
        own_pauses = int(np.sum(record.phases[series.phase].part_ns(GC) > 0))
        for site, count in counts_by_site((each.stack, each.count) for each in asked).most_common(1):
            if 4 * count > min(pauses, own_pauses):
                return site
    return None


def _pausing_site(case: Case, cause: _Cause, lost_ns: Array, long: Array) -> Site | None:
    """The line at which a host spends longer in the paused iterations than in the rest."""
    series, found = case.everyone, []
    paused = {rank for each in cause.paused for rank in each}
    for record in [each for each in series.records if not paused or each.rank in paused][:_MOST_RANKS]:
        # On the CPU, a rank that waits for another inside the model would seem to work there.
        parts = {cause.name} if cause.name else {OTHER, *case.parts_without_waits} if record.device == "cpu" else KINDS
        hosts = case.hosts.of(record, series.numbers[long], whole=False), case.hosts.of(record, series.numbers[~long])
        more, less = ([each for each in host if each.part in parts] for host in hosts)
        found.append(line_that_adds(more, less, float(np.median(lost_ns[long])) / 4))
    worst = max(filter(None, found), key=lambda each: each.ns, default=None)
    return worst and worst.site


def _threads_that_pause_it(case: Case, long: Array) -> list[str]:
    """A thread waits for the GIL at whichever line it is on, so that line is not to blame."""
    series, names = case.everyone, set[str]()
    for record in [each for each in series.records if each.texts("busy_threads")][:_MOST_RANKS]:
        spent = [each for each in case.hosts.of(record, series.numbers[long], whole=False) if each.cause != TRANSFER]
        if sum(each.exposed_ns for each in spent if each.waits_for_gil) > sum(each.exposed_ns for each in spent) / 2:
            names.update(record.texts("busy_threads"))
    return sorted(names)


def _spike(case: Case, cause: _Cause, lost_ns: Array) -> Spike:
    series = case.everyone
    total_ns = float(series.slowest_ns.sum() - case.stolen_ns[lost_ns == 0].sum())
    long = lost_ns > np.median(lost_ns[lost_ns > 0]) / 4
    period = period_of(series.numbers[long])
    # Ranks are named only if they are the same ones again and again, or if the job itself chose them.
    usual, count = collections.Counter(cause.paused or [()]).most_common(1)[0]
    is_planned = cause.is_phase or cause.name == CHECKPOINT
    is_named = len(usual) < len(series.ranks) and count >= max(0.8 * len(cause.paused), 1 if is_planned else 2)
    slowdown, worst = total_ns / max(total_ns - float(lost_ns.sum()), 1), int(series.numbers[np.argmax(lost_ns)])
    named = list(usual) if is_named else []
    site, threads = None, [] if cause.is_phase or cause.name in OCCASIONAL else _threads_that_pause_it(case, long)
    if slowdown >= _LEAST_GLARING_SLOWDOWN and not (cause.is_phase or cause.is_transfer or threads):
        site = _asking_site(series, int(long.sum())) if cause.name == GC else _pausing_site(case, cause, lost_ns, long)
    pauses = int(long.sum()), len(series), float(np.median(lost_ns[long]))
    return Spike(named, slowdown, cause, *pauses, period, worst, site, threads)
