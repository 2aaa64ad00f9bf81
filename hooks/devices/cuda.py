"""NVIDIA devices."""

from __future__ import annotations

import ctypes
import os
import uuid
from typing import Any

import torch

from rankprof.hooks.devices.accelerator import Accelerator


class Cuda(Accelerator):
    kind = "cuda"
    backend = "ProcessGroupNCCL"
    blocking_wait_variables = ("TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT")
    max_events = 65_536
    # Each priority has a pool of its own. Jobs and NCCL draw from those of 0 and -1.
    side_stream_priority = -2

    @staticmethod
    def api() -> Any:
        return torch.cuda

    @staticmethod
    def native() -> Any:
        return torch._C

    def __init__(self, index: int) -> None:
        super().__init__(index)
        self.one_queue = os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS", "").strip() == "1"

    # torch's own binding keeps no copy of a name, so names may hold a counter.
    def range_start(self, name: str) -> Any:
        return torch.cuda.nvtx.range_start(name)

    def range_end(self, handle: Any) -> None:
        torch.cuda.nvtx.range_end(handle)

    def uuid(self) -> str | None:
        # PyTorch gives it only from 2.5 on, and NVML's order of devices need not be CUDA's.
        raw, device = ctypes.create_string_buffer(16), ctypes.c_int()
        try:
            driver = ctypes.CDLL("libcuda.so.1")
            failed = driver.cuDeviceGet(ctypes.byref(device), self.index) or driver.cuDeviceGetUuid(raw, device)
        except (OSError, AttributeError):
            return None
        return None if failed else f"GPU-{uuid.UUID(bytes=raw.raw)}"

    def vendor_profiler(self, on: bool) -> None:
        runtime = torch.cuda.cudart()
        with torch.cuda.device(self.index):
            (runtime.cudaProfilerStart if on else runtime.cudaProfilerStop)()
