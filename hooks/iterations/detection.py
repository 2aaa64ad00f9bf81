"""Finds the training iterations of a script that marks none.

An iteration ends at the last optimizer step before the next batch or forward. We learn only later that a step was the
last, so each step places a tentative boundary, and the first work of the next iteration confirms it. While another
optimizer's step is due, as in a GAN, only a new batch confirms it. Without a loader, so does a second step of the same
optimizer.
"""

from __future__ import annotations

from rankprof.hooks.core.models import Model, Models
from rankprof.hooks.core.optimizers import Optimizers
from rankprof.hooks.iterations.batches import Batches
from rankprof.hooks.iterations.evaluation import Evaluation
from rankprof.hooks.iterations.inference import Inference
from rankprof.hooks.iterations.model_calls import Calls, ModelCalls
from rankprof.hooks.iterations.model_copies import ModelCopies
from rankprof.hooks.iterations.moving_training import MovingTraining
from rankprof.hooks.iterations.rollouts import Rollouts
from rankprof.hooks.iterations.tracker import IterationTracker
from rankprof.hooks.iterations.training_loop import training_loop
from rankprof.hooks.timing.iteration import OpenIteration
from rankprof.hooks.timing.marks import Mark
from rankprof.schema import EVAL, FORWARD, NO_GRAD, TRAIN

_MOST_REPEATS = 16
_MOST_CHECKS = 2  # backward passes that a job may run only to try its model


class Detection:
    def __init__(self, tracker: IterationTracker, models: Models, optimizers: Optimizers) -> None:
        self._tracker, self._models, self._optimizers = tracker, models, optimizers
        self.batches = Batches()
        self.evaluation = Evaluation(tracker, self.batches)
        self.calls, self._rollouts = ModelCalls(), Rollouts(optimizers, self.batches)
        self._copies, self._moving = ModelCopies(models), MovingTraining(tracker)
        self.inference = Inference(tracker, optimizers, self.calls)
        self._repeats_left = 0  # steps that an optimizer may repeat on the latest batch, while another's is due
        self._backwards_before_a_step = 0
        self._enabled = True  # until the script marks its own training

    def _own_iteration(self) -> OpenIteration | None:
        """The innermost iteration, if it was detected on the calling thread."""
        iteration = self._tracker.open[-1] if self._tracker.open else None
        return (
            iteration if iteration is not None and iteration.detected and iteration.timeline.on_own_thread() else None
        )

    @property
    def never_updated(self) -> bool:
        """Whether the job has run backward again and again, and no optimizer that we know has stepped."""
        return self._backwards_before_a_step > _MOST_CHECKS and not self._optimizers.step_count

    def yield_to_script(self, phase_name: str) -> None:
        """Call this before the script begins an iteration of its own."""
        self._enabled &= phase_name != TRAIN
        if self._tracker.open and self._tracker.open[-1].detected:
            self.end_at_boundary()
            if phase_name == TRAIN:
                self._tracker.end(self, finished=False, keep=False)

    def end_at_boundary(self) -> None:
        self.evaluation.leave()
        self._tracker.split()

    def fetch_begins(self, dataset: int) -> None:
        self.inference.fetch_begins()
        if self._own_iteration() is None:
            return
        if self.batches.phase_of.get(dataset) == EVAL:
            self.evaluation.fetch_begins()
        else:
            self.end_at_boundary()

    def trains(self, model: Model) -> bool:
        """Whether a forward that begins now is training. A script that has no optimizer may leave gradients on."""
        if not model.gets_gradients or not model.trainable or self._evaluates_with_gradients(model):
            return False
        return not self.inference.enabled or self.inference.may_train

    def _evaluates_with_gradients(self, model: Model) -> bool:
        """Many scripts call `model.eval()` and leave out `torch.no_grad()`."""
        if not (model.trained and model.in_eval_mode) or model.trains_in_eval_mode:
            return False
        return self.batches.is_held_out and self._own_iteration() is not None

    def training_forward_begins(self, model: Model, is_new: bool) -> None:
        tracker, model.trains_in_eval_mode = self._tracker, model.in_eval_mode
        if self._own_iteration() is None:
            self._moving.follow_forward(model)
        if is_new and tracker.boundary is not None and tracker.open[0].number == 0:
            tracker.expect_another_step()  # the first iteration may have a second model to train
        was_scored = len(tracker.open) > 1 and self.evaluation.scored_a_training_batch
        if was_scored:
            model.labels_in_eval_mode |= not self.batches.is_held_out
            self.evaluation.take_back(NO_GRAD)
        if was_scored or self.batches.is_fresh:
            self._repeats_left = _MOST_REPEATS
        self.other_work_begins()
        self.training_begins()
        if self._own_iteration() is not None:
            self._moving.note_member(model)
        self._rollouts.note_training()
        if is_new and model.step_count_at_first_use == self._optimizers.step_count == 0:
            self.batches.forget_an_early_evaluation()
        self.batches.used(in_training=True)

    def other_forward_begins(self, model: Model, module: object, calls: Calls, owner: object) -> None:
        """A teacher also runs without gradients, but on the training batch, so its forward is no evaluation."""
        if model.step_count_at_first_use is None:
            model.step_count_at_first_use = self._optimizers.step_count
        if self._models.trained_count and not model.trained:
            self._copies.note_forward(model, self._tracker.training_number)
        self._rollouts.note_forward_without_gradients()
        if calls.sampling is not None:  # scripts leave their model in train mode to sample from it
            self._rollouts.note_generation(in_train_mode=False)
        elif calls.generate is not None:
            self._rollouts.note_generation(in_train_mode=not model.in_eval_mode)
        if self._own_iteration() is None:
            self.inference.call_begins(calls, owner)
        elif self._evaluates(model, calls):
            self.evaluation.forward_begins(model, module, calls.sampling)
        else:
            self.other_work_begins()
        if self.batches.is_fresh and not self.evaluation.is_open:
            self._repeats_left = _MOST_REPEATS
        self.batches.used(in_training=False)

    def _evaluates(self, model: Model, calls: Calls) -> bool:
        if model.gets_gradients:
            return self._evaluates_with_gradients(model)
        generates = calls.generate is not None or calls.sampling is not None
        if self._rollouts.holds(generates) and not (self.evaluation.is_open and self.batches.is_held_out):
            return False
        if generates:
            return True
        if model.labels_in_eval_mode and self.batches.continues_training:
            return False
        if self.batches.is_held_out:
            return True
        if not (model.in_eval_mode and (model.trained or self._copies.is_evaluated(model))):
            return False
        return self.evaluation.is_open_on_a_loader or not self._rollouts.agent_acts(model)

    def other_work_begins(self) -> None:
        """Call this for work that follows the last update and any evaluation."""
        if (self._tracker.boundary is not None or len(self._tracker.open) > 1) and self._own_iteration() is not None:
            self.evaluation.leave()
            self._tracker.confirm_boundary(even_in_step=True)

    def training_begins(self) -> None:
        """Call this for a forward with gradients, or a backward."""
        tracker = self._tracker
        self.inference.stop()
        if not tracker.open and self._enabled and tracker.accepts_iterations and not tracker.trains_on_another_thread:
            tracker.begin(self, tracker.phases.get(TRAIN), detected=True)
        if tracker.open:
            tracker.open[-1].has_trained = True

    def backward_begins(self, accumulates: bool) -> None:
        """After an update, a backward with no forward of its own belongs to it, unless forwards cannot be seen.

        An evaluation may take gradients that it does not accumulate, as for an attack or a saliency map.
        """
        tracker = self._tracker
        if self._only_infers():
            return
        if (tracker.boundary is not None or len(tracker.open) > 1) and self._own_iteration() is not None:
            if self.evaluation.had_gradients and not accumulates:
                tracker.drop_boundary()
                return
            if self.evaluation.had_gradients:
                self.batches.used(in_training=True)  # the job trains on that data after all
                self.evaluation.take_back(FORWARD)
            self.evaluation.leave()
            step_is_due = tracker.boundary is not None and tracker.boundary.step_is_due
            if not step_is_due and any(model.trained for model, _ in self._models.alive()):
                tracker.drop_boundary()
            else:
                tracker.confirm_boundary(even_in_step=True)
        self.training_begins()
        if not self._optimizers.step_count and self._own_iteration() is not None:
            self._backwards_before_a_step += 1
        if tracker.recorder.header is None and self._own_iteration() is not None:
            tracker.recorder.open()

    def _only_infers(self) -> bool:
        """Guided sampling takes gradients too, but with no optimizer, and with its models in eval mode."""
        if not self.inference.enabled or self.inference.may_train:
            return False
        return {model.in_eval_mode for model, _ in self._models.alive()} == {True}

    def step_ended(self, optimizer: object, end: Mark | None = None) -> None:
        """`optimizer` is None for steps inside a backward or a replayed graph. `end` is the step's last mark."""
        tracker, optimizers = self._tracker, self._optimizers
        if self._own_iteration() is not None:
            self._moving.note_member(optimizer)
        elif self._moving.follow_step(optimizer):  # the work that led to this step may have gone unseen
            self.other_work_begins()
            self.training_begins()
            tracker.drop_detail()
            tracker.open[-1].counts.forget_inputs()
        if len(tracker.open) > 1 and self._own_iteration() is not None:
            if self.evaluation.had_gradients:
                self.batches.used(in_training=True)
            self.evaluation.leave()
            end = None
        if not tracker.open:
            return
        boundary, iteration = tracker.boundary, tracker.open[-1]
        if iteration.detected and not iteration.timeline.on_own_thread():
            return
        if boundary and boundary.work_followed and optimizers.has_stepped(optimizer, iteration.number):
            self._repeats_left -= 1
            if self._repeats_left < 0:
                tracker.split()  # the step that was due has not come
                iteration, end = tracker.open[-1], None
        iteration.has_updated = True
        optimizers.note_step(optimizer, iteration.number)
        if iteration.has_trained and iteration is self._own_iteration():
            tracker.recorder.open()
            if iteration.number == 0:
                tracker.recorder.set_fact("training_loop", training_loop(self._models.forward_callers))
            step_is_due = optimizers.another_is_due(optimizer, iteration.number, self._models)
            if not step_is_due:
                self._repeats_left = 0
            tracker.place_boundary(step_is_due, end)
