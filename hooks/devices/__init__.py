"""One interface to CUDA, Ascend and the CPU."""

from __future__ import annotations

from rankprof.hooks.devices.accelerator import Accelerator
from rankprof.hooks.devices.ascend import Ascend
from rankprof.hooks.devices.cuda import Cuda

# Ascend comes first, because torch-npu's `transfer_to_npu` makes it answer as CUDA too.
ACCELERATORS: tuple[type[Accelerator], ...] = (Ascend, Cuda)


def accelerator_family() -> type[Accelerator] | None:
    return next((family for family in ACCELERATORS if family.initialized()), None)


def accelerator_in_use() -> Accelerator | None:
    """The accelerator that the job seems to compute on, if any. Looking makes no context on any device."""
    family = accelerator_family()
    index = None if family is None else family.index_in_use()
    return None if family is None or index is None else family(index)


def accelerators_with_memory() -> list[Accelerator]:
    family = accelerator_family()
    return [] if family is None else [family(index) for index in family.reserved_by_index()]
