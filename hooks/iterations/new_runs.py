"""Notices that a process has begun to train again, as in a notebook or a search over settings."""

from __future__ import annotations

from rankprof.hooks.core.models import Model
from rankprof.hooks.core.optimizers import Optimizers
from rankprof.hooks.iterations.tracker import IterationTracker
from rankprof.schema import TRAIN

_LEAST_ITERATIONS = 3  # a loop that makes a model for every iteration is one run


class NewRuns:
    def __init__(self, tracker: IterationTracker, optimizers: Optimizers) -> None:
        self._tracker, self._optimizers = tracker, optimizers
        self._step_count_at_old_model = -1  # at the latest forward of a model that has been updated in this run
        self._newest_model_since: int | None = None  # the iteration

    def begins_with(self, model: Model) -> bool:
        """Call this at each training forward. A new model with a new optimizer must run first after a step."""
        tracker, step_count = self._tracker, self._optimizers.step_count
        phase = tracker.phases.by_name.get(TRAIN)
        if model.step_count_at_first_forward is None:
            model.step_count_at_first_forward = step_count
        if phase is None:
            return False
        if model.step_count_at_first_forward < step_count:
            if not model.updated:
                model.updated, self._newest_model_since = True, phase.count
            self._step_count_at_old_model = step_count
            return False
        return (
            self._step_count_at_old_model != step_count
            and model.step_count_at_first_use in (None, step_count)  # a GAN's generator serves its critic first
            and self._newest_model_since is not None
            and phase.count - self._newest_model_since >= _LEAST_ITERATIONS - 1
            and not (tracker.boundary is not None and tracker.boundary.work_followed)
            and all(each.timeline.on_own_thread() for each in tracker.open)
            and self._optimizers.is_new_for(model)
        )
