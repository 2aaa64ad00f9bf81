"""Picks the examples' device: this rank's accelerator if every local rank can have one, and otherwise the CPU."""

from __future__ import annotations

import os

import torch
import torch.distributed as dist


def start() -> torch.device:
    """Under torchrun, it also joins the process group."""
    device, backend = torch.device("cpu"), "gloo"
    for kind, its_backend in (("npu", "hccl"), ("cuda", "nccl")):
        api = getattr(torch, kind, None)
        if api is not None and api.is_available() and api.device_count() >= int(os.getenv("LOCAL_WORLD_SIZE", "1")):
            device, backend = torch.device(kind, int(os.getenv("LOCAL_RANK", "0"))), its_backend
            api.set_device(device)
            break
    if "RANK" in os.environ:
        dist.init_process_group(backend)
    torch.manual_seed(0)
    return device


def finish() -> None:
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()
