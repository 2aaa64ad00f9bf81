"""Stretches of time. Each is a row of its start and its end."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from rankprof.analysis.arrays import Array


def union_of(intervals: Iterable[Array]) -> Array:
    """In order, and without overlaps."""
    rows = np.concatenate([np.empty((0, 2)), *intervals])
    rows = rows[np.argsort(rows[:, 0])]
    rows[:, 1] = np.maximum.accumulate(rows[:, 1])
    rows[1:, 0] = np.maximum(rows[1:, 0], rows[:-1, 1])
    return rows


def within_ns(union: Array, first_ns: float, last_ns: float) -> float:
    return float(np.diff(np.clip(union, first_ns, last_ns)).sum())
