"""Starts ranks on this machine and picks their devices, for the demo and the doctor."""

from __future__ import annotations

import os
import sys

import torch
import torch.distributed as dist

_BACKENDS = {"npu": "hccl", "cuda": "nccl"}


def torchrun(ranks: int, port: int = 0) -> list[str]:
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--local-addr=127.0.0.1"]
    return [*launcher, "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}"]


def accelerator(count: int) -> str | None:
    """The kind of which this machine has so many."""
    apis = ((kind, getattr(torch, kind, None)) for kind in _BACKENDS)
    return next(
        (kind for kind, api in apis if api is not None and api.is_available() and api.device_count() >= count), None
    )


def join() -> torch.device:
    """An accelerator if every local rank can have one, and otherwise the CPU. Under a launcher, it joins the group."""
    kind, device = accelerator(int(os.getenv("LOCAL_WORLD_SIZE", "1"))), torch.device("cpu")
    if kind is not None:
        device = torch.device(kind, int(os.getenv("LOCAL_RANK", "0")))
        getattr(torch, kind).set_device(device)
    if "RANK" in os.environ:
        dist.init_process_group("gloo" if kind is None else _BACKENDS[kind])
    return device
