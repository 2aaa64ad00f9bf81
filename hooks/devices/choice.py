"""Which devices a rank is timed on, and which count towards its peak: those that hold its models."""

from __future__ import annotations

from typing import NamedTuple

import torch

from rankprof.hooks.core.models import Models, parameters
from rankprof.hooks.devices import accelerator_family

_SCRAP_BYTES = 1 << 20


class Choice(NamedTuple):
    """The indices of accelerators. Both are empty for a job that computes on the CPU."""

    timed: tuple[int, ...]
    holding: tuple[int, ...]


def choose_devices(models: Models) -> Choice | None:
    """Returns None if nothing shows where the job computes, as when its models are gone."""
    family = accelerator_family()
    if family is None:
        return None
    alive = models.alive()
    indices = {model: _indices(module, family.kind) for model, module in alive}
    main = [model for model in indices if model.trained] or list(indices)
    timed = tuple(dict.fromkeys(index for model in main for index in indices[model]))
    held_now = [index for each in indices.values() for index in each]
    models.held_on.update(dict.fromkeys(held_now))
    if models.held_on:
        return Choice(timed or tuple(held_now[:1]), tuple(models.held_on)) if held_now else None
    index = family.index_in_use()
    if index is None or (models.any_called and not alive):
        return None
    # Parameters on the CPU do not show that the job computes there. They may be offloaded, or be a small helper's.
    unused = (family.memory_of(index).peak_bytes or 0) <= _SCRAP_BYTES
    if main and unused and all(model.output_on_cpu for model in main):
        return Choice((), ())
    return Choice((index,), (index,))


def _indices(module: torch.nn.Module, kind: str) -> list[int]:
    devices = dict.fromkeys(parameter.device for parameter in parameters(module))
    return [device.index for device in devices if device.type == kind]
