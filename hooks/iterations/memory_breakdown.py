"""How many bytes of a device the models' parameters, gradients and optimizer state take."""

from __future__ import annotations

import gc
import weakref
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch.nn.parameter import is_lazy

from rankprof.hooks.core.models import Models, parameters, submodules
from rankprof.hooks.core.optimizers import Optimizers
from rankprof.hooks.core.tensors import is_fake, tensors_in
from rankprof.hooks.core.upstream import loaded
from rankprof.hooks.iterations.gradients import Gradients

_WORTH_SEARCHING_BYTES = 4 << 20


class MemoryBreakdown(NamedTuple):
    parameter_bytes: int
    gradient_bytes: int
    optimizer_bytes: int


Copies = list["weakref.ref[torch.Tensor]"]


def find_copies(models: Models, known: Optimizers, gradients: Gradients, device: str) -> Copies:
    """Finds tensors that mirror the trained parameters, as a moving average does.

    The job never calls such a copy, so only a search of its objects shows it. That takes tens of milliseconds.
    """
    trained = {id(each): each for model, module in models.alive() if model.trained for each in parameters(module)}
    shapes = Counter(each.shape for each in trained.values() if each.requires_grad and not is_lazy(each))
    counted: set[int] = set()
    if measure_breakdown(models, known, gradients, [], device, counted).parameter_bytes < _WORTH_SEARCHING_BYTES:
        return []
    kinds = {torch.Tensor, torch.nn.Parameter, loaded("torch.distributed.tensor", "DTensor")}
    tensors = [each for each in gc.get_objects() if type(each) in kinds]
    copies = [
        each for each in tensors if not each.is_nested and each.shape in shapes and _bytes([each], device, counted)
    ]
    return [] if shapes - Counter(each.shape for each in copies) else list(map(weakref.ref, copies))


def measure_breakdown(
    models: Models, known: Optimizers, gradients: Gradients, copies: Copies, device: str, seen: set[int]
) -> MemoryBreakdown:
    """Counts each storage once, since frameworks keep many tensors in one flat buffer."""
    parts = [part for _, module in models.alive() for part in submodules(module)]
    optimizers = list(known.with_state.values())
    own = {id(each): each for part in parts for each in part._parameters.values() if each is not None}
    # An optimizer's parameters that are not the model's are its master copies.
    groups = (group for optimizer in optimizers for group in optimizer.param_groups)
    masters = [each for group in groups for each in group["params"] if id(each) not in own]
    states = (each for state in known.states() for each in tensors_in(state))
    buffers = (each for part in parts for each in part._buffers.values())
    shards = (vars(each).get("ds_tensor") for each in own.values())
    grads = gradients.of([*own.values(), *masters])
    parameter_bytes = _bytes([*own.values(), *shards, *buffers, *([] if parts else masters)], device, seen)
    gradient_bytes = _bytes([*grads, *(vars(each).get("main_grad") for each in own.values())], device, seen)
    optimizer_bytes = _bytes([*masters, *states], device, seen)
    parameter_bytes += _bytes((reference() for reference in copies), device, seen)
    return MemoryBreakdown(parameter_bytes, gradient_bytes, optimizer_bytes)


def _bytes(tensors: Iterable[Any], device: str, seen: set[int]) -> int:
    total, wanted = 0, torch.device(device)
    for tensor in filter(lambda each: each is not None, tensors):
        local = getattr(tensor, "_local_tensor", tensor)  # a DTensor's share
        if isinstance(local, torch.Tensor) and not (is_lazy(local) or is_fake(local)) and local.device == wanted:
            try:
                storage = local.untyped_storage()
                address = storage.data_ptr()
            except RuntimeError:  # sparse tensors and wrapper subclasses have no storage
                continue
            if address not in seen:
                seen.add(address)
                total += storage.nbytes()
    return total
