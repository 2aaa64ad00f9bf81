"""What `rankprof predict` says, as plain values. None always means that a value is not known."""

from __future__ import annotations

from typing import NamedTuple


class Estimate(NamedTuple):
    """A value, and the interval that should hold the true value 9 times in 10. A measurement has all three equal."""

    value: float
    least: float
    most: float


class Predicted(NamedTuple):
    config: str
    ranks_per_stage: int  # consecutive ones
    stages_bytes: list[list[float]]  # the fields of an `Estimate`, for the peak of each pipeline stage
    iteration_ns: Estimate | None
    memory_is_measured: bool
    time_is_measured: bool
    fits: bool | None
    is_near_limit: bool  # the interval has values that fit and values that do not
    ran_out: bool  # a run of it did
    # The model's account, even where the whole was measured. Memory is that of the fullest stage, at its peak.
    parts_bytes: dict[str, float]
    parts_ns: dict[str, float] | None

    @property
    def peak_bytes(self) -> Estimate:
        return Estimate(*max(self.stages_bytes))


class Prediction(NamedTuple):
    layouts: list[Predicted]  # fastest first; without times, smallest first
    refused: dict[str, str]  # why, by label
    memory_configs: int  # how many measured configs each model learnt from
    time_configs: int
    limit_bytes: int | None
    notes: list[str]
