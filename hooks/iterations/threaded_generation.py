"""Generation that a framework hands to a thread of its own, as continuous batching does, while its caller waits.

Requests join and leave the batch at any step, so prefill and decode cannot be told apart. The whole call is one part.
"""

from __future__ import annotations

import sys
from typing import NamedTuple

import torch

from rankprof.hooks.devices.choice import choose_devices
from rankprof.hooks.iterations.context import Context
from rankprof.hooks.iterations.token_inputs import TokenInputs
from rankprof.schema import EVAL, GENERATION, INFERENCE


class Answers(NamedTuple):
    prompts: int
    prompt_tokens: int
    generated_tokens: int
    steps: int  # zero if that is not known


class ThreadedGeneration:
    def __init__(self, context: Context) -> None:
        self._context, self._tracker = context, context.tracker

    def call_begins(self, module: torch.nn.Module) -> object | None:
        """The result is to be given to `call_ended`. Until then, forwards only show that the job has not hung."""
        context, tracker, call = self._context, self._tracker, object()
        if tracker.threads.mine().parts or tracker.threads.mine().background:
            return None
        model, detection = context.models.get(module), context.detection
        context.recorder.follow(choose_devices(context.models))
        detection.inference.wrapped_call_begins(call)
        with torch.no_grad():
            calls = detection.calls.on_the_stack()._replace(generate=sys._getframe(1))
            detection.other_forward_begins(model, module, calls, call)
        if not tracker.open or not tracker.open[-1].timeline.on_own_thread():
            return None
        if tracker.open[-1].phase.name == INFERENCE:
            detection.inference.note_kind(id(model))
            context.counter.describes(model, {}, TokenInputs(None, None))
        context.parts.push(call, GENERATION)
        context.generation.on_change(True)
        tracker.waits_for_a_thread = True
        return call

    def call_ended(self, call: object, answers: Answers | None) -> None:
        """A call that failed has no answers."""
        context, self._tracker.waits_for_a_thread = self._context, False
        if answers is not None and self._tracker.open:
            counts, phase = self._tracker.open[-1].counts, self._tracker.open[-1].phase.name
            counts.steps += answers.steps
            counts.prompt_tokens += answers.prompt_tokens
            counts.generated_tokens += answers.generated_tokens
            counts.samples += answers.prompts * (phase in (INFERENCE, EVAL))
            counts.framework_tokens += answers.generated_tokens * (phase == INFERENCE)
        context.parts.pop(call)
        context.generation.on_change(False)
        context.detection.evaluation.forward_ended()
        context.detection.inference.part_ended(call, failed=answers is None)
