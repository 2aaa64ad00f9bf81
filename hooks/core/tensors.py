"""Finds the tensors in whatever a job passes around."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import torch

_MAX_NESTING = 4
_MAX_ITEMS = 256


def tensors_in(value: Any, nesting: int = 0) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
        return
    items: Any = ()
    if isinstance(value, (tuple, list)):
        items = value
    elif isinstance(value, Mapping):
        items = value.values()
    elif dataclasses.is_dataclass(value):
        items = (getattr(value, field.name, None) for field in dataclasses.fields(value))
    elif type(value).__module__ != "builtins" and not callable(value):
        items = getattr(value, "__dict__", {}).values()
    if nesting < _MAX_NESTING:
        for item in itertools.islice(items, _MAX_ITEMS):
            yield from tensors_in(item, nesting + 1)
