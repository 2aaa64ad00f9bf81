"""Joins what the user said of a job with what was measured of it, and predicts its layouts."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from rankprof.analysis.arrays import Array
from rankprof.analysis.predicting import memory, timing
from rankprof.analysis.predicting.cases import Cases
from rankprof.analysis.predicting.fit import MOST_FITTED, Fit, Sample
from rankprof.analysis.predicting.job import BATCHES, USUAL, Choice, Job, Refusal, job_from, micro_batches, why_not
from rankprof.analysis.predicting.measurement import Measurement
from rankprof.analysis.predicting.posterior import DRAWS
from rankprof.analysis.predicting.results import Estimate, Predicted, Prediction
from rankprof.analysis.wording import counted, listed

_CHUNK = 256  # layouts, whose draws then stay in the processor's cache
_FRAGMENTATION = 1.1  # a full allocator empties its cache, but cannot use all that it has then
_RESERVING_SPREAD = 0.05  # how much layouts differ in what the allocator reserves over the peak, at the least
_MOST_RANKS = 1 << 20
_POOR_FIT = {"memory": 0.1, "time": 0.25}  # a miss of this share, on a config that was learnt from
_NO_FIT = {"memory": 0.5, "time": 2.0}


class Predictor:
    def __init__(self, given: Mapping[str, Any], measurements: Sequence[Measurement], limit_bytes: int | None) -> None:
        """`given` has keys of `[model]`. It describes the job to predict, and whatever a measurement does not say."""
        self._described = _joined(_agreed(measurements), given)
        self.job, self._limit_bytes = job_from(self._described), limit_bytes
        self._samples = [Sample(self._job_of(each), each) for each in measurements]
        self.fit = Fit(self._samples)
        self._misses = self.fit.worst_misses()
        for name, (miss, label) in self._misses.items():
            if miss > _NO_FIT[name]:
                advice = "check [model], and the unit of the measurements"
                raise Refusal(f"the model cannot explain the {name} of {label}, and is off by {miss:.0%}; {advice}")
        self.measured = {each.choice.key(job): each for job, each in self._samples if not self._differences(job, each)}
        ratios = [each.reserved_bytes / max(each.peaks_bytes.values()) for each in measurements if each.reserved_bytes]
        self._reserving = statistics.median(ratios) if ratios else None
        self._reserving_spread = max(_RESERVING_SPREAD, float(np.log(ratios).std())) if ratios else 0
        self._capacity_bytes = min(filter(None, (each.capacity_bytes for each in measurements)), default=None)
        self.has_times = bool(self.fit.with_time) and bool(self.job.global_batch or self.job.micro_batches)
        # The highest allocated peak that fits the device. If no record gives its size, the user's limit may be that.
        capacity_bytes = self._capacity_bytes and self._capacity_bytes / _FRAGMENTATION
        room_bytes = capacity_bytes or (limit_bytes or np.inf) / (self._reserving or 1)
        # Nor does anything fit that is higher than what a run needed when it ran out.
        self.device_room_bytes = min(
            [room_bytes, *(size for one in measurements for size in one.needed_bytes.values())]
        )
        self._room_bytes = Estimate(*self.rooms_bytes(np.array([0, 1.645, -1.645])).tolist())

    def rooms_bytes(self, normal: Array) -> Array:
        """The highest peak that fits both device and limit, if the allocator reserves that many deviations more."""
        reserving = np.maximum((self._reserving or 1) * np.exp(self._reserving_spread * normal), 1)
        return np.asarray(np.minimum(self.device_room_bytes, (self._limit_bytes or np.inf) / reserving))

    def _job_of(self, measured: Measurement) -> Job:
        try:
            job = job_from(_joined(self._described, measured.described))
        except Refusal as error:
            raise Refusal(f"{measured.source}: {error}") from None
        if reason := why_not(job, measured.choice):
            raise Refusal(f"{measured.source}: {measured.choice.label} is no layout of this model, as {reason}")
        return job

    def _differences(self, job: Job, measured: Measurement) -> list[str]:
        """Between a measured job and the one to predict. A vocabulary is padded to suit the layout."""
        same = {"micro_batch", *BATCHES, *["sequence_parallel"] * (measured.choice.ranks(("tp",)) == 1)}
        same |= {"vocabulary"} if abs(job.vocabulary / self.job.vocabulary - 1) < 0.05 else set()
        keys = [key for key, own, wanted in zip(Job._fields, job, self.job) if own != wanted and key not in same]
        choice = measured.choice._replace(micro_batch=measured.choice.key(job)[-1])
        counts = {micro_batches(each, choice) for each in (job, self.job)}
        return keys + ["global_batch"] * (len(counts) > 1 and None not in counts)

    def why_not(self, choice: Choice) -> str | None:
        return f"it has over {_MOST_RANKS:,} ranks" if choice.ranks() > _MOST_RANKS else why_not(self.job, choice)

    def cases(self, choices: Sequence[Choice]) -> Iterator[Cases]:
        for start in range(0, len(choices), _CHUNK):
            yield Cases([(self.job, choice) for choice in choices[start : start + _CHUNK]])

    def samples_in(self, choice: Choice) -> int:
        """In proportion to those of an iteration."""
        return self.job.global_batch or choice.ranks(("dp", "ep")) * (choice.micro_batch or self.job.micro_batch)

    def has_fitted(self, measured: Measurement) -> bool:
        return not measured.ran_out and (measured.reserved_bytes or 0) <= (self._limit_bytes or np.inf)

    def predict(self, choices: Sequence[Choice]) -> Prediction:
        reasons = {choice: self.why_not(choice) for choice in choices}
        refused = {choice.label: reason for choice, reason in reasons.items() if reason}
        if not (possible := [choice for choice, reason in reasons.items() if not reason]):
            raise Refusal("no layout of the grid can be predicted; {}: {}".format(*next(iter(refused.items()))))
        rows = (row for cases in self.cases(possible) for row in self._rows(cases))
        layouts = [self._layout(choice, *row) for choice, row in zip(possible, rows)]
        costs = [
            one.iteration_ns.value / self.samples_in(choice) if one.iteration_ns else one.peak_bytes.value
            for choice, one in zip(possible, layouts)
        ]
        order = sorted(range(len(layouts)), key=lambda place: (not layouts[place].iteration_ns, costs[place]))
        limit_bytes = min(filter(None, (self._limit_bytes, self._capacity_bytes)), default=None)
        learnt = len(self.fit.with_memory), len(self.fit.with_time)
        notes = list(self._notes(varies_micro_batch=all(choice.micro_batch for choice in possible)))
        return Prediction([layouts[place] for place in order], refused, *learnt, limit_bytes, notes)

    def _rows(self, cases: Cases) -> Iterator[tuple[Any, ...]]:
        peaks, parts = _estimates(self.fit.peaks_bytes(cases), of_memory=True), self.fit.parts_bytes(cases)
        fullest, rows = peaks[..., 0].argmax(1), np.arange(len(cases))
        parts = parts[rows, fullest].astype(float)
        parts *= (peaks[rows, fullest, 0] / parts.sum(1))[:, None]
        times: list[Any] = [[None] * len(cases)] * 2
        if self.has_times:
            draws, shares = self.fit.times_ns(cases)
            estimates = _estimates(draws, of_memory=False)
            times = [estimates.tolist(), (shares * estimates[:, :1]).tolist()]
        return zip(_every_stage(cases, peaks), parts.tolist(), *times)

    def _layout(self, choice: Choice, stages: Any, parts_bytes: Any, time: Any, parts_ns: Any) -> Predicted:
        measured = self.measured.get(choice.key(self.job)) or Measurement(choice, "")
        for stage, peak_bytes in measured.peaks_bytes.items():
            stages[stage] = [peak_bytes] * 3
        for stage, needed_bytes in measured.needed_bytes.items():
            stages[stage] = [max(each, needed_bytes) for each in stages[stage]]
        time = [measured.iteration_ns] * 3 if measured.iteration_ns else time
        (peak, least, most), room = map(max, zip(*stages)), self._room_bytes
        if measured.ran_out or (measured.reserved_bytes and room.value < np.inf):
            fits, is_near = self.has_fitted(measured), False
        else:
            fits, is_near = peak <= room.value, least <= room.most and most > room.least
        return Predicted(
            choice.label,
            choice.ranks() // len(stages),
            stages,
            time and Estimate(*time),
            memory_is_measured=len(measured.peaks_bytes) == len(stages),
            time_is_measured=bool(measured.iteration_ns),
            fits=bool(fits) if measured.ran_out or room.value < np.inf else None,
            is_near_limit=bool(is_near),
            ran_out=measured.ran_out,
            parts_bytes=dict(zip(memory.PARTS, parts_bytes)),
            parts_ns=parts_ns and dict(zip(timing.PARTS, parts_ns)),
        )

    def _notes(self, varies_micro_batch: bool) -> Iterator[str]:
        if not self.fit.with_memory:
            yield "memory is uncalibrated: it follows from the model's shape, with no measurement"
        if not (self.job.global_batch or self.job.micro_batches):
            yield "global_batch is not known, so every pipeline is taken to be full, and no time is predicted"
        elif not self.has_times:
            yield "no time is predicted, as none was measured and the speed of the machine is not known"
        elif not self.job.global_batch:
            yield "the batch grows with the replicas, so layouts are ranked by their time for one sample"
        known = {*self._described, *["micro_batch"] * varies_micro_batch}
        if assumed := [f"{key} = {str(value).lower()}" for key, value in USUAL.items() if key not in known]:
            yield f"it is assumed that {', '.join(assumed)}; say otherwise under [model]"
        for name, (miss, label) in self._misses.items():
            if miss > _POOR_FIT[name]:
                yield f"the model is {miss:.0%} off the measured {name} of {label}; check [model] and that measurement"
        if others := [(each, keys) for job, each in self._samples if (keys := self._differences(job, each))]:
            keys = sorted({key for _, own in others for key in own})
            yield f"{counted(len(others), 'run')} had another {listed(keys)} than [model], and only served to calibrate"
        if len(self._samples) > MOST_FITTED:
            yield f"each model was fitted to at most {MOST_FITTED} of the {len(self._samples):,} measured configs"
        if self._limit_bytes is not None and self._reserving is None:
            yield "the limit is compared with allocated memory, as no record shows how much more the allocator reserves"
        elif self._limit_bytes is not None and self._reserving is not None:
            yield f"for the limit, the allocator is taken to reserve {self._reserving - 1:.0%} over the peak, as it did"


def _agreed(measurements: Sequence[Measurement]) -> dict[str, Any]:
    """Where runs differ, the first one's value. But a batch is kept only if it is the same in all."""
    agreed = {key: value for each in reversed(measurements) for key, value in each.described.items()}
    for key in BATCHES:
        if len({each.described[key] for each in measurements if key in each.described}) > 1:
            del agreed[key]
    return agreed


def _joined(under: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    says_batch = any(key in over for key in BATCHES)
    return {**{key: value for key, value in under.items() if not (says_batch and key in BATCHES)}, **over}


def _estimates(draws: Array, of_memory: bool) -> Array:
    """The first axis gives way to a last one, with the fields of an `Estimate`."""
    ordered = np.sort(np.ascontiguousarray(np.moveaxis(draws, 0, -1)), -1)
    inside = ordered[..., DRAWS // 20 : -(DRAWS // 20)]
    # A peak's draws may fall into two clusters, with a median that jumps between them. A time's have a long tail.
    middle = inside.mean(-1, dtype=float) if of_memory else ordered[..., DRAWS // 2]
    return np.stack([middle, inside[..., 0], inside[..., -1]], -1).astype(float)


def _every_stage(cases: Cases, telling: Array) -> Iterator[list[list[float]]]:
    """A middle stage's peak is linear in its micro-batches in flight."""
    counts = cases.pp[:, 0].astype(int)
    case = np.repeat(np.arange(len(cases)), counts)
    stage = (np.arange(counts.sum()) - (counts.cumsum() - counts)[case])[:, None]
    pp, most = cases.pp[case], cases.micro_batches[case]
    here, second, last_but_one = (np.minimum(each, most) for each in (pp - stage, pp - 1, 2))
    share = (here - last_but_one) / np.maximum(second - last_but_one, 1)
    middle = telling[case, 2] + share * (telling[case, 1] - telling[case, 2])
    rows = np.where(stage == 0, telling[case, 0], np.where(stage == pp - 1, telling[case, 3], middle)).round().tolist()
    return (rows[end - count : end] for end, count in zip(counts.cumsum().tolist(), counts.tolist()))
