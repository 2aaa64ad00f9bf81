"""Scales the FLOPs of counted iterations to the others, by the sizes of their inputs.

Matrix layers grow with the size of an input, and attention with its square. Those are the features of a linear fit,
which is used only where further counts bear it out.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import numpy as np

from rankprof.hooks.flops.graph_size import BACKWARDS, NODES

Features = dict[Hashable, float]
Flops = tuple[float, float]  # the model's, and the hardware's

_EXACT = 0.002  # the fit's error on the counts, as a share of them
_MOST_ERROR = 0.015  # the standard error of a prediction
_SPARE_IF_INEXACT = 4  # counts beyond those that the fit needs, where the work also depends on the data
_FURTHEST_CHANGE = 1.5  # of the graph, over the largest that was counted. Work need not grow in step with it
_MOST_COUNTS, _MOST_CACHED = 64, 1000


class _Fit:
    def __init__(self, counts: list[tuple[Features, Flops]]) -> None:
        self._keys = list({key: None for features, _ in counts for key in features})
        rows = np.array([[features.get(key, 0) for key in self._keys] for features, _ in counts], float)
        self._scale = np.maximum(np.abs(rows).max(axis=0), 1)
        self._rows, self._flops = rows / self._scale, np.array([flops for _, flops in counts], float)
        self._inverse: Any = np.linalg.pinv(self._rows, 1e-9)
        projection = self._rows @ self._inverse
        self.spare = len(counts) - round(float(projection.trace()))
        errors = (projection @ self._flops - self._flops)[:, 1]
        self._noise = float(np.sqrt(errors @ errors / max(self.spare, 1)))
        # A graph that changes follows the data, so one count may bear the fit out by chance.
        self._of_the_graph = np.array([key in (NODES, BACKWARDS) for key in self._keys], bool)
        self.is_exact = self.spare > self._of_the_graph.any() and self._noise <= _EXACT * self._flops[:, 1].mean()

    def predict(self, features: Features) -> Flops | None:
        if not features.keys() <= set(self._keys) or not (self.is_exact or self.spare >= _SPARE_IF_INEXACT):
            return None
        row = np.array([features.get(key, 0) for key in self._keys]) / self._scale
        weights = row @ self._inverse
        model, hardware = (weights @ self._flops).tolist()
        is_covered = np.abs(weights @ self._rows - row).max() <= 1e-6 * np.abs(row).max()
        is_covered &= (np.abs(row[self._of_the_graph]) < _FURTHEST_CHANGE).all()
        is_close = self._noise * np.sqrt(weights @ weights) <= _MOST_ERROR * hardware
        return (model, hardware) if is_covered and is_close and model >= 0 else None


class Scaling:
    def __init__(self) -> None:
        self._counts: list[tuple[Features, Flops]] = []
        self._fit: _Fit | None = None
        self._cache: dict[Hashable, Flops | None] = {}

    def add(self, features: Features, flops: Flops) -> None:
        """The job may have changed, as when layers are unfrozen. If the latest counts agree, only they are kept."""
        counts = self._counts = [*self._counts[-_MOST_COUNTS:], (features, flops)]
        self._fit, self._cache = _Fit(counts), {}
        for first in range(1, len(counts) - 1) if self._fit.spare and not self._fit.is_exact else ():
            # Two may agree by chance, unless they are all but the first, which can hold a compiler's own work.
            if (fit := _Fit(counts[first:])).is_exact and (first == 1 or fit.spare > 1):
                self._fit, self._counts = fit, counts[first:]
                break

    @property
    def is_exact(self) -> bool:
        """If not, the work also depends on the data, and a prediction is right only on average."""
        return self._fit is not None and bool(self._fit.is_exact)

    def predict(self, features: Features) -> Flops | None:
        key = tuple(features.items())
        if key not in self._cache:
            if len(self._cache) > _MOST_CACHED:
                self._cache.clear()
            self._cache[key] = None if self._fit is None else self._fit.predict(features)
        return self._cache[key]
