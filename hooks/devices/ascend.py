"""Huawei Ascend devices, through the torch-npu that the job has imported. We never import it."""

from __future__ import annotations

import sys
from typing import Any

import torch

from rankprof.hooks.devices.accelerator import Accelerator


class Ascend(Accelerator):
    kind = "npu"
    backend = "ProcessGroupHCCL"
    blocking_wait_variables = ("TORCH_HCCL_BLOCKING_WAIT", "HCCL_BLOCKING_WAIT")
    # A device has about 65,535, shared with the job, and at that limit recording stalls.
    max_events = 24_576
    wait_ends_stream_use = True

    @staticmethod
    def api() -> Any:
        return vars(torch).get("npu")

    @staticmethod
    def native() -> Any:
        return getattr(sys.modules.get("torch_npu"), "_C", None)

    @property
    def can_erase_streams(self) -> bool:
        return hasattr(sys.modules["torch_npu"], "erase_stream")

    def erase_stream(self, tensor: Any, stream: Any) -> None:
        sys.modules["torch_npu"].erase_stream(tensor, stream)

    def range_start(self, name: str) -> Any:
        mstx = getattr(self._api, "mstx", None)
        if mstx is None or not hasattr(mstx, "range_start"):
            return None
        # Without a stream the range is the host's alone, and puts nothing on the device's queue.
        return mstx.range_start(name) or None

    def range_end(self, handle: Any) -> None:
        self._api.mstx.range_end(handle)
