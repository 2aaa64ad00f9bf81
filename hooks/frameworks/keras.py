"""Keras 3 on its PyTorch backend. Its optimizers are not torch's."""

from __future__ import annotations

from rankprof.hooks.core.patches import subclasses
from rankprof.hooks.core.upstream import loaded
from rankprof.hooks.frameworks.job import Job


def attach(job: Job) -> None:
    base = loaded("keras.src.optimizers.base_optimizer", "BaseOptimizer")
    for optimizer in (base, *subclasses(base)) if loaded("keras.src.backend.torch") else ():
        if "_backend_update_step" in vars(optimizer):  # `apply` is called for every microbatch
            job.hooks.step(
                optimizer, "_backend_update_step", lambda stepped: [each.value for each in stepped.variables]
            )
