"""Which of a forward's arguments are tokens: those with a known name, or else those that its embeddings look up."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Mapping
from typing import Any, Callable, NamedTuple

import torch

from rankprof.hooks.core.models import Model

# Arguments of these names have a known meaning, and the batch as their first dimension. Others may hold anything.
TOKENS, DECODER_TOKENS = ("input_ids", "tokens"), ("decoder_input_ids", "labels")
_VAGUE_NAMES = "idx", "ids", "x", "input", "inputs", "src", "tgt", "text", "token_ids"
_MOST_LOOKUPS = 4


class TokenInputs(NamedTuple):
    source: torch.Tensor | None
    target: torch.Tensor | None  # of a decoder
    unnamed_count: int | None = None  # of the tokens, if they are not known by name. Their batch may not come first


def is_integers(value: Any, dims: tuple[int, ...] = (1, 2)) -> bool:
    return type(value) is torch.Tensor and value.dim() in dims and value.dtype in (torch.int64, torch.int32)


def named_integers(arguments: Mapping[Any, Any], names: tuple[str, ...]) -> torch.Tensor | None:
    for name in names:
        if name in arguments and is_integers(tokens := arguments[name]):
            return tokens  # type: ignore[no-any-return]
    return None


def token_inputs(model: Model, arguments: Mapping[Any, Any]) -> TokenInputs:
    source = named_integers(arguments, TOKENS)
    target = named_integers(arguments, DECODER_TOKENS if model.is_encoder_decoder else DECODER_TOKENS[:1])
    if source is not None or target is not None or not model.has_embedding:
        return TokenInputs(source, target)
    cuts = model.looked_up or model.likely_tokens
    found = [(arguments[name], cut) for name, cut in cuts.items() if is_integers(arguments.get(name), (2,))]
    if not found:
        return TokenInputs(None, None)
    count = sum(tokens.numel() - cut * tokens.shape[0] for tokens, cut in found)
    return TokenInputs(found[0][0], found[1][0] if len(found) > 1 else None, count)


def _base(tokens: torch.Tensor) -> torch.Tensor:
    return tokens if tokens._base is None else tokens._base


def lookup_observer(
    model: Model, arguments: Mapping[Any, Any], positional: int, correct: Callable[[Model, int], None]
) -> Callable[[Any], bool] | None:
    """Call this at a model's first forward. The result is to be shown its embeddings' inputs while it returns True.

    `correct` is told how many more tokens that forward has than were counted as it began.
    """
    model.looked_up = looked_up = dict[Any, int]()
    # A keyword such as `users` says that its ids are no tokens.
    unnamed = (pair for place, pair in enumerate(arguments.items()) if place < positional or pair[0] in _VAGUE_NAMES)
    given = {name: each for name, each in unnamed if is_integers(each, (2,))}
    # In compiled code no lookup is seen. A language model's tokens are then its first argument.
    model.likely_tokens = {name: 0 for name in list(arguments)[:1] if name in given}
    if not given or not model.has_embedding or named_integers(arguments, (*TOKENS, DECODER_TOKENS[0])) is not None:
        return None
    # A view such as `batch[:, :-1]` begins where its tensor does.
    places = [(name, weakref.ref(_base(each)), each.storage_offset(), each.shape) for name, each in given.items()]
    lookups, shapes = itertools.count(1), {name: each.shape for name, each in given.items()}

    def count() -> int:
        cuts = looked_up or model.likely_tokens
        return sum(shapes[name][0] * (shapes[name][1] - cut) for name, cut in cuts.items())

    def observe(tokens: Any) -> bool:
        """An encoder and a decoder may share one embedding."""
        if is_integers(tokens, (2,)):
            base, offset = _base(tokens), tokens.storage_offset()
            if same := [(name, shape) for name, held, at, shape in places if held() is base and at == offset]:
                name, shape = min(same, key=lambda each: each[1] != tokens.shape)  # one may be the start of another
                before = count()
                looked_up[name] = shape[1] - tokens.shape[1] if shape[0] == tokens.shape[0] else 0
                correct(model, count() - before)
        return len(looked_up) < len(places) and next(lookups) < _MOST_LOOKUPS

    return observe
