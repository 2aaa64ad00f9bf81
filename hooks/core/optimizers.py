"""The job's optimizers, and the order in which they step. A framework's engine may stand for an optimizer."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator
from typing import Any, Callable

from rankprof.hooks.core.models import Model, Models, parameters

StateOf = Callable[[Any], Iterable[object]]
_DUE_FOR_ITERATIONS = 16  # a GAN's generator may step only once in so many


class Optimizers:
    def __init__(self) -> None:
        # These are by id, since an optimizer need not be hashable.
        self.built: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # and yet to step
        self.with_state: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        # Optimizers that are not torch's, each with a function that gives the tensors of its state.
        self._others: dict[int, tuple[weakref.ref[Any], StateOf]] = {}
        # In the order of their first steps, each with the iteration of its latest.
        self._steps: dict[int, tuple[weakref.ref[Any], int]] = {}
        self.step_count = 0

    def step_begins(self, optimizer: object) -> None:
        """Call this for torch's own optimizers, even inside a framework's step."""
        if id(optimizer) not in self.with_state:
            self.with_state[id(optimizer)] = optimizer
            self.built.pop(id(optimizer), None)

    def note_other(self, optimizer: object, state_of: StateOf) -> None:
        if id(optimizer) not in self._others:
            key = id(optimizer)
            self._others[key] = weakref.ref(optimizer, lambda _: self._others.pop(key, None)), state_of

    def states(self) -> Iterator[object]:
        """Each is a tensor, or holds some."""
        for optimizer in list(self.with_state.values()):
            yield from list(optimizer.state.values())
        for reference, state_of in list(self._others.values()):
            yield from () if (optimizer := reference()) is None else state_of(optimizer)

    def note_step(self, optimizer: object, number: int) -> None:
        self.step_count += 1
        if optimizer is not None:
            known = self._steps.get(id(optimizer))
            if known is None or known[0]() is not optimizer:
                self._steps = {key: step for key, step in self._steps.items() if step[0]() is not None}
                self.built.pop(id(optimizer), None)  # a gradient scaler may skip its first steps
            self._steps[id(optimizer)] = weakref.ref(optimizer), number

    def has_stepped(self, optimizer: object, number: int) -> bool:
        return optimizer is None or self._steps.get(id(optimizer), (None, None))[1] == number

    def another_is_due(self, optimizer: object, number: int, models: Models) -> bool:
        """Whether an optimizer that usually steps after this one has yet to step in this iteration."""
        if optimizer is None:
            return False
        if number == 0:  # no order is known yet, so we look for anything that still needs a step
            trainable = [model for model, _ in models.alive() if model.trainable and not model.in_eval_mode]
            return bool(self.built) or len({_updates(self.with_state.values(), model) for model in trainable}) > 1
        for key, (reference, latest) in reversed(self._steps.items()):
            if key == id(optimizer):
                break
            if reference() is not None and 0 < number - latest <= _DUE_FOR_ITERATIONS:
                return True
        return False

    def is_new_for(self, model: Model) -> bool:
        """Whether an optimizer that has never stepped is to train the model."""
        all_are_gone = all(reference() is None for reference, _ in self._steps.values()) and not self.with_state
        return all_are_gone or _updates(self.built.values(), model)


def _updates(optimizers: Iterable[Any], model: Model) -> bool:
    groups = (group for optimizer in list(optimizers) for group in getattr(optimizer, "param_groups", ()))
    stepped, module = {id(parameter) for group in groups for parameter in group["params"]}, model.module
    return bool(stepped) and module is not None and any(id(each) in stepped for each in parameters(module))
