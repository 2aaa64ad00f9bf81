"""Tells the evaluation of a moving average from a teacher's forward. Both run a copy of a trained model."""

from __future__ import annotations

from rankprof.hooks.core.models import Model, Models

_LONGEST_REGULAR_GAP = 2  # iterations, between the forwards of a model that training depends on


class ModelCopies:
    """A copy is known by its number of parameters, since a job may make a new one for each use."""

    def __init__(self, models: Models) -> None:
        self._models = models
        self._latest: dict[int, tuple[int, bool]] = {}  # the iteration in which a copy last ran, and if after a gap

    def note_forward(self, model: Model, number: int) -> None:
        """Call this at each forward of a model that is not trained, with the number of the training iteration."""
        if any(each.trained and each.size == model.size for each, _ in self._models.alive()):
            before, _ = self._latest.get(model.size, (0, False))
            if number > before:
                self._latest[model.size] = number, number - before > _LONGEST_REGULAR_GAP

    def is_evaluated(self, model: Model) -> bool:
        """Whether it is a copy that runs only now and then."""
        return self._latest.get(model.size, (0, False))[1]
