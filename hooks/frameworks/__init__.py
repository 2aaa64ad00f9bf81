"""One small file for each framework, with either or both of two functions. Neither imports the framework.

`attach(job)` wraps its calls, and `axes(job)` gives this rank's place on the axes of the layout that it knows.
"""

from __future__ import annotations

from types import ModuleType

from rankprof.hooks.frameworks import (
    accelerate,
    data_parallel,
    deepspeed,
    device_mesh,
    diffusers,
    fastai,
    keras,
    lightning,
    megatron,
    pipelining,
    torchtitan,
    transformer_engine,
    transformers,
)

# The first to give an axis wins, so those that know the whole layout come first.
FRAMEWORKS: dict[str, ModuleType] = {
    "Megatron": megatron,
    "torchtitan": torchtitan,
    "Accelerate": accelerate,
    "DeepSpeed": deepspeed,
    "pipelining": pipelining,
    "DeviceMesh": device_mesh,
    "DDP or FSDP": data_parallel,
    "Transformers": transformers,
    "diffusers": diffusers,
    "Lightning": lightning,
    "fastai": fastai,
    "Keras": keras,
    "TransformerEngine": transformer_engine,
}
