"""Decides which iteration and part a model's outermost forward is in, and has its work counted."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from rankprof.hooks.core.models import Model, is_embedding, submodules
from rankprof.hooks.flops.counter import FlopCounter
from rankprof.hooks.iterations.context import Context
from rankprof.hooks.iterations.token_inputs import TokenInputs, lookup_observer, token_inputs
from rankprof.hooks.training.module_calls import ModuleCallWrapper, ModuleInfo
from rankprof.schema import DENOISING, FORWARD, INFERENCE, NO_GRAD, TRAIN


class Forwards:
    """A job may call a model's submodule itself. Its `info` then has no model, and its inputs say nothing."""

    def __init__(self, context: Context, calls: ModuleCallWrapper, flops: FlopCounter) -> None:
        self._context, self._calls, self._flops = context, calls, flops

    def _phase(self) -> str | None:
        """Of the calling thread's iteration."""
        opened = self._context.tracker.open
        return opened[-1].phase.name if opened and opened[-1].timeline.on_own_thread() else None

    def _inputs(
        self, info: ModuleInfo, model: Model, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Mapping[Any, Any], TokenInputs]:
        if info.model is None:
            return {**dict(enumerate(args)), **kwargs}, TokenInputs(None, None)
        arguments = model.arguments(args, kwargs)
        if model.looked_up is None:
            self._observe_lookups(model, arguments, len(args))
        return arguments, token_inputs(model, arguments)

    def _observe_lookups(self, model: Model, arguments: Mapping[Any, Any], positional: int) -> None:
        observe = lookup_observer(model, arguments, positional, self._context.counter.correct_tokens)
        if observe is not None and model.module is not None:
            for embedding in filter(is_embedding, submodules(model.module)):
                self._calls.info_of(embedding).observer = lambda _, given: observe(given[0] if given else None)

    def begin_training(
        self, info: ModuleInfo, model: Model, is_first: bool, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        context = self._context
        context.detection.training_forward_begins(model, is_first)
        context.generation.training_forward_begins()
        if self._phase() is not None:
            arguments, tokens = self._inputs(info, model, args, kwargs)
            if info.model is not None:
                context.counter.saw_forward(model, arguments, tokens)
            self._flops.saw_forward(info.key, model, arguments, tokens)
        context.parts.push(info, FORWARD)

    def begin_other(
        self, info: ModuleInfo, model: Model, module: object, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        context, calls = self._context, self._context.detection.calls.on_the_stack()
        context.detection.other_forward_begins(model, module, calls, info)
        if (phase := self._phase()) is None:
            context.parts.push(info, FORWARD)
            return
        if phase == INFERENCE:
            context.detection.inference.note_kind((info.key, calls.generate is not None))
        arguments, tokens = self._inputs(info, model, args, kwargs)
        # In training, a forward without gradients sees inputs again, or tokens that are only generated.
        is_scoring = phase == TRAIN and not model.gets_gradients
        if (is_scoring or phase == INFERENCE) and context.generation.begins_with(module, calls, tokens.source):
            if phase == INFERENCE and info.model is not None:
                context.counter.describes(model, arguments, tokens)
            return
        if is_scoring:
            part = context.generation.push_forward(info, module, next(iter(arguments.values()), None), tokens.source)
            if part == NO_GRAD:
                self._flops.saw_forward(info.key, model, arguments, tokens)
            return
        part = calls.part if phase == INFERENCE else FORWARD
        if phase != TRAIN and calls.in_pipeline:  # guidance doubles its batches, so they are no samples
            if part == DENOISING and info.model is not None:
                context.counter.describes(model, arguments, tokens)
        elif info.model is not None:
            context.counter.saw_forward(model, arguments, tokens)
        self._flops.saw_forward(info.key, model, arguments, tokens)
        context.parts.push(info, part)
