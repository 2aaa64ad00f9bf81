"""fastai. Its optimizers are not torch's."""

from __future__ import annotations

from rankprof.hooks.core.upstream import loaded
from rankprof.hooks.frameworks.job import Job


def attach(job: Job) -> None:
    for name in ("Optimizer", "Lookahead"):
        job.hooks.step(loaded("fastai.optimizer", name), "step", lambda stepped: list(stepped.state.values()))
