"""Which config a sweep with a budget should run next."""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import NamedTuple

import numpy as np

from rankprof.analysis.arrays import Array
from rankprof.analysis.predicting.job import Choice
from rankprof.analysis.predicting.predictor import Predictor

_SAFE = 0.98  # the least chance of fitting with which a config is run
_MAY_FIT = 0.2  # the same, if it is only the user's limit that is in doubt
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
    fits = peaks <= predictor.rooms_bytes(np.random.default_rng(1).standard_normal(peaks.shape))
    chances = fits.mean(0)
    if not predictor.fit.with_time:  # the job may yet differ from its description, so nothing is risked
        smallest = int(np.where(is_open, np.median(peaks, 0), np.inf).argmin())
        return Pick(choices[smallest], "is the likeliest to fit") if is_open.all() or chances[smallest] >= 0.5 else None

    # To go over the user's limit only wastes a run, so a likely winner may risk that, but never the device's.
    is_safe = is_open & (chances >= _SAFE)
    may_run = is_safe | (is_open & ((peaks <= predictor.device_room_bytes).mean(0) >= _SAFE) & (chances >= _MAY_FIT))
    fitting_costs = np.where(fits, costs, np.inf)
    winners = fitting_costs.argmin(1)[np.isfinite(fitting_costs).any(1)]
    wins = np.bincount(winners, minlength=len(choices)) / len(costs)
    best_run = np.minimum(fitting_costs[:, ~is_open].min(1, keepdims=True), costs.max() + 1)
    savings = np.where(fits, np.maximum(best_run - costs, 0), 0) * may_run
    favourite = int(savings.mean(0).argmax())
    is_worth_it = (savings[:, favourite] > 0).mean() >= _WORTH_A_RUN

    # The favourite is kept for the end. Until then, the runs go to what could show that another is better.
    teachers = (is_safe | (may_run & (wins >= _WORTH_A_RUN))) & (np.arange(len(choices)) != favourite)
    doubt = wins[is_open].sum() - wins[favourite] * is_worth_it
    if runs_left > 1 and teachers.any() and doubt >= _WORTH_A_RUN:
        gains = _gains(np.log(peaks), costs, wins, is_open, is_safe)
        return Pick(choices[int(np.where(teachers, gains, -1).argmax())], "should teach most")
    is_ahead = np.median(savings[:, favourite]) > 0
    why = "is the predicted winner" if is_ahead else "is the likeliest to beat the best so far"
    return Pick(choices[favourite], why) if is_worth_it else None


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
