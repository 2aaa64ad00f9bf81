"""Fits the models of memory and time to measurements, and draws what they then expect of other layouts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rankprof.analysis.arrays import Array
from rankprof.analysis.predicting import memory, timing
from rankprof.analysis.predicting.cases import Cases
from rankprof.analysis.predicting.job import Job, micro_batches
from rankprof.analysis.predicting.measurement import Measurement
from rankprof.analysis.predicting.posterior import Constants, draw, errors, log_density

MOST_FITTED = 48  # configs. More would take longer, and tell little more of so few constants
_STATE_SPREAD = 0.02  # of the weights, gradients and optimizer state that a record counted
_PART_SPREAD = 0.1  # of a part of the time, which a record and the model delimit a little differently
_NEGLIGIBLE = 0.02  # a share of the iteration. The error of a part that is smaller says nothing


class Sample(NamedTuple):
    job: Job
    measured: Measurement


def telling_stages(cases: Cases) -> Array:
    """The first two and the last two. Those between differ only in their micro-batches in flight."""
    last = cases.pp - 1
    return np.concatenate([0 * last, np.minimum(1, last), np.maximum(last - 1, 0), last], 1)


class Fit:
    def __init__(self, samples: Sequence[Sample]) -> None:
        """The order of the samples does not matter."""
        ordered = sorted(samples, key=lambda each: each.measured.choice.key(each.job))
        with_memory = [each for each in ordered if each.measured.peaks_bytes or each.measured.needed_bytes]
        with_time = [
            each for each in ordered if each.measured.iteration_ns and micro_batches(each.job, each.measured.choice)
        ]
        self.with_memory, self.with_time = _some(with_memory), _some(with_time)
        self.memory = draw(memory.PRIORS, _MemoryFit(self.with_memory) if with_memory else None)
        self.time = draw(timing.PRIORS, _TimeFit(self.with_time) if with_time else None)
        self._errors = errors()

    def peaks_bytes(self, cases: Cases) -> Array:
        """By draw, case and telling stage, with the error that the model makes."""
        peaks = memory.Memory(cases, telling_stages(cases)).peak_bytes(self.memory)
        return np.asarray(peaks * np.exp(self.memory["spread"] * self._errors))

    def times_ns(self, cases: Cases) -> tuple[Array, Array]:
        """By draw and case, with the error that the model makes; and the share of each part, by case."""
        times = timing.Timing(cases).times(self.time)
        shares = np.concatenate([(part / times.whole).mean(0) for part in times.parts], -1)
        return (times.whole * np.exp(self.time["spread"] * self._errors))[..., 0] * 1e9, shares

    def time_errors(self) -> tuple[Array, Array]:
        """By draw: the error that `times_ns` adds to the log of every time, and the spread of such errors."""
        return (self.time["spread"] * self._errors)[..., 0], self.time["spread"][..., 0]

    def parts_bytes(self, cases: Cases) -> Array:
        """By case, telling stage and part."""
        typical = {name: np.median(each, 0, keepdims=True) for name, each in self.memory.items()}
        return memory.Memory(cases, telling_stages(cases)).parts_bytes(typical)

    def worst_misses(self) -> dict[str, tuple[float, str]]:
        """For `memory` and `time`: the largest relative error on what was learnt from, and its config."""
        misses = {}
        for name, samples, kind, constants in (
            ("memory", self.with_memory, _MemoryFit, self.memory),
            ("time", self.with_time, _TimeFit, self.time),
        ):
            if samples:
                by_case = np.nan_to_num(abs(kind(samples).ratios(constants) - 1)).max(-1)
                misses[name] = float(by_case.max()), samples[int(by_case.argmax())].measured.choice.label
        return misses


def _some(samples: list[Sample]) -> list[Sample]:
    return [samples[place] for place in sorted(np.random.default_rng(0).permutation(len(samples))[:MOST_FITTED])]


def _cases(samples: list[Sample]) -> Cases:
    return Cases([(each.job, each.measured.choice) for each in samples])


def _weights(samples: list[Sample]) -> Array:
    """A layout with recomputation and without share much of their error, so together they count for less than two."""
    sizes = [each.measured.choice.sizes for each in samples]
    return np.array([[sizes.count(each) ** -0.5] for each in sizes], np.float32)


class _MemoryFit:
    def __init__(self, samples: list[Sample]) -> None:
        stages = np.zeros((len(samples), 3))
        self._peaks, self._needed, *self._state = np.full((5, len(samples), 3), np.nan, np.float32)
        for row, (_, measured) in enumerate(samples):
            known = sorted(measured.peaks_bytes or measured.needed_bytes)
            for column, stage in enumerate(dict.fromkeys([*known[:2], known[-1]])):
                stages[row, column] = stage
                self._peaks[row, column] = measured.peaks_bytes.get(stage, np.nan)
                self._needed[row, column] = measured.needed_bytes.get(stage, np.nan)
                for part, size in zip(self._state, measured.state_bytes.get(stage, ())):
                    part[row, column] = size or np.nan
        self._model, self._weights = memory.Memory(_cases(samples), stages), _weights(samples)
        self._has_state = not np.isnan(self._state).all()

    def __call__(self, k: Constants) -> Array:
        peaks = self._model.peak_bytes(k)
        density = log_density(peaks, self._peaks, k["spread"])
        # A run that ran out of memory shows only that its peak is no lower than what it had asked for.
        density -= 3 * np.log1p((np.fmax(np.log(self._needed / peaks), 0) / k["spread"]) ** 2 / 5)
        for predicted, counted in zip(self._model.state(k), self._state) if self._has_state else ():
            density += log_density(predicted, counted, _STATE_SPREAD)
        return np.asarray((density * self._weights).sum((1, 2)))

    def ratios(self, k: Constants) -> Array:
        return np.asarray(np.median(self._model.peak_bytes(k), 0) / self._peaks)


class _TimeFit:
    def __init__(self, samples: list[Sample]) -> None:
        rows = [(one.iteration_ns, one.working_ns, one.optimizer_ns, one.on_wire_ns) for _, one in samples]
        self._whole, *self._parts = (np.array(rows, float).T[:, :, None] / 1e9).astype(np.float32)
        self._model, self._weights = timing.Timing(_cases(samples)), _weights(samples)
        self._has_parts = not np.isnan(self._parts).all()

    def __call__(self, k: Constants) -> Array:
        times, floor = self._model.times(k), _NEGLIGIBLE * self._whole
        density = log_density(times.whole, self._whole, k["spread"])
        for predicted, measured in zip(times.rank_means(), self._parts) if self._has_parts else ():
            density += log_density(predicted + floor, measured + floor, _PART_SPREAD)
        return np.asarray((density * self._weights).sum((1, 2)))

    def ratios(self, k: Constants) -> Array:
        return np.asarray(np.median(self._model.times(k).whole, 0) / self._whole)
