"""Accelerate, and the Hugging Face Trainer on top of it. Without a parallelism config, it uses DDP or FSDP."""

from __future__ import annotations

from rankprof.hooks.frameworks.device_mesh import axes_of_mesh
from rankprof.hooks.frameworks.job import ALONE, Axis, Job
from rankprof.hooks.core.upstream import loaded


def attach(job: Job) -> None:
    job.hooks.saving(loaded("accelerate", "Accelerator"), "save_state")


def axes(job: Job) -> dict[str, Axis]:
    # Making an `AcceleratorState` would initialise one.
    mesh = (loaded("accelerate.state", "AcceleratorState", "_shared_state") or {}).get("device_mesh")
    return {} if mesh is None else {"dp": ALONE, "tp": ALONE, "cp": ALONE, **axes_of_mesh(mesh)}
