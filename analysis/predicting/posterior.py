"""Draws the values of a model's constants that agree with the measurements, by sequential Monte Carlo.

A few measurements leave most constants open, and the models take maxima, so one best fit would hide what is not known.
Each constant is a function of one standard normal number, which makes that function its prior.
"""

from __future__ import annotations

import statistics
from collections.abc import Mapping
from typing import Callable

import numpy as np

from rankprof.analysis.arrays import Array

Prior = Callable[[Array], Array]
# Each has a value for each draw, and two more axes that broadcast over cases and stages.
Constants = Mapping[str, Array]

DRAWS = 256
_PARTICLES, _MOVES, _LAST_MOVES, _MOST_ROUNDS = 512, 8, 24, 60
_FREEDOM = 5  # of the Student t that errors follow. Its tails keep one odd measurement from bending the rest


def about(median: float, factor: float) -> Prior:
    """Two times in three, the constant is within that factor of the median."""
    return lambda normal: np.asarray(median * np.exp(np.log(factor) * normal))


def between(least: float, most: float) -> Prior:
    """Nearly uniform."""
    return lambda normal: np.asarray(least + (most - least) / (1 + np.exp(-1.7 * normal)))


def nearly_one(normal: Array) -> Array:
    """For what can be counted exactly, unless the job is not as it was described."""
    return np.asarray(np.exp(np.clip(0.004 * normal * np.exp(np.minimum(normal**2, 30) / 3), -3, 1)))


def log_density(predicted: Array, measured: Array, spread: Array | float) -> Array:
    """Of a relative error. It is zero where nothing was measured, which NaN stands for."""
    error = np.log(predicted / measured) / spread
    density = -np.log(spread) - (_FREEDOM + 1) / 2 * np.log1p(error**2 / _FREEDOM)
    return np.asarray(np.where(np.isnan(measured), 0, density))


def errors() -> Array:
    """One standard error for each draw. They are evenly spread quantiles, so that intervals carry no chance."""
    normal = np.array([statistics.NormalDist().inv_cdf((place + 0.5) / DRAWS) for place in range(DRAWS)])
    student = normal + (normal**3 + normal) / (4 * _FREEDOM)  # the first term of Fisher's expansion
    return np.asarray(np.random.default_rng(0).permutation(student)[:, None, None], np.float32)


def draw(priors: Mapping[str, Prior], log_likelihood: Callable[[Constants], Array] | None) -> Constants:
    """The same measurements always give the same draws.

    The fit is in float64. In float32, processors may round differently enough to accept other moves.
    """
    random = np.random.default_rng(0)

    def constants(points: Array) -> Constants:
        columns = np.ascontiguousarray(points.T)[:, :, None, None]
        return {name: prior(each) for (name, prior), each in zip(priors.items(), columns)}

    points = random.standard_normal((_PARTICLES, len(priors)))
    if log_likelihood is not None:
        with np.errstate(all="ignore"):
            points = _temper(points, lambda each: np.nan_to_num(log_likelihood(constants(each)), nan=-1e30), random)
    return {name: each.astype(np.float32) for name, each in constants(random.permutation(points)[:DRAWS]).items()}


def _temper(points: Array, fit_of: Callable[[Array], Array], random: np.random.Generator) -> Array:
    """Gives the measurements more weight in each round. The points are resampled by it, and then moved apart again."""
    fits, weight, stride = fit_of(points), 0.0, 0.5
    for number in range(1, _MOST_ROUNDS + 1):
        more = 1 - weight if number == _MOST_ROUNDS else _largest_step(fits, 1 - weight)
        is_last, weight = more == 1 - weight, weight + more
        shares = np.exp(more * (fits - fits.max())).cumsum()
        kept = np.searchsorted(shares, (np.arange(len(fits)) + random.random()) / len(fits) * shares[-1])
        points, fits = points[kept], fits[kept]
        for _ in range(_LAST_MOVES if is_last else _MOVES):
            moved, correction = _proposals(points, stride, random)
            new_fits = fit_of(moved)
            gain = weight * (new_fits - fits) + ((points**2).sum(1) - (moved**2).sum(1)) / 2 + correction
            taken = np.log(random.random(len(fits))) < gain
            points, fits = np.where(taken[:, None], moved, points), np.where(taken, new_fits, fits)
            stride = min(0.9, stride * float(np.exp(taken.mean() - 0.3)))
        if is_last:
            break
    return points


def _proposals(points: Array, stride: float, random: np.random.Generator) -> tuple[Array, Array]:
    """Crank-Nicolson steps in the Gaussian that the points form, with the log of their Hastings ratio."""
    mean, root = points.mean(0), np.linalg.cholesky(np.cov(points.T) + 1e-9 * np.eye(points.shape[1]))
    white = (points - mean) @ np.linalg.inv(root).T
    strides = stride * random.uniform(0.3, 1.1, (len(points), 1))
    moved = np.sqrt(1 - strides**2) * white + strides * random.standard_normal(points.shape)
    return mean + moved @ root.T, ((moved**2).sum(1) - (white**2).sum(1)) / 2


def _largest_step(fits: Array, most: float) -> float:
    """That leaves half of the points with a say."""
    step = most
    for _ in range(300):
        shares = np.exp(step * (fits - fits.max()))
        if shares.sum() ** 2 >= len(fits) / 2 * (shares**2).sum():
            break
        step *= 0.8
    return step
