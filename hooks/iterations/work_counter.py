"""Counts an iteration's work: what the script or its framework says, and the samples and tokens in the model's inputs.

Padding shows only in a tensor's values, and reading those on an accelerator would synchronise. So it is counted on the
CPU: in the model's own arguments, or in the batch before that was moved to the device.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Mapping
from typing import Any, Callable, NamedTuple

import torch

from rankprof.hooks.core.guard import guarded
from rankprof.hooks.core.models import Model, Models
from rankprof.hooks.core.tensors import stored_items, tensors_in
from rankprof.hooks.iterations.batches import Batches
from rankprof.hooks.iterations.token_inputs import DECODER_TOKENS, TOKENS, TokenInputs, named_integers
from rankprof.hooks.iterations.tracker import IterationTracker
from rankprof.hooks.timing.counts import Counts
from rankprof.hooks.timing.iteration import OpenIteration
from rankprof.schema import EVAL, INFERENCE

# Arguments of these names have the batch as their first dimension.
_FEATURES = ("pixel_values", "input_features", "input_values", "inputs_embeds")
_IGNORED_LABEL = -100


class Unpadded(NamedTuple):
    """How many tokens of a batch are not padding, with the shapes in which they were counted."""

    source: tuple[torch.Size, int] | None
    target: tuple[torch.Size, int] | None


def _count_real(values: Any, padding: int = 0) -> tuple[torch.Size, int] | None:
    if type(values) is torch.Tensor and values.is_cpu and values.dim() == 2 and not values.is_floating_point():
        with contextlib.suppress(RuntimeError):  # under `vmap`, a tensor's values cannot be read
            return values.shape, int(torch.count_nonzero(values != padding if padding else values))
    return None


def _unpadded(arguments: Mapping[Any, Any], with_target: bool) -> Unpadded:
    target = _count_real(arguments.get("decoder_attention_mask"))
    if target is None and with_target:
        target = _count_real(arguments.get("labels"), _IGNORED_LABEL)
    return Unpadded(_count_real(arguments.get("attention_mask")), target)


def _standing(model: Model) -> tuple[bool, bool, int]:
    """A call such as `vae.decode` runs several pieces of a model, of which the largest says most."""
    return model.takes_tokens, model.trained, 0 if model.trained else model.size


class WorkCounter:
    def __init__(self, tracker: IterationTracker, models: Models, batches: Batches) -> None:
        self._tracker, self._models, self._batches = tracker, models, batches
        self._before_training: Counts | None = None
        self._source: Model | None = None  # several models may be given the same batch, so only one's inputs count
        self._fetched_size: int | None = None
        self._batch_size: int | None = None  # of the loader that gave the latest batch
        self._batch_was_full = False  # the latest that was not short
        self._fetched: Unpadded | None = None
        self._moved: dict[int, tuple[weakref.ref[Any], Unpadded]] = {}  # by the id of a tensor on the device
        self._tokens: Callable[[], object] = object  # gives those of the latest training forward
        self._awaits_backward = False
        self._unfetched_size = 0  # of the latest batch that came from no loader
        tracker.on_begin.append(self._iteration_begins)

    def _iteration_begins(self, iteration: OpenIteration) -> None:
        if self._before_training is not None and (iteration.detected or iteration.phase.name == INFERENCE):
            iteration.counts = self._before_training
        self._before_training = None

    def forget_model(self) -> None:
        self._source = None

    def _counts(self) -> Counts:
        tracker = self._tracker
        return tracker.open[-1].counts if tracker.boundary is None else tracker.boundary.counts

    @guarded
    def add(self, tokens: int | None, flops: float | None) -> None:
        """A script may count before its update or after it. If it has counted already, this is for the next."""
        tracker, given = self._tracker, Counts()
        given.given_tokens, given.flops = tokens, flops
        if background := tracker.threads.mine().background:
            background[-1].counts.add(given)
        elif not tracker.open:
            self._before_training = given
        elif tracker.boundary is None or tracker.boundary.counted or tracker.boundary.work_followed:
            tracker.confirm_boundary()
            self._counts().add(given)
        else:
            tracker.open[-1].counts.add(given)

    def add_from_framework(self, tokens: int) -> None:
        self._tracker.confirm_boundary()
        if self._tracker.open:
            self._counts().framework_tokens += tokens

    def add_denoising_step(self) -> None:
        if self._tracker.open and self._tracker.open[-1].phase.name == INFERENCE:
            self._counts().steps += 1

    @guarded
    def saw_item(self, holder: list[Any]) -> None:
        """Call this for an item of `iterate`."""
        if self._tracker.open and self._tracker.open[-1].timeline.on_own_thread():
            self._batches.given_directly()
            self.saw_batch(holder[0])

    def saw_batch(self, batch: Any, batch_size: int | None = None) -> None:
        first, self._batch_size = next(tensors_in(batch), None), batch_size
        self._fetched_size = first.shape[0] if type(first) is torch.Tensor and first.dim() else None
        readable = isinstance(batch, Mapping) and self._tracker.recorder.device.asynchronous
        is_wanted = readable and self._batches.latest_is_current
        self._fetched = _unpadded(stored_items(batch), self._may_have_decoder) if is_wanted else None

    def saw_move(self, batch: Any, moved: Any) -> None:
        """Call this when a framework has copied a batch to the device."""
        if isinstance(batch, Mapping) and isinstance(moved, Mapping):
            key = named_integers(stored_items(moved), (*TOKENS, *DECODER_TOKENS))
            if key is not None and not key.is_cpu:
                reference = weakref.ref(key, functools.partial(self._moved.pop, id(key)))
                self._moved[id(key)] = reference, _unpadded(stored_items(batch), self._may_have_decoder)

    def backward_begins(self) -> None:
        self._awaits_backward = False

    @property
    def _may_have_decoder(self) -> bool:
        return self._source is None or self._source.is_encoder_decoder

    def describes(self, model: Model, arguments: Mapping[Any, Any], tokens: TokenInputs) -> bool:
        """Whether this is the model that the run's workload is of, and whose inputs count."""
        model.takes_tokens |= tokens.source is not None or tokens.target is not None
        chosen = self._source
        if chosen is None or chosen.module is None or (chosen is not model and _standing(model) > _standing(chosen)):
            self._source = model
            self._tracker.recorder.set_fact("workload", model.describe(arguments))
        return model is self._source

    def saw_forward(self, model: Model, arguments: Mapping[Any, Any], tokens: TokenInputs) -> None:
        """Call this in an iteration of the calling thread."""
        if not self.describes(model, arguments, tokens):
            return
        source, target, unnamed_count = tokens
        counts, phase = self._counts(), self._tracker.open[-1].phase.name
        trains = model.gets_gradients and phase not in (INFERENCE, EVAL)
        is_new_batch, named = trains and self._batches.take(), source if source is not None else target
        # A job may run a loader's batch again, as sharpness-aware and adversarial training do.
        is_again = not is_new_batch and self._fetched_size is not None and named is not None and named is self._tokens()
        self._tokens = self._tokens if named is None or not trains else weakref.ref(named)
        if (trains and not is_again) or not counts.samples or (phase == INFERENCE and named is not None):
            # In evaluation, generation gives the same samples to many forwards.
            counts.samples += self._samples(
                arguments, named if unnamed_count is None else None, trains and not is_new_batch
            )
        elif phase == INFERENCE:  # a call may run its model on one slice of the batch after another
            counts.unlike_batches += 1
        self._awaits_backward = trains
        if unnamed_count is not None:
            counts.input_tokens += unnamed_count
        elif model.takes_tokens:
            self._count_tokens(counts, arguments, source, target, is_new_batch or not trains)

    def correct_tokens(self, model: Model, more: int) -> None:
        if model is self._source and self._tracker.open and self._counts().input_tokens:
            self._counts().input_tokens += more

    def _samples(self, arguments: Mapping[Any, Any], tokens: torch.Tensor | None, is_counted: bool) -> int:
        if tokens is not None:
            return tokens.shape[0] if tokens.dim() == 2 else 0
        for name in _FEATURES:
            if name in arguments and type(arguments[name]) is torch.Tensor and arguments[name].dim() > 1:
                return int(arguments[name].shape[0])
        first = next(iter(arguments.values()), None)
        if type(first) is not torch.Tensor or first.dim() < 2 or not self._rows_are_samples(first.shape):
            return 0
        if self._fetched_size is not None:
            if is_counted and self._batches.has_several:  # these may be another loader's samples, or the same again
                self._counts().unlike_batches += 1
            return 0 if is_counted or first.shape[0] != self._fetched_size else self._fetched_size
        # With no loader to go by, a sequence may come first, and a model may see one batch several times.
        if not first.is_floating_point() or first.dim() == 3 or self._models.trained_count > 1:
            return 0
        before, self._unfetched_size = self._unfetched_size, first.shape[0]
        if self._awaits_backward and before != first.shape[0]:  # an agent acts on one state, and learns from many
            self._counts().unlike_batches += 1
        return 0 if self._awaits_backward else first.shape[0]

    def _rows_are_samples(self, shape: torch.Size) -> bool:
        """They may be the nodes of several graphs, or the positions of sequences. A pass's last batch may be short."""
        if self._batch_size is None:
            return True
        if shape[0] >= self._batch_size:
            self._batch_was_full = shape[0] == self._batch_size
            return self._batch_was_full
        return self._batch_was_full or shape[1] != self._batch_size

    def _count_tokens(
        self, counts: Counts, arguments: Mapping[Any, Any], source: Any, target: Any, fresh: bool
    ) -> None:
        key = source if source is not None else target
        if key is None:
            return
        if key.is_cpu:
            unpadded: Unpadded | None = _unpadded(arguments, target is not None)
        else:
            fetched, self._fetched = self._fetched if fresh and self._batches.latest_is_current else None, None
            unpadded = self._moved[id(key)][1] if id(key) in self._moved else fetched
        for tokens, known in zip((source, target), unpadded or (None, None)):
            if tokens is not None:
                counts.input_tokens += tokens.numel()
                if known is not None and known[0] == tokens.shape:
                    counts.tokens_with_mask += tokens.numel()
                    counts.real_tokens += known[1]
        counts.decoder_tokens += 0 if target is None else target.numel()
