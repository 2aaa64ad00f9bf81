"""Finds the iterations of an evaluation that the script does not mark. Each batch is one.

A batch may take many forwards, as in generation. They stay together if a loader gave the batch, or if one call of a
method such as `model.generate`, or of a diffusers pipeline, makes them all. Otherwise a module that runs again
begins the next iteration.
"""

from __future__ import annotations

import weakref
from types import FrameType

import torch

from rankprof.hooks.core.guard import guarded
from rankprof.hooks.core.models import Model
from rankprof.hooks.core.stacks import calling_frames, on_return
from rankprof.hooks.iterations.batches import Batches
from rankprof.hooks.iterations.tracker import IterationTracker
from rankprof.hooks.timing.marks import Mark
from rankprof.schema import EVAL, FORWARD, OTHER, PAUSED


class Evaluation:
    def __init__(self, tracker: IterationTracker, batches: Batches) -> None:
        self._tracker, self._batches = tracker, batches
        self._modules: set[int] = set()  # the ids of those that have run in this iteration
        self._from_loader = self._on_training_batch = False
        self.had_gradients = False  # the latest forward of the evaluation that is open
        # While it has had only one iteration: the training iteration's edges that it paused, with their own parts.
        self._paused: list[tuple[Mark, str]] = []
        self._method_call: weakref.ref[object] | None = None  # while a method of the model is making the forwards
        self._after_last_forward: Mark | None = None  # on the training iteration's timeline

    @property
    def is_open(self) -> bool:
        return bool(self._tracker.open) and self._tracker.open[-1].owner is self

    @property
    def is_open_on_a_loader(self) -> bool:
        return self.is_open and self._from_loader

    def fetch_begins(self) -> None:
        self._tracker.split()
        self._modules, self._paused = set(), []
        if not self.is_open:
            self._tracker.begin(self, self._tracker.phases.get(EVAL), detected=True)

    def forward_begins(self, model: Model, module: object, sampling: FrameType | None) -> None:
        """`sampling` is the frame of a pipeline's call. All its forwards are one iteration."""
        tracker = self._tracker
        if not self.is_open:
            tracker.split()
            training, self._on_training_batch = (
                tracker.open[-1].timeline.parts,
                self._batches.is_all_there_is_to_train_on,
            )
            paused = training.pause_since(self._batches.claim_for_evaluation())
            self.fetch_begins()
            self._paused = [*paused, (training.edges[-1], FORWARD)]
        elif id(module) in self._modules and not self._from_loader and self._method_call is None:
            self.fetch_begins()
        else:
            tracker.drop_boundary()
        if not self._modules:
            self._from_loader = self._batches.may_be_evaluated and self._batches.take()
        self._modules.add(id(module))
        self.had_gradients = torch.is_grad_enabled()
        if self._method_call is None and not self._from_loader:
            methods = [frame for frame in calling_frames() if frame is sampling or frame.f_code in model.methods]
            self._method_call = on_return(methods[-1], self._method_returned) if methods else None

    def forward_ended(self) -> None:
        if self.is_open and self._tracker.open[-1].timeline.on_own_thread():
            self._tracker.place_boundary()
            self._after_last_forward = self._tracker.open[-2].timeline.switch(PAUSED)

    @guarded
    def _method_returned(self, _: object) -> None:
        self._method_call = None
        if self._modules and not self._tracker.threads.mine().parts:
            self.forward_ended()

    @property
    def scored_a_training_batch(self) -> bool:
        """Whether it has had one iteration, on a fresh batch of training data, and nothing was fetched since."""
        return self.is_open and bool(self._paused) and self._on_training_batch and self._batches.is_used

    def take_back(self, part: str) -> None:
        """Call this when its only iteration turns out to be that part of the training iteration."""
        tracker, evaluated = self._tracker, self._tracker.open[-1]
        if not self.is_open or not self._paused or self._paused[0][0] not in tracker.open[-2].timeline.parts.edges:
            return
        for edge, own_part in self._paused:
            edge.part = part if own_part == FORWARD else own_part
        if self._after_last_forward is not None:
            self._after_last_forward.part = OTHER
        tracker.end(self, keep=False)
        if part == FORWARD:
            tracker.open[-1].counts.add(evaluated.counts)
        elif self._from_loader:
            self._batches.give_back()
        tracker.drop_detail()
        if not evaluated.number:
            tracker.phases.discard(EVAL)

    def leave(self) -> None:
        """The time since the last forward goes back to the training iteration."""
        self._method_call, self.had_gradients = None, False
        if self.is_open:
            ran = self._tracker.boundary is not None
            if ran and self._after_last_forward is not None:
                self._after_last_forward.part = OTHER
            self._tracker.end(self, finished=ran, keep=ran)
