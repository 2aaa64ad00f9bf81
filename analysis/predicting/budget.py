"""Which config a sweep with a budget should run next."""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import NamedTuple

import numpy as np

from rankprof.analysis.arrays import Array
from rankprof.analysis.predicting.job import Choice
from rankprof.analysis.predicting.predictor import Predictor

_SAFE = 0.98  # the least chance of fitting with which a config is run
_WORTH_A_RUN = 0.02  # the least chance of being the fastest that fits
_MOST_CONTENDERS = 64


class Pick(NamedTuple):
    choice: Choice
    why: str


def smallest_by_layout(choices: Sequence[Choice]) -> Pick:
    """For a model whose shape only its first run can tell."""

    def thrift(choice: Choice) -> tuple[float, ...]:
        split = choice.ranks(("tp", "cp", "pp", "ep")) / (choice.micro_batch or 1)
        return bool(choice.layout.recomputes), split, choice.ranks(("tp",)), choice.ranks()

    return Pick(max(choices, key=thrift), "is the likeliest to fit")


def next_pick(predictor: Predictor, grid: Sequence[Choice], tried: Container[Choice], runs_left: int) -> Pick | None:
    """None if no config that is left is both safe to run and able to change the answer."""
    choices = [each for each in grid if each in tried or not predictor.why_not(each)]
    if not (is_open := np.array([each not in tried for each in choices])).any():
        return None
    peaks, costs = _draws(predictor, choices, tried)
    fits = peaks <= predictor.room_bytes
    is_safe = is_open & (fits.mean(0) >= _SAFE)
    if not predictor.fit.with_time:  # the job may yet differ from its description, so nothing is risked
        smallest = int(np.where(is_open, np.median(peaks, 0), np.inf).argmin())
        may_run = is_open.all() or fits[:, smallest].mean() >= 0.5
        return Pick(choices[smallest], "is the likeliest to fit") if may_run else None

    # The chance of each to be the fastest that fits.
    fitting_costs = np.where(fits, costs, np.inf)
    wins = np.bincount(fitting_costs.argmin(1)[np.isfinite(fitting_costs).any(1)], minlength=len(choices)) / len(costs)
    # To go over the user's limit only wastes a run, so a likely winner may risk that, but never the device's.
    may_run = is_safe | (is_open & ((peaks <= predictor.device_room_bytes).mean(0) >= _SAFE) & (fits.mean(0) >= 0.5))
    if not may_run.any() or wins[is_open].sum() < _WORTH_A_RUN:
        return None
    if runs_left == 1:
        # If the favourite has been run, the one that is likeliest to beat it takes its place.
        best_run = fitting_costs[:, ~is_open].min(1, keepdims=True)
        savings = np.where(fits, np.maximum(np.minimum(best_run, costs.max()) - costs, 0), 0).mean(0) * may_run
        if not savings.any():
            return None
        place = int(savings.argmax())
        is_favourite = np.median(costs[:, place]) < np.median(best_run)
        return Pick(choices[place], "is the predicted winner" if is_favourite else "is the likeliest to beat the best")
    gains = _gains(np.log(peaks), costs, wins, is_open, is_safe)
    return Pick(choices[int(np.where(is_safe if is_safe.any() else may_run, gains, -1).argmax())], "should teach most")


def _draws(predictor: Predictor, choices: list[Choice], tried: Container[Choice]) -> tuple[Array, Array]:
    """By draw and choice: the highest peak, and the log of the time for a sample. What was run is certain."""
    chunks = [
        (predictor.fit.peaks_bytes(each).max(-1), predictor.fit.times_ns(each)[0]) for each in predictor.cases(choices)
    ]
    peaks, times_ns = (np.concatenate(each, 1).astype(float) for each in zip(*chunks))
    # The model's own error is not the same for all layouts, as it is in `Fit`.
    random, (common, spread) = np.random.default_rng(0), predictor.fit.time_errors()
    times_ns *= np.exp(spread * random.standard_normal(times_ns.shape) - common)
    for place, choice in enumerate(choices):
        if choice in tried:
            measured = predictor.measured.get(choice.key(predictor.job))
            has_run = measured is not None and measured.iteration_ns and predictor.has_fitted(measured)
            peaks[:, place] = 1 if has_run else 1e30
            times_ns[:, place] = (measured and measured.iteration_ns) or times_ns[:, place]
    return peaks, np.log(times_ns / [predictor.samples_in(each) for each in choices])


def _gains(log_peaks: Array, costs: Array, wins: Array, is_open: Array, is_safe: Array) -> Array:
    """How much each config would tell of what decides: which contender is faster, and whether the doubtful ones fit."""
    contenders = np.argsort(-wins)[:_MOST_CONTENDERS]
    shares = wins[contenders] / wins[contenders].sum()
    leads = costs[:, contenders] - (costs[:, contenders] @ shares)[:, None]
    of_time = shares @ _explained(leads, costs)
    of_memory = (shares * (is_open & ~is_safe)[contenders]) @ _explained(log_peaks[:, contenders], log_peaks)
    return np.asarray(of_time + 2 * of_memory + wins)  # a contender that cannot be shown to fit is lost altogether


def _explained(wanted: Array, seen: Array) -> Array:
    """The share of the variance of each column of the first that each column of the second accounts for."""
    wanted, seen = ((each - each.mean(0)) / (each.std(0) + 1e-6) for each in (wanted, seen))
    return np.asarray((wanted.T @ seen / len(seen)) ** 2)
