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
from rankprof.hooks.iterations.threaded_generation import Answers

_PROMPTS = "input_ids", "input_features", "inputs_embeds", "pixel_values"
_GENERATION = "transformers.generation.utils"


def prepare(job: Job) -> None:
    """A script may call `generate` only once, and no hook of ours runs before that call."""
    imports.after_import(_GENERATION, guarded(lambda: _wrap_generate(job)))
    job.patches.on_undo(lambda: imports.cancel(_GENERATION))


def attach(job: Job) -> None:
    trainer = loaded("transformers.trainer", "Trainer")
    job.hooks.saves.wrap(trainer, "_save_checkpoint", lambda own, *_, **__: not own.args.save_only_model)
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
            chunk = _option("prefill_chunk_size", model, kwargs)
            call.further_chunks = (prompts.shape[1] - 1) // chunk if chunk and prompts.dim() > 1 else 0
        call.forwards_in_a_step = 1 + (_option("guidance_scale", model, kwargs) not in (None, 1))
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
    _wrap_continuous_batching(job)


def _wrap_continuous_batching(job: Job) -> None:
    @guarded
    def begin(model: Any, *args: Any, **kwargs: Any) -> object | None:
        return job.threaded_generation.call_begins(model)

    @guarded
    def end(call: object, error: BaseException | None, result: Any) -> None:
        job.threaded_generation.call_ended(call, None if error is not None else _answers(result))

    job.patches.wrap(loaded(_GENERATION, "ContinuousMixin"), "generate_batch", wrap_call(begin, end))


def _answers(by_request: dict[str, Any]) -> Answers:
    """If all requests were in the batch together, there were as many steps as the longest answer has tokens."""
    prompts = [len(each.prompt_ids) for name, each in by_request.items() if "__child#" not in name]
    lengths = [len(each.generated_tokens) for each in by_request.values()]
    spans = [getattr(each, "lifespan", (-1, -1)) for each in by_request.values()]
    were_together = max((start for start, _ in spans), default=0) < min((end for _, end in spans), default=0)
    return Answers(len(prompts), sum(prompts), sum(lengths), max(lengths) if were_together else 0)


def _option(name: str, model: Any, kwargs: dict[str, Any]) -> Any:
    configs = kwargs.get("generation_config"), getattr(model, "generation_config", None)
    return kwargs.get(name, next(filter(None, (getattr(each, name, None) for each in configs)), None))


def _given_length(model: Any, inputs: Any, kwargs: dict[str, Any]) -> int:
    """Of the start of the result, which was not generated."""
    if getattr(getattr(model, "config", None), "is_encoder_decoder", False):
        given, otherwise = kwargs.get("decoder_input_ids"), 1
    else:
        given, otherwise = kwargs.get("input_ids", inputs), int(kwargs.get("inputs_embeds") is None)
    return given.shape[-1] if isinstance(given, torch.Tensor) and given.dim() else otherwise
