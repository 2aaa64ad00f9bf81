"""Lightning. Its layout is that of the wrapper or mesh that its strategy uses."""

from __future__ import annotations

from rankprof.hooks.core.upstream import loaded
from rankprof.hooks.frameworks.job import Job


def attach(job: Job) -> None:
    for package in ("lightning.pytorch", "pytorch_lightning"):
        job.hooks.saves.wrap(loaded(f"{package}.trainer.trainer", "Trainer"), "save_checkpoint")
