"""Finds the tensors in whatever a job passes around."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import torch

_MAX_NESTING = 4
_MAX_ITEMS = 256


def is_fake(tensor: torch.Tensor) -> bool:
    """It has a shape and no data, as in an estimate of a model's memory."""
    return type(tensor).__name__ == "FakeTensor"


def stored_items(mapping: Mapping[Any, Any]) -> dict[Any, Any]:
    """What a mapping holds already. Its own methods may load data or draw random numbers, so none is called."""
    if isinstance(mapping, dict):
        return mapping if type(mapping) is dict else dict(dict.items(mapping))
    return next((each for each in getattr(mapping, "__dict__", {}).values() if type(each) is dict), {})


def tensors_in(value: Any, nesting: int = 0) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
        return
    items: Any = ()
    if isinstance(value, (tuple, list)):
        items = value
    elif isinstance(value, Mapping):
        items = stored_items(value).values()
    elif dataclasses.is_dataclass(value):
        items = (getattr(value, field.name, None) for field in dataclasses.fields(value))
    elif type(value).__module__ != "builtins" and not callable(value):
        items = getattr(value, "__dict__", {}).values()
    if nesting < _MAX_NESTING:
        for item in itertools.islice(items, _MAX_ITEMS):
            yield from tensors_in(item, nesting + 1)
