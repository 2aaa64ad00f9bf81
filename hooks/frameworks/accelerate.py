"""Accelerate, and the Hugging Face Trainer on top of it. Without a parallelism config, it uses DDP or FSDP."""

from __future__ import annotations

from rankprof.hooks.core.guard import guarded
from rankprof.hooks.core.patches import wrap_call
from rankprof.hooks.core.upstream import loaded
from rankprof.hooks.frameworks.device_mesh import axes_of_mesh
from rankprof.hooks.frameworks.job import ALONE, Axis, Job


def attach(job: Job) -> None:
    job.hooks.saves.wrap(loaded("accelerate", "Accelerator"), "save_state")

    @guarded
    def moved(batch: object, error: BaseException | None, result: object) -> None:
        job.counter.saw_move(batch, result)

    # Its loader fetches a batch ahead, so this is where a batch on the CPU can be tied to its copy on the device.
    job.patches.wrap(
        loaded("accelerate.data_loader"), "send_to_device", wrap_call(lambda batch, *_, **__: batch, moved)
    )


def axes(job: Job) -> dict[str, Axis]:
    # Making an `AcceleratorState` would initialise one.
    mesh = (loaded("accelerate.state", "AcceleratorState", "_shared_state") or {}).get("device_mesh")
    return {} if mesh is None else {"dp": ALONE, "tp": ALONE, "cp": ALONE, **axes_of_mesh(mesh)}
