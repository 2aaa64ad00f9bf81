"""Statistics on arrays in which NaN means not measured."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.lib.stride_tricks import as_strided

if TYPE_CHECKING:
    from numpy.typing import NDArray

    Array = NDArray[Any]
else:  # we use the job's own numpy, and 1.19 has neither `NDArray` nor `sliding_window_view`
    Array = np.ndarray


def lower_median(values: Array, axis: int) -> Array:
    """Always one of the values, so that a slow rank's peer is never half made of the slow rank itself."""
    known = np.sum(~np.isnan(values), axis=axis, keepdims=True)
    middle = np.take_along_axis(np.sort(values, axis=axis), np.maximum(known - 1, 0) // 2, axis)
    return np.squeeze(middle, axis)


def median(values: Array, axis: int) -> Array:
    middle: Array = (lower_median(values, axis) - lower_median(-values, axis)) / 2
    return middle


def spread(values: Array) -> float:
    """A standard deviation that outliers do not move."""
    return 1.4826 * float(np.median(np.abs(values - np.median(values)))) if values.size else 0.0


def correlation(first: Array, second: Array) -> float:
    """Of two arrays whose means have been taken out. Zero if either does not vary."""
    scale = float(np.sqrt(np.sum(first**2) * np.sum(second**2)))
    return float(np.sum(first * second)) / scale if scale > 0 else 0.0


def _windows(values: Array, neighbours: int, padding: Literal["edge", "reflect"]) -> Array:
    padded = np.pad(values, neighbours, padding)
    return as_strided(padded, (len(values), 2 * neighbours + 1), padded.strides * 2, writeable=False)


def running_median(values: Array, neighbours: int) -> Array:
    """Of each value and so many on each side."""
    return np.partition(_windows(values, neighbours, "reflect"), neighbours, axis=1)[:, neighbours].copy()


def without_narrow_peaks(values: Array, neighbours: int) -> Array:
    """It keeps steps, slopes and any peak that reaches so far on each side of some value."""
    floor: Array = _windows(_windows(values, neighbours, "edge").min(axis=1), neighbours, "edge").max(axis=1)
    return floor


def known(value: Any) -> float | None:
    """A report has None where a table has NaN."""
    return None if np.isnan(value) else float(value)
