"""One interface to CUDA, Ascend and the CPU."""

from __future__ import annotations

from rankprof.hooks.devices.accelerator import Accelerator
from rankprof.hooks.devices.ascend import Ascend
from rankprof.hooks.devices.cuda import Cuda

# Ascend comes first, because torch-npu's `transfer_to_npu` makes it answer as CUDA too.
ACCELERATORS: tuple[type[Accelerator], ...] = (Ascend, Cuda)


def accelerator_in_use() -> Accelerator | None:
    """The accelerator that the job has begun to use, if any. Looking makes no context on any device."""
    for family in ACCELERATORS:
        if family.initialized():
            index = family.index_in_use()
            return None if index is None else family(index)
    return None
