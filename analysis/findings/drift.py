"""A run that gets slower on all ranks, gradually or from one iteration on."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rankprof.analysis.arrays import Array, running_median, spread
from rankprof.analysis.findings.candidate import HOST, TRANSFERS, Candidate, Doubt, Words
from rankprof.analysis.findings.case import Case
from rankprof.analysis.findings.data_loading import MORE_WORKERS
from rankprof.analysis.findings.device_sync import are_the_same_reads
from rankprof.analysis.findings.pauses import without_marked_pauses_ns, without_pauses_ns
from rankprof.analysis.findings.rise import rise_between
from rankprof.analysis.findings.steal import stealing_text, stolen_pauses
from rankprof.analysis.report import Function
from rankprof.analysis.wording import part_name, site_text, subject, time_text
from rankprof.schema import DATA, INFERENCE, OTHER

_LEAST_RISE, _LEAST_RISE_NS = 1.2, 3e6
_SHORTEST = 5  # iterations before the change, and after it
_STANDARD_ERRORS = 8  # many shapes are tried, and one of them fits any noise
_ERRORS_OF_A_SHARE, _CLEAR_RISE_OF_A_SHARE = 4, 0.75  # the share is that of slow iterations
_CHANCE_OF_A_LATER_START = 6  # in variances of the noise, by which it may fit better
_MOST_POINTS = 200
_MOST_IN_AN_OWN_QUEUE = 16  # batches. How many a prefetcher of the job's own really holds is not seen


class _Change(NamedTuple):
    row: int  # at which it begins
    is_gradual: bool
    before_ns: float
    now_ns: float
    mean_ns: float  # that it adds to an iteration, over the whole run


@dataclasses.dataclass(frozen=True)
class Drift(Candidate):
    change: _Change
    iteration: int
    iterations_since: int
    part: str | None  # that holds most of the rise
    line: Function | None
    ran_out_of_prefetched: bool
    is_in_transfers: bool = False  # all ranks wait longer for communication

    # It is named for how slow the run has become, though that may be recent and so have cost little yet.
    kind, generality, least_slowdown, is_replayed, json_keys = "drift", 1, 1, False, ("iteration", "part")
    yields_to_narrower = False  # its cost is only the rise, and a narrower cause of that takes its place

    @property
    def explains(self) -> set[str]:
        return {self.part or OTHER, *[HOST] * (self.line is not None), *[TRANSFERS] * (self.line is None)}

    @property
    def weight(self) -> float:
        return self.change.now_ns / self.change.before_ns

    @property
    def fits_a_slow_loader(self) -> bool:
        return self.ran_out_of_prefetched

    def replaces(self, other: Candidate) -> bool:
        return are_the_same_reads(other, self.line and self.line.site, self.slowdown or 1)

    def words(self) -> Words:
        change = self.change
        times = f"from {time_text(change.before_ns)} to {time_text(change.now_ns)}"
        problem = f"Iterations slowed {times} at iteration {self.iteration}."
        if change.is_gradual:
            pace_ns = (change.now_ns - change.before_ns) / self.iterations_since
            pace = f"{time_text(pace_ns)} each" if pace_ns > 1e5 else f"{time_text(1000 * pace_ns)} every thousand"
            problem = f"Iterations have slowed {times} since iteration {self.iteration}, by {pace}."
        problem += "" if self.part is None else f" Most of the rise is in {part_name(self.part)}."
        evidence = [f"An iteration now takes {self.weight - 1:.0%} longer than before."]
        advice = f"Find what changed at iteration {self.iteration}: the data, the devices' clocks, or other load."
        if change.is_gradual:
            advice = "Look for what grows as the job runs: the data's sizes, the devices' temperature, or other load."
        if self.is_in_transfers:
            problem += f" All ranks wait longer for communication{' there' * bool(self.part)}."
            advice = "Check whether the job sends more than before. If it does not, test the network."
        if self.line is not None:
            hosts = f"The host of {subject(self.ranks, None)}" if self.ranks else "The host"
            evidence.append(
                f"{hosts} spends {time_text(self.line.ns)} more than before at {site_text(*self.line.site)}."
            )
            advice = f"Look for what {'grows' if change.is_gradual else 'changed'} at {site_text(*self.line.site)}."
        if self.ran_out_of_prefetched:
            advice = f"The batches that the loader had fetched ahead ran out at that iteration. {MORE_WORKERS}"
        cost = "So far this has cost {share} of the time: on average, {lost} of each {whole} iteration."
        return Words(problem, evidence, advice, cost, self.line and self.line.site.location)


def _change_in(time_ns: Array) -> _Change | None:
    """Fits a step and a ramp from each point on to the medians of short stretches, and keeps the best."""
    width = max(3, len(time_ns) // _MOST_POINTS)
    starts = np.arange(0, len(time_ns) - width + 1, max(1, width // 2))
    points_ns, rows = (
        np.array([np.median(time_ns[start : start + width]) for start in starts]),
        starts + (width - 1) / 2,
    )
    firsts = np.unique(np.linspace(0, len(time_ns) - _SHORTEST, _MOST_POINTS).astype(int))
    steps = firsts[firsts >= _SHORTEST]
    ramps = np.maximum(rows - firsts[:, None], 0) / (len(time_ns) - 1 - firsts[:, None])
    shapes = np.concatenate([rows >= steps[:, None], ramps])
    varying = shapes - shapes.mean(axis=1, keepdims=True)
    rises_ns = varying @ points_ns / np.maximum((varying**2).sum(axis=1), 1e-9)
    fits = np.maximum(rises_ns, 0) * (varying @ points_ns)
    latest_ns = _latest_ns(time_ns)
    # A burst of noise in a ramp can make a step fit best, so the best of the other sort is tried too.
    step, ramp = int(np.argmax(fits[: len(steps) or 1])), len(steps) + int(np.argmax(fits[len(steps) :]))
    # Noise always makes some later start fit a little better than the run's own.
    misfits = np.sum((points_ns - points_ns.mean()) ** 2) - fits
    if misfits[len(steps)] < misfits[ramp] * (1 + _CHANCE_OF_A_LATER_START * width / len(time_ns)):
        ramp = len(steps)
    for best in sorted((step, ramp), key=lambda each: -fits[each]):
        rise_ns, shape = float(rises_ns[best]), shapes[best]
        before_ns = float(points_ns.mean() - rise_ns * shape.mean())
        noise_ns = spread(points_ns - before_ns - rise_ns * shape)
        # From one iteration to the next, so that the change itself is not taken for noise.
        error_ns = spread(np.diff(time_ns)) / np.sqrt(2 * len(time_ns) * max(shape.var(), 1e-9))
        least_ns = max(_LEAST_RISE_NS, (_LEAST_RISE - 1) * before_ns, 5 * noise_ns, _STANDARD_ERRORS * error_ns)
        if before_ns > 0 and rise_ns >= least_ns:
            row = int(np.concatenate([steps, firsts])[best])
            change = _Change(row, best >= len(steps), before_ns, before_ns + rise_ns, rise_ns * float(shape.mean()))
            halfway_ns = before_ns + rise_ns / 2
            is_too_early = row == _SHORTEST and np.median(time_ns[row - 3 : row]) > halfway_ns
            return change if latest_ns >= halfway_ns and (change.is_gradual or not is_too_early) else None
    return None


def _from_the_start(change: _Change, time_ns: Array, numbers: Array) -> _Change | None:
    """The same rise, if it has gone on from the start. One that speeds up is fitted best by a ramp that begins late."""
    rise_ns = change.now_ns - change.before_ns
    if change.row < max(len(time_ns) / 10, _SHORTEST):
        earlier_ns = rise_ns * numbers[change.row] / (len(time_ns) - change.row)
        before_ns = max(change.before_ns - earlier_ns, 0.8 * change.before_ns)
    else:
        thirds = np.array_split(time_ns[: change.row], 3)
        first_ns, middle_ns, last_ns = (float(np.median(each)) for each in thirds)
        error_ns = spread(np.diff(time_ns[: change.row])) / np.sqrt(len(thirds[0]))
        if not first_ns < middle_ns < last_ns or last_ns - first_ns < max(rise_ns / 20, 4 * error_ns):
            return None
        before_ns = min(change.before_ns, first_ns - (middle_ns - first_ns) / 2)
    return change._replace(row=0, before_ns=before_ns, mean_ns=change.mean_ns + change.before_ns - before_ns)


def _within_what_was_seen(change: _Change, time_ns: Array, numbers: Array) -> _Change:
    """A straight line through a curve or a staircase begins and ends at times that no iteration took."""
    smooth_ns, noise_ns = running_median(time_ns, _SHORTEST - 1), spread(np.diff(time_ns))
    pace_ns = (change.now_ns - change.before_ns) / (len(time_ns) - change.row)
    least_ns, latest_ns = float(smooth_ns.min()), _latest_ns(time_ns)
    earlier_ns = pace_ns * (_SHORTEST + numbers[0]) * (change.row == 0)
    before_ns = float(np.clip(change.before_ns, least_ns - earlier_ns, least_ns + 3 * noise_ns))
    later_ns = pace_ns * max(_SHORTEST, len(time_ns) / 50)
    now_ns = float(np.clip(change.now_ns, latest_ns - 2 * noise_ns, latest_ns + later_ns + 2 * noise_ns))
    return change._replace(before_ns=before_ns, now_ns=now_ns, mean_ns=change.mean_ns + change.before_ns - before_ns)


def _latest_ns(time_ns: Array) -> float:
    return float(np.median(time_ns[-max(_SHORTEST, len(time_ns) // 50) :]))


def _may_be_chance(early_ns: Array, late_ns: Array) -> bool:
    """Where slow iterations were common all along, a few of them soon come in a row."""
    halfway_ns = (np.median(early_ns) + np.median(late_ns)) / 2
    before, now, both = (np.mean(each > halfway_ns) for each in (early_ns, late_ns, np.append(early_ns, late_ns)))
    error = np.sqrt(both * (1 - both) * (1 / len(early_ns) + 1 / len(late_ns)))
    return bool(now - before < min(_ERRORS_OF_A_SHARE * error, _CLEAR_RISE_OF_A_SHARE))


def _has_come_and_gone(change: _Change, time_ns: Array) -> bool:
    """Whether this is only the latest of several slow stretches of about its length."""
    is_slow = running_median(time_ns, 2)[: change.row] > (change.before_ns + change.now_ns) / 2
    lengths = np.bincount(np.cumsum(~is_slow), is_slow, minlength=1)
    return not change.is_gradual and len(lengths[lengths > (len(time_ns) - change.row) / 2]) > 1


def _ran_out_of_prefetched(case: Case, change: _Change, iteration: int, part: str | None) -> bool:
    """Workers that are slower than the model fall behind a little in each iteration, and show only once they are."""
    ahead = max(record.fact("batches_ahead", int) or 0 for record in case.everyone.records) * (part == DATA)
    if part == OTHER and any(host.prefetch_wait_ns > change.mean_ns / 2 for host in case.hosts.by_rank.values()):
        ahead = _MOST_IN_AN_OWN_QUEUE
    return not change.is_gradual and 0 < iteration * (1 - change.before_ns / change.now_ns) <= 1.25 * ahead


def find(case: Case) -> Iterator[Candidate | Doubt]:
    series = case.everyone
    time_ns = without_pauses_ns(series) if series.phase == INFERENCE else without_marked_pauses_ns(series)
    if len(series) < 2 * _SHORTEST or (change := _change_in(time_ns)) is None:
        return
    lost_ns = np.maximum(time_ns - change.before_ns, 0) * (np.arange(len(series)) >= change.row)
    is_stolen, hosts = stolen_pauses(series, lost_ns)
    if lost_ns[is_stolen].sum() > lost_ns.sum() / 2:
        times = f"from {time_text(change.before_ns)} to {time_text(change.now_ns)}"
        yield Doubt(f"Iterations slowed {times} {stealing_text(hosts)}. Dedicated cores would avoid that.", True)
        return
    if change.is_gradual:
        change = _from_the_start(change, time_ns, series.numbers) or change
        change = _within_what_was_seen(change, time_ns, series.numbers)
    since, first = len(series) - change.row, int(series.numbers[change.row]) if change.row else 0
    early, late = slice(change.row), slice(change.row, None)
    if change.is_gradual:
        early, late = slice(change.row + since // 3 + 1), slice(-(since // 2), None)

    if _may_be_chance(time_ns[early], time_ns[late]) or _has_come_and_gone(change, time_ns):
        return
    if series.inputs_explain(early, late):
        return
    part, line, ranks, is_in_transfers = rise_between(case, early, late, change.now_ns / change.before_ns)
    # Few late iterations may have samples, and the line cannot hold more than the whole rise.
    line = line and line._replace(ns=min(line.ns, change.now_ns - change.before_ns))
    yield Drift(
        ranks,
        case.slowdown_by(change.mean_ns),
        change,
        first,
        max(1, int(series.numbers[-1]) - first),
        part,
        line,
        _ran_out_of_prefetched(case, change, first, part),
        is_in_transfers,
    )
