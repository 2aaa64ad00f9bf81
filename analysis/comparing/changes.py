"""The change in a figure from one run to another, with an interval from a block bootstrap."""

from __future__ import annotations

import math
from typing import Any, Callable, NamedTuple

import numpy as np

from rankprof.analysis.arrays import Array
from rankprof.analysis.report import FEWEST_ITERATIONS

_RESAMPLES = 2000
_MOST_VALUES = 500


class Change(NamedTuple):
    name: str
    unit: str  # `ns`, `bytes` or `per_s`
    base: float
    new: float
    interval: tuple[float, float] | None  # of new less base, at 95%; None if there is no telling

    @property
    def share(self) -> float | None:
        return self.new / self.base - 1 if self.base else None

    @property
    def worsening(self) -> tuple[float, float, float]:
        """The least, the likeliest and the most, as shares."""
        sign = (-1 if self.unit == "per_s" else 1) / (self.base or math.inf)
        least, most = (
            sorted(each * sign for each in self.interval) if self.interval and self.base else (-math.inf, math.inf)
        )
        return least, (self.new - self.base) * sign, most


def change_of(
    name: str, figures_ns: tuple[Any, ...], base_ns: Array, new_ns: Array, figure: Callable[..., Any] = np.mean
) -> Change:
    """The figures are the reports'. The arrays have their values in single iterations, which tell the noise."""
    (base, new), (base_ns, new_ns) = figures_ns, (each[~np.isnan(each)] for each in (base_ns, new_ns))
    if (count := min(len(base_ns), len(new_ns))) < FEWEST_ITERATIONS:
        return Change(name, "ns", base, new, None)
    chance = np.random.default_rng(0)
    new_draws, base_draws = (_resampled(each, figure, chance) for each in (new_ns, base_ns))
    # An iteration's noise goes with its length. A part may take no time at all, so there it is the difference's.
    is_ratio = min(base, new, base_draws.min(), new_draws.min()) > 0
    spread = np.log(new_draws / base_draws) if is_ratio else new_draws - base_draws
    # Resampling a few values understates their spread.
    bounds = np.quantile(spread - np.median(spread), [0.025, 0.975]) * (1 + 4 / count)
    low, high = ((new * np.exp(bounds) if is_ratio else new + bounds) - base).tolist()
    return Change(name, "ns", base, new, (low, high))


def _resampled(values: Array, figure: Callable[..., Any], chance: np.random.Generator) -> Array:
    """Neighbouring iterations are alike, so they are resampled in blocks."""
    if len(values) > _MOST_VALUES:
        values = np.array([figure(each) for each in np.array_split(values, _MOST_VALUES)])
    block = max(1, round(len(values) ** (1 / 3)))
    starts = chance.integers(len(values), size=(_RESAMPLES, math.ceil(len(values) / block), 1))
    figures: Array = figure(values[(starts + np.arange(block)).reshape(_RESAMPLES, -1) % len(values)], axis=1)
    return figures
