"""The Hugging Face Trainer. Its layout is Accelerate's."""

from __future__ import annotations

from rankprof.hooks.frameworks.job import Axis, Job
from rankprof.hooks.core.upstream import loaded


def attach(job: Job) -> None:
    for method in ("_save_checkpoint", "save_model"):
        job.hooks.saving(loaded("transformers.trainer", "Trainer"), method)


def axes(job: Job) -> dict[str, Axis]:
    return {}
