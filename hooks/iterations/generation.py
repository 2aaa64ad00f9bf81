"""Generation: a model that is called again and again, each time for one more token.

In training it is one part. In inference it is prefill until the first token is there, which shows when a module runs
for the second time, and then decode. Inside a call of `generate`, a token costs no event. A loop that is written out in
the script is recognised by its inputs.
"""

from __future__ import annotations

import collections
import weakref
from threading import get_ident
from typing import Any, Callable

import torch

from rankprof.hooks.core.guard import guarded, skip_dynamo
from rankprof.hooks.core.stacks import on_return
from rankprof.hooks.iterations.detection import Detection
from rankprof.hooks.iterations.model_calls import Calls
from rankprof.hooks.iterations.parts import Parts
from rankprof.hooks.iterations.tracker import IterationTracker
from rankprof.hooks.timing.iteration import OpenIteration
from rankprof.hooks.timing.marks import Mark
from rankprof.schema import DECODE, FORWARD, GENERATION, INFERENCE, NO_GRAD, PREFILL, TRAIN

_LEAST_IN_A_LOOP = 3  # forwards


class GenerateCall:
    first: Mark | None = None  # at which it began, if that was before its first forward
    iteration: OpenIteration | None = None  # it is set once the call has a part
    frame: weakref.ref[object] | None = None
    has_assistant = with_gradients = is_decoding = is_drafting = has_ended = False
    rows = prompt_tokens = drafts = 0
    further_chunks = 0  # of the prompt, each of which takes a forward
    forwards_in_a_step = 1  # guidance makes a second

    def __init__(self, tracker: IterationTracker) -> None:
        self._tracker = tracker
        self.forwards: dict[int, int] = collections.defaultdict(int)  # by the id of the module

    def steps_of(self, forwards: int) -> int:
        """How many have begun with so many forwards of one module."""
        return max(min(forwards, 1), -((self.further_chunks - forwards) // self.forwards_in_a_step))

    @skip_dynamo
    def count_forward(self, module: object) -> bool:
        """Returns False if the forward is no part of this call. It runs for every token, and cannot fail."""
        timeline = self._tracker.timeline
        if self.has_ended or self.iteration is None or timeline is not self.iteration.timeline:
            return False
        if timeline.thread != get_ident() or torch.is_grad_enabled() > self.with_gradients:
            return False
        self.forwards[id(module)] += not self.is_drafting
        self._tracker.note_progress()
        return True


class _Loop:
    """Forwards of one module without gradients, each of which follows from the one before."""

    latest: Mark | None = None  # at which the first forward began that is not yet counted as generation
    output: weakref.ref[torch.Tensor] | None = None
    forwards = counted = length = 0

    def __init__(self, module: int, iteration: OpenIteration) -> None:
        self.module, self.iteration = module, weakref.ref(iteration)

    def leads_to(self, first_input: object, tokens: torch.Tensor | None) -> bool:
        """With a cache, a step is given one token. Without, it is given one more, until it must crop them."""
        if tokens is None:
            return self.output is not None and self.output() is first_input
        is_cropped = self.counted > 0 and tokens.shape[-1] == self.length
        return tokens.shape[-1] in (1, self.length + 1) or is_cropped


class Generation:
    def __init__(self, tracker: IterationTracker, detection: Detection, parts: Parts) -> None:
        self._tracker, self._detection, self._parts = tracker, detection, parts
        self.on_change: Callable[[bool], None] = lambda is_generating: None
        self._call: GenerateCall | None = None
        self._loop: _Loop | None = None
        detection.inference.before_end = self._end_on_any_thread

    def _own_iteration(self) -> OpenIteration | None:
        opened = self._tracker.open
        return opened[-1] if opened and opened[-1].timeline.on_own_thread() else None

    @property
    def is_running_here(self) -> bool:
        call = self._call
        return call is not None and call.iteration is not None and call.iteration.timeline.on_own_thread()

    @property
    def decoding_call(self) -> GenerateCall | None:
        return self._call if self._call is not None and self._call.is_decoding else None

    # A call of `generate`

    @guarded
    def call_begins(self) -> GenerateCall | None:
        """For a framework whose `generate` is wrapped. Any other is found on the stack, at its first forward."""
        tracker, call = self._tracker, GenerateCall(self._tracker)
        if tracker.threads.mine().parts or tracker.threads.mine().background:
            return None
        self._detection.inference.wrapped_call_begins(call)
        timeline = tracker.newest
        if self._call is not None or timeline is None or not timeline.on_own_thread():
            return None
        if timeline.reaches_device():
            call.first = timeline.switch(timeline.part)
        self._call = call
        return call

    def draft_begins(self) -> GenerateCall | None:
        """For an assistant's `generate` inside the main model's. It guesses tokens, which the main model checks."""
        call = self._call
        if call is None or not call.has_assistant or call.is_drafting or self._own_iteration() is None:
            return None
        call.is_drafting, call.drafts = True, call.drafts + 1
        return call

    @guarded
    def call_ended(self, call: GenerateCall, failed: bool, generated_tokens: int | None = None) -> None:
        self._detection.inference.lock.run(self._end, call, failed, generated_tokens)

    def _end(self, call: GenerateCall, failed: bool, generated_tokens: int | None) -> None:
        if call is not self._call:
            return
        self._call, iteration, call.has_ended = None, call.iteration, True
        if iteration is not None:
            counts, steps = iteration.counts, call.steps_of(max(call.forwards.values()))
            generated_tokens = steps * call.rows if generated_tokens is None else generated_tokens
            counts.steps, counts.generated_tokens = counts.steps + steps, counts.generated_tokens + generated_tokens
            counts.prompt_tokens += call.prompt_tokens
            if iteration.phase.name == INFERENCE:
                counts.framework_tokens += generated_tokens
            self._parts.pop(call)
            self.on_change(False)
        self._detection.inference.part_ended(call, failed)

    def end_call(self, failed: bool = False) -> None:
        if self._call is not None and self.is_running_here:
            self.call_ended(self._call, failed)

    def _end_on_any_thread(self) -> None:
        if self._call is not None and self._call.iteration is not None:
            self.call_ended(self._call, failed=False)

    def goes_on_with(self, module: object) -> bool:
        """Call this for an outermost forward while a call is running here. False if the forward is no part of it."""
        call = self._call
        assert call is not None and call.iteration is not None
        if not call.count_forward(module):
            self.call_ended(call, failed=False)
            return False
        if not call.is_decoding and (call.steps_of(call.forwards[id(module)]) > 1 or call.drafts > 1):
            call.is_decoding = True
            if call.iteration.phase.name == INFERENCE:
                self._parts.push(object(), DECODE)
        return True

    def begins_with(self, module: object, calls: Calls, tokens: torch.Tensor | None) -> bool:
        """Call this for an outermost forward that trains nothing. True if it is the first of a call of `generate`."""
        iteration, call = self._own_iteration(), self._call
        if iteration is None or calls.generate is None or iteration.phase.name not in (TRAIN, INFERENCE):
            return False
        is_inference = iteration.phase.name == INFERENCE
        if call is None:
            if is_inference and tokens is None:  # such a function may make images in one forward
                return False
            call = GenerateCall(self._tracker)
            call.frame = on_return(calls.generate, lambda _: self.call_ended(call, False))
            if call.frame is None:
                return False
        self._call, call.iteration, call.with_gradients = call, iteration, torch.is_grad_enabled()
        call.forwards[id(module)] = int(not call.is_drafting)
        if tokens is not None and not call.rows:
            call.rows, call.prompt_tokens = tokens.shape[0] if tokens.dim() == 2 else 0, tokens.numel()
        self.on_change(True)
        # One inference call may run an encoder before it generates, and may generate several times.
        part = GENERATION if not is_inference else DECODE if iteration.counts.steps else PREFILL
        if part == PREFILL and not calls.in_pipeline:
            iteration.counts.forget_inputs()
            iteration.timeline.parts.relabel_since(iteration.timeline.start, part, also=FORWARD)
        else:
            iteration.timeline.parts.relabel_since(call.first, part)
        iteration.counts.samples += call.rows * is_inference
        self._parts.push(call, part)
        return True

    # A loop in a training script

    def push_forward(self, owner: object, module: object, first_input: object, tokens: torch.Tensor | None) -> str:
        """Begins a forward without gradients, and returns its part. The training iteration must be this thread's."""
        iteration, loop = self._tracker.open[-1], self._loop
        is_same = loop is not None and loop.module == id(module) and loop.iteration() is iteration
        if loop is None or not is_same or not loop.leads_to(first_input, tokens):
            loop = self._loop = _Loop(id(module), iteration)
        loop.forwards, loop.length = loop.forwards + 1, 0 if tokens is None else tokens.shape[-1]
        if loop.forwards < _LEAST_IN_A_LOOP:
            mark = self._parts.push(owner, NO_GRAD)
            loop.latest = loop.latest or mark
            return NO_GRAD
        iteration.timeline.parts.relabel_since(loop.latest, GENERATION)
        self._parts.push(owner, GENERATION)  # which needs no new edge if the time since the last forward was relabelled
        loop.latest = iteration.timeline.parts.edges[-1]
        steps, loop.counted = loop.forwards - loop.counted, loop.forwards
        iteration.counts.steps += steps
        iteration.counts.generated_tokens += 0 if tokens is None or tokens.dim() < 2 else steps * tokens.shape[0]
        self._tracker.note_progress()
        return GENERATION

    def forward_ended(self, output: Any) -> None:
        if self._loop is not None:
            self._loop.output = weakref.ref(output) if type(output) is torch.Tensor else None

    def training_forward_begins(self) -> None:
        self._loop = None
