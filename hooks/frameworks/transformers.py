"""The Hugging Face Trainer. Its layout is Accelerate's."""

from __future__ import annotations

from rankprof.hooks.core.upstream import loaded
from rankprof.hooks.frameworks.job import Job


def attach(job: Job) -> None:
    for method in ("_save_checkpoint", "save_model"):
        job.hooks.saving(loaded("transformers.trainer", "Trainer"), method)
