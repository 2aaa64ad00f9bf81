"""Work that varies from rank to rank, so that a different rank is late each time."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

import numpy as np

from rankprof.analysis.arrays import Array, correlation, lower_median
from rankprof.analysis.findings.candidate import LEAST_SLOWDOWN, MEAN_COST, Candidate, Doubt, Words
from rankprof.analysis.findings.case import Case
from rankprof.analysis.replay.tracks import RING_KINDS
from rankprof.analysis.replay.work import MODEL, numbers_of
from rankprof.analysis.wording import sentence, subject, time_text
from rankprof.schema import BACKWARD, FORWARD

BALANCE = {
    "tokens": "Pack or bucket the sequences, so that each rank's sum of squared lengths is about the same.",
    "samples": "Give every rank the same number of samples.",
}
_WITH_COUNTS = 0.7
# A hiccup slows a forward or a backward. A long sequence slows both.
_WITH_EACH_OTHER = 0.85
_LEAST_LEAD = 0.15  # of an iteration
_FEWEST_ITERATIONS = 5  # for a correlation
_LEAST_UNEXPLAINED, _FEWEST_UNEXPLAINED = 1.12, 20  # a slowdown, and iterations
_LONG_RUN, _FEWEST_IN_A_LONG_RUN = 100, 8  # there, the iterations with detail are too far apart to share a hiccup


@dataclasses.dataclass(frozen=True)
class UnevenWork(Candidate):
    busiest_ns: float  # the means, over the iterations, of the most and the mean work among like ranks
    mean_ns: float
    follows: str | None  # `tokens` or `samples`; None if only forward and backward are seen to go together
    correlation: float
    equal: str | None  # `tokens` or `samples`, if all ranks have as many

    kind, generality = "uneven_work", 1

    @property
    def explains(self) -> set[str]:
        return set(MODEL)

    def whole_ns(self, case: Case) -> float:
        return case.mean_ns

    def words(self) -> Words:
        sign = (
            f"A rank's work follows its number of {self.follows}"
            if self.follows
            else "A rank's forward and backward times rise and fall together"
        )
        evidence = [
            f"{sign} (correlation {self.correlation:.2f}).",
            f"The busiest rank works {time_text(self.busiest_ns)} per iteration, "
            f"and the mean is {time_text(self.mean_ns)}.",
        ]
        if self.follows is not None:
            problem = "Batches differ in their work, so a different rank is late each time."
            return Words(problem, evidence, BALANCE[self.follows], MEAN_COST)
        sizes = f"all ranks have the same number of {self.equal}" if self.equal else "no count of tokens explains it"
        advice = "Look for other load on the hosts, and for work that depends on the data."
        return Words(
            f"Work varies from rank to rank, so a different one is late each time. The cause is not known, as {sizes}.",
            evidence,
            advice + " Call rankprof.count(tokens=...) to see whether lengths differ." * (self.equal != "tokens"),
            MEAN_COST,
        )


def find(case: Case) -> Iterator[Candidate | Doubt]:
    work, stages = case.work, case.sample.stages
    if work is None or len(case.sample) < _FEWEST_ITERATIONS:
        return
    model = numbers_of(MODEL)
    total_ns = work.paced_ns[:, :, model].sum(axis=2)
    follows, strength, equal = None, 0.0, None
    for name in ("samples", "tokens"):
        counts = case.series.input_count(name)[case.sample.rows]
        if (known := ~np.isnan(counts).any(axis=0)).any():
            equal = equal if np.ptp(counts[:, known], axis=1).any() else name
            found = correlation(*(_varying(each[:, known], stages[known]) for each in (total_ns, counts)))
            follows, strength = (name, found) if found >= max(_WITH_COUNTS, strength + 0.01) else (follows, strength)
    if follows is None:
        if case.everyone.detail_delay_ns.any():  # that delay itself varies from rank to rank
            return
        halves = ((FORWARD, RING_KINDS["fwd"]), (BACKWARD, RING_KINDS["bwd"]))
        strength = correlation(
            *(_varying(work.paced_ns[:, :, numbers_of(half)].sum(axis=2), stages) for half in halves)
        )
    is_explained = follows is not None or strength >= _WITH_EACH_OTHER
    if follows is None and (doubt := _quicker_than_most(case, total_ns)) is not None:
        yield doubt
        return
    if (follows is None and _is_one_ranks(total_ns, stages)) or not (is_explained or _ranks_take_turns(case, total_ns)):
        return
    totals_ns, busiest_ns = work.own_ns.copy(), np.zeros(len(total_ns))
    for stage in np.unique(stages):
        members = np.flatnonzero(stages == stage)
        level_ns = work.paced_ns[:, members][:, :, model].mean(axis=1, keepdims=True)
        totals_ns[np.ix_(np.arange(len(total_ns)), members, np.array(model))] = level_ns
        busiest_ns += total_ns[:, members].max(axis=1) * len(members) / len(stages)
    levelled_ns = np.where(work.in_ring, work.scaled_to(totals_ns), work.levelled_to(totals_ns))
    slowdown = case.slowdown(levelled_ns)
    if follows is not None and len(case.sample) < len(case.series) and not stages.any():
        slowdown = _over_all_iterations(case, slowdown, total_ns, case.series.input_count(follows))
    if is_explained and slowdown >= LEAST_SLOWDOWN:
        most_ns, mean_ns = np.average([busiest_ns, total_ns.mean(axis=1)], 1, case.sample.weights).tolist()
        yield UnevenWork([], slowdown, most_ns, mean_ns, follows, strength, equal)
    elif slowdown >= _LEAST_UNEXPLAINED:
        text = "Work varies from rank to rank for no known reason, so a different one is late each time."
        yield Doubt(f"{text} That is {1 - 1 / slowdown:.0%} of the time.", is_minor=True)


def _over_all_iterations(case: Case, slowdown: float, work_ns: Array, counts: Array) -> float:
    """The replayed iterations may be more or less uneven than the rest, whose counts tell their work."""
    if np.isnan(counts).any():
        return slowdown
    sample, sizes = case.sample, counts / counts.mean()
    terms = np.stack([np.ones(sizes.shape), sizes, sizes**2])[:, sample.rows].reshape(3, -1)
    _, linear_ns, square_ns = np.linalg.lstsq(terms.T, work_ns.ravel(), rcond=None)[0]
    fitted_ns = linear_ns * sizes + max(square_ns, 0) * sizes**2
    waiting_ns = fitted_ns.max(axis=1) - fitted_ns.mean(axis=1)
    return case.slowdown_by(case.saved_by_ns(slowdown) * case.scale_to_all(waiting_ns))


def _quicker_than_most(case: Case, work_ns: Array) -> Doubt | None:
    """A slow rank is one that differs from the median, so nobody is named where most ranks are slow."""
    if case.sample.stages.any() or case.sample.ring_places or case.series.run.hides_waiting:
        return None
    less_ns = lower_median(work_ns, axis=1)[:, None] - work_ns
    quick = np.flatnonzero(np.quantile(less_ns, 0.2, axis=0) > _LEAST_LEAD * case.measured_ns)
    if not len(quick):
        return None
    who, by = subject(case.ranks_at(quick), None, "works", "work"), time_text(np.median(less_ns[:, quick]))
    less = sentence(f"{who} {by} less in an iteration than most ranks do")
    return Doubt(f"{less} The others are slow, or have more to do.")


def _is_one_ranks(work_ns: Array, stages: Array) -> bool:
    """Whether nearly all of the varying delay is one rank's, which is then slow now and then."""
    more_ns = work_ns - np.median(work_ns, axis=0)
    for stage in np.unique(stages):
        more_ns[:, stages == stage] -= lower_median(more_ns[:, stages == stage], axis=1)[:, None]
    late_ns = np.maximum(more_ns, 0).sum(axis=0)
    return bool(late_ns.max() > 0.8 * late_ns.sum())


def _ranks_take_turns(case: Case, work_ns: Array) -> bool:
    """It takes many iterations to tell that from a few hiccups. On the CPU, ranks that share cores always do."""
    fewest = _FEWEST_UNEXPLAINED if len(case.series) < _LONG_RUN else _FEWEST_IN_A_LONG_RUN
    if len(work_ns) < fewest or case.sample.stages.any() or case.series.records[0].device == "cpu":
        return False
    work_ns = work_ns - np.median(work_ns, axis=0) + work_ns.mean()  # without what a rank always has more or less
    is_late = work_ns.max(axis=1) > _LEAST_UNEXPLAINED * work_ns.mean(axis=1)
    return bool(is_late.mean() > 1 / 3 and np.bincount(work_ns[is_late].argmax(axis=1)).max() < 0.8 * is_late.sum())


def _varying(values: Array, stages: Array) -> Array:
    """What is left without each rank's own level, and without what its whole stage does at once."""
    rest: Array = values - values.mean(axis=0)
    for stage in np.unique(stages):
        if np.sum(stages == stage) > 1:
            rest[:, stages == stage] -= rest[:, stages == stage].mean(axis=1, keepdims=True)
    return rest
