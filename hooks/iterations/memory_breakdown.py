"""How many bytes of a device the models' parameters, gradients and optimizer state take."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch.nn import UninitializedBuffer, UninitializedParameter

from rankprof.hooks.core.models import Models, buffers, parameters
from rankprof.hooks.core.tensors import tensors_in


class MemoryBreakdown(NamedTuple):
    parameter_bytes: int
    gradient_bytes: int
    optimizer_bytes: int


def measure_breakdown(models: Models, device: str) -> MemoryBreakdown:
    """It counts storages, each once, since frameworks keep many tensors in one flat buffer."""
    modules = [module for _, module in models.alive()]
    optimizers = list(models.optimizers.values())
    own = [parameter for module in modules for parameter in parameters(module)]
    # An optimizer's parameters that are not the model's are its master copies.
    stepped = [each for optimizer in optimizers for group in optimizer.param_groups for each in group["params"]]
    states = [state for optimizer in optimizers for state in list(optimizer.state.values())]
    seen: set[int] = set()
    weights = [*own, *(vars(each).get("ds_tensor") for each in own), *([] if modules else stepped)]
    gradients = [each.grad for each in (*own, *stepped) if each.is_leaf]
    return MemoryBreakdown(
        _bytes([*weights, *(buffer for module in modules for buffer in buffers(module))], device, seen),
        _bytes([*gradients, *(vars(each).get("main_grad") for each in own)], device, seen),
        _bytes([*stepped, *(tensor for state in states for tensor in tensors_in(state))], device, seen),
    )


def _bytes(tensors: Iterable[Any], device: str, seen: set[int]) -> int:
    total, wanted = 0, torch.device(device)
    for tensor in tensors:
        local = getattr(tensor, "_local_tensor", tensor)  # a DTensor's share
        if (
            isinstance(local, torch.Tensor)
            and not isinstance(local, (UninitializedBuffer, UninitializedParameter))
            and local.device == wanted
        ):
            with contextlib.suppress(RuntimeError):  # sparse tensors and wrapper subclasses have no storage
                storage = local.untyped_storage()
                if storage.data_ptr() not in seen:
                    seen.add(storage.data_ptr())
                    total += storage.nbytes()
    return total
