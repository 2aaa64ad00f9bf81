"""Lightning. Its layout is that of the wrapper or mesh that its strategy uses."""

from __future__ import annotations

from typing import Any

from rankprof.hooks.core.upstream import loaded
from rankprof.hooks.frameworks.job import Job


def attach(job: Job) -> None:
    for package in ("lightning.pytorch", "pytorch_lightning"):
        job.hooks.saves.wrap(loaded(f"{package}.trainer.trainer", "Trainer"), "save_checkpoint", _has_optimizer)


def _has_optimizer(trainer: object, filepath: object = None, weights_only: object = False, *_: Any, **__: Any) -> bool:
    return not weights_only
