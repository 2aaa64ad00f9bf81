"""Finds the iterations of a script that marks none.

A training iteration ends at the last optimizer step before the next training forward. We learn that a step was the last
only later, so each step places a cut, and the next thing that belongs to a new iteration makes the cut final.
Evaluation is found in the same way, with a cut after each forward.
"""

from __future__ import annotations

import threading

from rankprof.hooks.iterations.tracker import IterationTracker
from rankprof.hooks.timing.marks import Mark
from rankprof.hooks.core.models import Model
from rankprof.hooks.timing.iteration import OpenIteration
from rankprof.schema import EVAL, OTHER, TRAIN

_MAX_DATASETS = 1000


class Detection:
    def __init__(self, tracker: IterationTracker) -> None:
        self._tracker = tracker
        self._training, self._evaluating = object(), object()  # the owners of our iterations
        self.feeds: dict[int, str] = {}  # the phase that each dataset feeds, by its id
        # The datasets that gave the latest batch, each with the edge at which it was first asked.
        self._batch: dict[int, Mark | None] = {}
        self._batch_used = False
        self._evaluated: list[Model] = []
        self._after_evaluation: Mark | None = None
        tracker.before_close = self._leave_evaluation

    def _turn(self) -> OpenIteration | None:
        """The innermost iteration, if it is ours and this thread's."""
        iteration = self._tracker.open[-1] if self._tracker.open else None
        return iteration if iteration is not None and iteration.detected and iteration.timeline.thread == threading.get_ident() else None

    def _unsettled(self) -> bool:
        """Whether our iteration may have a cut, or be one of evaluation. Mostly it does not, which is quick to see."""
        tracker = self._tracker
        return (tracker.boundary is not None or len(tracker.open) > 1) and self._turn() is not None

    def _in_evaluation(self) -> bool:
        return bool(self._tracker.open) and self._tracker.open[-1].owner is self._evaluating

    # Data

    def fetch_begins(self, dataset: int) -> None:
        if self.feeds.get(dataset) != EVAL:
            self.next_work()
        elif self._turn() is not None:
            self._evaluate(None)

    def fetched(self, dataset: int, began: Mark | None, exhausted: bool) -> None:
        if self._batch_used:
            self._batch, self._batch_used = {}, False
            if len(self.feeds) > _MAX_DATASETS:
                self.feeds.clear()
        if exhausted and self.feeds.get(dataset) == EVAL:
            self._batch.pop(dataset, None)
        elif len(self._batch) < _MAX_DATASETS:
            self._batch[dataset] = self._batch.pop(dataset, began)

    @property
    def batch_is_known(self) -> bool:
        """Whether all of the latest batch is from datasets that have been trained on."""
        return all(self.feeds.get(dataset) == TRAIN for dataset in list(self._batch))

    def batch_is_trained_on(self) -> None:
        for dataset in list(self._batch):
            self.feeds[dataset] = TRAIN
        self._batch_used = True

    # Forward

    def forward_begins(self, model: Model, with_gradients: bool) -> None:
        if with_gradients and model.trainable:
            model.trained = True
            self.batch_is_trained_on()
            self.next_work()
            self.worked()
        elif self._turn() is not None:
            latest = next(reversed(self._batch), None)
            new_data = latest is not None and self.feeds.get(latest) != TRAIN
            # A teacher or a reference model also runs without gradients, but on the training batch.
            if not with_gradients and (new_data or (model.trained and not model.in_training_mode)):
                self._evaluate(model)
            else:
                self.next_work()
        self._batch_used = True

    def forward_ended(self) -> None:
        if self._in_evaluation() and self._turn() is not None:
            self._tracker.place_cut()
            self._after_evaluation = self._tracker.open[-2].timeline.pause()

    def _evaluate(self, model: Model | None) -> None:
        tracker = self._tracker
        if not self._in_evaluation():
            tracker.split()
            latest = next(reversed(self._batch), None)
            if model is not None and latest is not None and not self._batch_used:
                self.feeds.setdefault(latest, EVAL)
                tracker.open[-1].timeline.parts.pause_since(self._batch[latest])
            tracker.begin_detected(self._evaluating, EVAL)
            self._evaluated = []
        elif model is None or model in self._evaluated:
            tracker.split()
            self._evaluated = []
        else:  # another model runs on the same batch
            tracker.drop_cut()
        if model is not None:
            self._evaluated.append(model)

    def _leave_evaluation(self) -> None:
        if self._in_evaluation():
            if self._tracker.boundary is None:
                self._tracker.cancel(self._evaluating)
            else:
                if self._after_evaluation is not None:
                    self._after_evaluation.part = OTHER
                self._tracker.end(self._evaluating)

    # Training

    def next_work(self) -> None:
        """Something begins that follows the last update and any evaluation."""
        if self._unsettled():
            self._leave_evaluation()
            self._tracker.split()

    def worked(self) -> None:
        """A training forward, or a backward, begins."""
        tracker = self._tracker
        if not tracker.open and tracker.detecting:
            tracker.begin_detected(self._training, TRAIN)
        if tracker.open:
            tracker.open[-1].worked = True

    def backward_begins(self) -> None:
        """After an update, a backward with no forward of its own belongs to it, unless forwards cannot be seen."""
        tracker = self._tracker
        if self._unsettled():
            self._leave_evaluation()
            if any(model.trained for model, _ in tracker.models.alive()):
                tracker.drop_cut()
            else:
                tracker.split()
        self.worked()
        if tracker.recorder.header is None and self._turn() is not None:
            tracker.open_record()

    def updated(self) -> None:
        """An optimizer's step has ended."""
        if self._unsettled():
            self._leave_evaluation()
        iteration = self._tracker.open[-1] if self._tracker.open else None
        if iteration is not None:
            iteration.updated = True
            if iteration.worked and iteration is self._turn():
                self._tracker.open_record()
                self._tracker.place_cut()
