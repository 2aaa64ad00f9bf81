"""Which ranks work longer than the ranks like them, beyond what noise, their tokens or their hosts' lead explain."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from rankprof.analysis.arrays import Array, correlation, lower_median, spread
from rankprof.analysis.figures.host_time import HostTime
from rankprof.analysis.findings.case import Case
from rankprof.analysis.findings.inside import extra_work_ns
from rankprof.analysis.findings.stretches import Stretch
from rankprof.analysis.replay.sample import KINDS
from rankprof.analysis.replay.work import MODEL, OCCASIONAL, Comparison, compare_summaries, numbers_of
from rankprof.analysis.runs.series import Series

LEAST_EXCESS = 0.03  # of the iteration
_LEAST_IDLE_SHARE = 0.25  # of a part, for its pace to be the host's
LEAST_OWN_SHARE, _MOSTLY_OWN = 0.4, 0.7  # of what a rank seems to cost, where its peers' hosts are busy too
_STANDARD_ERRORS = 6
_FEW_ITERATIONS = 4  # so few say little about the noise
_FEWEST_FOR_ONE_PART = 8  # iterations. Each part is one more chance for noise to pass
_SUMMARIES_COMPARED = 200_000  # iterations times ranks


class Excesses(NamedTuple):
    """How much longer ranks work than their peers. They are given by their position in the series."""

    series: Series
    stages: Array
    comparison: Comparison
    by_kind: Array  # by iteration, rank and kind
    excess_ns: Array  # by iteration and rank, without what tokens explain
    slow: dict[int, float]  # the usual excess of each rank that has one
    tokens: Array
    unit: str

    @property
    def worst(self) -> int:
        return max(self.slow, key=self.slow.__getitem__)

    @property
    def blamed(self) -> list[int]:
        least_ns = max(self.slow.values()) / 2
        return [each for each, ns in self.slow.items() if ns >= least_ns]

    @property
    def peers(self) -> list[int]:
        alike = np.flatnonzero(self.stages == self.stages[self.worst])
        return np.setdiff1d(alike, self.blamed).tolist() or [self.worst]

    @property
    def peer(self) -> int:
        """A typical one."""
        peers = self.peers
        return peers[int(np.argsort(self.by_kind[:, peers].sum(axis=(0, 2)))[len(peers) // 2])]


def latest_iterations(series: Series) -> Series:
    """As many as can be compared quickly by their summaries."""
    numbers = series.numbers[-max(_SUMMARIES_COMPARED // len(series.ranks), 10) :]
    return Series(series.run, series.phase, series.records, numbers)


def excesses_of(case: Case, whole: Case, stretch: Stretch | None) -> Excesses | None:
    """Without detail, it goes by the parts in which the whole run's detail shows no waiting."""
    if case.work is not None:
        series, stages, comparison = case.series, case.sample.stages, case.work.comparison
    elif case.replay is None:
        series = latest_iterations(case.everyone)
        stages = whole.stages_of(series)
        comparison = compare_summaries(series, stages, whole.parts_without_waits)
    else:
        return None
    by_kind = comparison.own_ns - comparison.typical_ns
    by_kind[:, :, numbers_of(OCCASIONAL)] = 0
    unit = "samples" if np.isnan(series.input_count("tokens")).all() else "tokens"
    tokens = series.input_count(unit)[series.numbers.searchsorted(comparison.numbers)]
    rise_ns = 0 if stretch is None else stretch.time_ns - stretch.usual_ns
    excess_ns = by_kind.sum(axis=2) - _due_to_tokens(comparison, tokens, 0 if case is whole else _chance(whole, unit))
    slow = _slow(excess_ns, comparison.time_ns, rise_ns) or _slow_in_one_part(
        by_kind, excess_ns, comparison.time_ns, rise_ns
    )
    return Excesses(series, stages, comparison, by_kind, excess_ns, slow, tokens, unit) if slow else None


def may_only_be_behind(case: Case, found: Excesses, own_host: HostTime, peer_host: HostTime) -> bool:
    """Hosts that set the pace take turns at being last, and a few iterations may all show the same one."""
    if not 0 < len(case.sample) <= _FEW_ITERATIONS:
        return False
    part, excess_ns = KINDS[np.median(found.by_kind[:, found.worst], axis=0).argmax()], found.slow[found.worst]
    idle_ns = sum(each.exposed_ns for each in own_host if each.part == part)
    if own_host.on_cpu or not peer_host.count or idle_ns < _LEAST_IDLE_SHARE * own_host.parts_ns.get(part, math.inf):
        return False
    return extra_work_ns(own_host, peer_host) < LEAST_OWN_SHARE * excess_ns


def is_still_slow(excess_ns: Array, time_ns: Array, position: int, own_share: float) -> bool:
    """Whether a rank stands out by that share of its excess. Its peers' hosts would cost the rest in its place."""
    own_ns = excess_ns.copy()
    own_ns[:, position] -= (1 - own_share) * np.median(excess_ns[:, position])
    return own_share > _MOSTLY_OWN or (own_share > LEAST_OWN_SHARE and position in _slow(own_ns, time_ns, 0))


def keeps_getting_more(case: Case, whole: Case, rank: int, unit: str) -> bool:
    """Whether a rank's lead in tokens or samples is beyond chance, over all of the case's iterations."""
    counts, position = case.everyone.input_count(unit), case.everyone.ranks.index(rank)
    leads = np.nanmean(counts - lower_median(counts, axis=1)[:, None], axis=0)
    lead = leads[position] - lower_median(leads, axis=0)
    return bool(lead > _STANDARD_ERRORS * _chance(whole, unit) / np.sqrt(len(counts)))


def _chance(case: Case, unit: str) -> float:
    """The standard deviation of a rank's lead in tokens or samples, as it varies from one iteration to the next."""
    counts = case.everyone.input_count(unit)[-_SUMMARIES_COMPARED // len(case.everyone.ranks) :]
    changes = np.diff(counts - lower_median(counts, axis=1)[:, None], axis=0)
    return float(np.sqrt(np.mean(np.nan_to_num(changes) ** 2) / 2))


def _due_to_tokens(comparison: Comparison, tokens: Array, chance: float) -> Array | float:
    """The part of each excess that comes and goes with the rank's tokens.

    Iterations that were chosen for being slow vary less than others, so `chance` is from the whole run.
    """
    if np.isnan(tokens).any():
        return 0.0
    work_ns = comparison.own_ns[:, :, numbers_of(MODEL)].sum(axis=2)
    work_ns, varying = work_ns - work_ns.mean(axis=0), tokens - tokens.mean(axis=0)
    if correlation(work_ns, varying) < 0.7:
        return 0.0
    ahead = tokens - lower_median(tokens, axis=1)[:, None]
    # A lead that chance cannot explain stays, to be named as the rank's own.
    deviation = np.maximum(ahead.std(axis=0), chance)
    leads = ahead.mean(axis=0) - lower_median(ahead.mean(axis=0), axis=0)  # each is above a lower median now and then
    lasting = np.abs(leads) > _STANDARD_ERRORS * deviation / np.sqrt(len(ahead))
    due_ns: Array = (ahead - leads * lasting) * np.sum(work_ns * varying) / np.sum(varying**2)
    return due_ns


def _slow(excess_ns: Array, time_ns: Array, rise_ns: float) -> dict[int, float]:
    """The usual excess of each rank that has one. In a slower stretch, it must account for much of the rise."""
    count, usual_ns, iteration_ns = len(excess_ns), np.median(excess_ns, axis=0), float(np.median(time_ns))
    # From one iteration to the next, so that a change of pace is not taken for noise.
    noise_ns = spread(np.diff(excess_ns - excess_ns.mean(axis=1, keepdims=True), axis=0))
    least_ns = max(LEAST_EXCESS * iteration_ns, _STANDARD_ERRORS * noise_ns / np.sqrt(count), noise_ns, rise_ns / 3)
    if count <= _FEW_ITERATIONS:
        least_ns = max(least_ns, min(0.2 * iteration_ns, 10 * noise_ns), 0.7 * rise_ns)
    is_slow = (usual_ns > least_ns) & ((excess_ns > usual_ns / 3).mean(axis=0) >= 0.8)
    return {position: float(usual_ns[position]) for position in np.flatnonzero(is_slow).tolist()}


def _slow_in_one_part(by_kind: Array, excess_ns: Array, time_ns: Array, rise_ns: float) -> dict[int, float]:
    """A busy host's noise in other parts can hide a steady excess. One that only moved between parts does not count."""
    usual_ns, slow = np.median(excess_ns, axis=0), {}
    for kind in np.flatnonzero(by_kind.any(axis=(0, 1))) if len(time_ns) >= _FEWEST_FOR_ONE_PART else ():
        for position, ns in _slow(by_kind[:, :, kind], time_ns, rise_ns).items():
            if usual_ns[position] > 0.7 * ns:
                slow[position] = float(usual_ns[position])
    return slow
