"""Tells forwards that feed training, as generation and acting do in reinforcement learning, from evaluation."""

from __future__ import annotations

from rankprof.hooks.core.models import Model
from rankprof.hooks.core.optimizers import Optimizers
from rankprof.hooks.core.stacks import calling_frames, is_ours
from rankprof.hooks.core.upstream import loaded
from rankprof.hooks.iterations.batches import Batches

_MOST_UPDATES = 16  # on one rollout


class Rollouts:
    def __init__(self, optimizers: Optimizers, batches: Batches) -> None:
        self._optimizers, self._batches = optimizers, batches
        self._generated_at: int | None = None  # how many steps the optimizers had made by the latest generation
        self._is_rollout = self._awaits_training = False
        self._prompts: int | None = None  # the dataset of the last generation before the first update, if any
        self._first_scored_at: int | None = None  # how many steps they had made by the first forward without gradients

    def note_forward_without_gradients(self) -> None:
        if self._first_scored_at is None:
            self._first_scored_at = self._optimizers.step_count

    def agent_acts(self, model: Model) -> bool:
        """An agent acts in eval mode too. Unlike an evaluation, that begins with training and needs no loader."""
        if self._batches.is_fresh or (self._first_scored_at or 0) > _MOST_UPDATES:
            return False
        if not (loaded("gymnasium") or loaded("gym")):
            return False
        callers = {frame.f_code for frame in calling_frames() if not is_ours(frame.f_globals)}
        return not any("eval" in code.co_name for code in callers - model.training_callers)

    def note_generation(self, in_train_mode: bool) -> None:
        """It is a rollout in train mode, on a batch of the training data, or if it keeps coming before updates.

        That last kind has prompts of its own, and any other held-out data is for evaluation.
        """
        step_count, before, batches = self._optimizers.step_count, self._generated_at, self._batches
        if not step_count:
            self._prompts = batches.latest
        elif not in_train_mode and batches.is_held_out and batches.latest != self._prompts:
            self._awaits_training = False
            return
        if step_count != before:
            recurs = self._prompts is not None and before is not None and step_count - before <= _MOST_UPDATES
            self._generated_at, self._is_rollout = step_count, recurs or not step_count
        is_on_training_data = batches.is_fresh and not batches.is_held_out
        self._awaits_training = self._is_rollout or in_train_mode or is_on_training_data

    def note_training(self) -> None:
        self._awaits_training = False

    def holds(self, generates: bool) -> bool:
        """Whether a forward without gradients is a rollout, or scores one."""
        return self._awaits_training and (generates or not self._batches.is_fresh)
