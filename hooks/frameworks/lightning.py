"""Lightning. Its layout is that of the wrapper or mesh that its strategy uses."""

from __future__ import annotations

from rankprof.hooks.frameworks.job import Axis, Job
from rankprof.hooks.core.upstream import loaded


def attach(job: Job) -> None:
    for package in ("lightning.pytorch", "pytorch_lightning"):
        job.hooks.saving(loaded(f"{package}.trainer.trainer", "Trainer"), "save_checkpoint")


def axes(job: Job) -> dict[str, Axis]:
    return {}
