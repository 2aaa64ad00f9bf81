"""The Hugging Face Trainer, whose layout is Accelerate's, and `generate`."""

from __future__ import annotations

from typing import Any

import torch

from rankprof import imports
from rankprof.hooks.core.guard import guarded
from rankprof.hooks.core.patches import wrap_call
from rankprof.hooks.core.tensors import tensors_in
from rankprof.hooks.core.upstream import loaded
from rankprof.hooks.frameworks.job import Job
from rankprof.hooks.iterations.generation import GenerateCall

_PROMPTS = "input_ids", "input_features", "inputs_embeds", "pixel_values"
_GENERATION = "transformers.generation.utils"


def prepare(job: Job) -> None:
    """A script may call `generate` only once, and no hook of ours runs before that call."""
    imports.after_import(_GENERATION, guarded(lambda: _wrap_generate(job)))
    job.patches.on_undo(lambda: imports.cancel(_GENERATION))


def attach(job: Job) -> None:
    trainer = loaded("transformers.trainer", "Trainer")
    job.hooks.saves.wrap(trainer, "_save_checkpoint")
    job.hooks.saves.wrap(trainer, "save_model", lambda *_, **__: False)
    _wrap_generate(job)


def _wrap_generate(job: Job) -> None:
    @guarded
    def begin(model: Any, inputs: Any = None, *args: Any, **kwargs: Any) -> tuple[GenerateCall, int | None] | None:
        if (outer := job.generation.draft_begins()) is not None:
            return outer, None
        call = job.generation.call_begins()
        if call is None:
            return None
        call.has_assistant = any(kwargs.get(name) is not None for name in ("assistant_model", "assistant_early_exit"))
        prompts = next(tensors_in([inputs, *map(kwargs.get, _PROMPTS)]), None)
        if prompts is not None and prompts.dim():
            call.rows, call.prompt_tokens = prompts.shape[0], 0 if prompts.is_floating_point() else prompts.numel()
        return call, _given_length(model, inputs, kwargs)

    @guarded
    def end(begun: tuple[GenerateCall, int | None], error: BaseException | None, result: Any) -> None:
        """Beams and drafts make more forwards than tokens, so the tokens are counted in the result."""
        (call, given_length), sequences = begun, getattr(result, "sequences", result)
        if given_length is None:
            call.is_drafting = False
            return
        is_known = isinstance(sequences, torch.Tensor) and sequences.dim() == 2
        generated = sequences.shape[0] * max(0, sequences.shape[1] - given_length) if is_known else None
        job.generation.call_ended(call, error is not None, generated)

    job.patches.wrap(loaded(_GENERATION, "GenerationMixin"), "generate", wrap_call(begin, end))


def _given_length(model: Any, inputs: Any, kwargs: dict[str, Any]) -> int:
    """Of the start of the result, which was not generated."""
    if getattr(getattr(model, "config", None), "is_encoder_decoder", False):
        given, otherwise = kwargs.get("decoder_input_ids"), 1
    else:
        given, otherwise = kwargs.get("input_ids", inputs), int(kwargs.get("inputs_embeds") is None)
    return given.shape[-1] if isinstance(given, torch.Tensor) and given.dim() else otherwise
