"""NVIDIA devices."""

from __future__ import annotations

import ctypes
import functools
import importlib
import os
import uuid
from collections.abc import Hashable
from typing import Any

import torch

from rankprof.hooks.devices.accelerator import Accelerator

_DEFAULT_QUEUES, _MAX_QUEUES = 8, 32
# Each priority has a pool of streams of its own. Jobs and NCCL draw from those of 0 and -1.
_SIDE_STREAM_PRIORITY = -2
_RELAXED_CAPTURE = 2  # CU_STREAM_CAPTURE_MODE_RELAXED
_IS_IDLE = {0: True, 600: False}  # by what `cuStreamQuery` returns: CUDA_SUCCESS or CUDA_ERROR_NOT_READY
# From this version on, a group that was made with `device_id` runs lone sends and receives on its one stream.
_EAGER_GROUPS_HAVE_ONE_STREAM = torch.__version__ >= "2.8"


@functools.cache
def _nvtx_domain() -> Any:
    """The optional `nvtx` package gives our ranges a row of their own in Nsight, and payloads."""
    try:
        return importlib.import_module("nvtx").get_domain("rankprof")
    except (ImportError, AttributeError):
        return None


@functools.cache
def _driver() -> Any:
    """None under ROCm, whose PyTorch answers as CUDA."""
    return None if torch.version.hip else ctypes.CDLL("libcuda.so.1")


class Cuda(Accelerator):
    kind = "cuda"
    backend = "ProcessGroupNCCL"
    blocking_wait_variables = ("TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT")
    native_event = "_CudaEventBase"
    max_events = 65_536
    allows_early_waits = True

    @staticmethod
    def api() -> Any:
        return torch.cuda

    @staticmethod
    def native() -> Any:
        return torch._C

    def __init__(self, index: int) -> None:
        super().__init__(index)
        given = os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS", "").strip()
        self._queues = min(int(given), _MAX_QUEUES) if given.isdecimal() and int(given) else _DEFAULT_QUEUES
        self.one_queue = self._queues == 1
        self._job_streams: set[Hashable] = set()
        self._side_streams: dict[Hashable, tuple[Any, int]] = {}  # by lane, each with how many were made before it

    def lane(self, group: Any, backend: Any, lone_peer: int | None) -> Hashable:
        """Unless a group is eager, NCCL has a stream for each peer, which sends and receives share."""
        eager = _EAGER_GROUPS_HAVE_ONE_STREAM and getattr(group, "bound_device_id", None) is not None
        return id(group), None if eager else lone_peer

    def note_stream(self, stream: Hashable) -> None:
        if all(stream != side.stream_id for side, _ in self._side_streams.values()):
            self._job_streams.add(stream)

    def side_stream(self, lane: Hashable) -> Any:
        """Streams beyond the number of work queues share them, and a stream that waits holds up its whole queue."""
        side, place = self._side_streams.get(lane, (None, len(self._side_streams)))
        if len(self._job_streams) + place >= self._queues:
            return None
        if side is None:
            side = torch.cuda.Stream(self.index, priority=_SIDE_STREAM_PRIORITY)
            self._side_streams[lane] = side, place
        return side

    def prepare_thread(self) -> None:
        """In its default mode, any thread's query would spoil a capture that another library makes."""
        super().prepare_thread()
        if (driver := _driver()) is not None:
            context = ctypes.c_void_p()
            driver.cuThreadExchangeStreamCaptureMode(ctypes.byref(ctypes.c_int(_RELAXED_CAPTURE)))
            driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), self._in_driver())  # the job's own
            driver.cuCtxSetCurrent(context)

    def is_idle(self, stream: Any) -> bool | None:
        """A query puts nothing in the work queue, so it costs no overlap even where there is only one.

        It does wait for a launch that has met a full queue, which in a hang is for ever. `Stream.query` would hold
        Python's lock meanwhile, and stop every other thread. A call through ctypes lets go of the lock.
        """
        if (driver := _driver()) is None:
            return bool(stream.query())
        return _IS_IDLE.get(driver.cuStreamQuery(ctypes.c_void_p(stream.cuda_stream)))

    def range_start(self, name: str, payload: int | None) -> Any:
        domain = _nvtx_domain()
        if domain is None:
            return torch.cuda.nvtx.range_start(name)
        return domain.start_range(domain.get_event_attributes(name, payload=payload))

    def range_end(self, handle: Any) -> None:
        (torch.cuda.nvtx.range_end if (domain := _nvtx_domain()) is None else domain.end_range)(handle)

    def uuid(self) -> str | None:
        # PyTorch gives it only from 2.5 on, and NVML's order of devices need not be CUDA's.
        raw, driver = ctypes.create_string_buffer(16), _driver()
        failed = driver is None or driver.cuDeviceGetUuid(raw, self._in_driver())
        return None if failed else f"GPU-{uuid.UUID(bytes=raw.raw)}"

    def _in_driver(self) -> ctypes.c_int:
        """The driver's handle for this device. If it has none, calls with the result fail."""
        _driver().cuDeviceGet(ctypes.byref(handle := ctypes.c_int(-1)), self.index)
        return handle

    def vendor_profiler(self, on: bool) -> None:
        runtime = torch.cuda.cudart()
        with torch.cuda.device(self.index):
            (runtime.cudaProfilerStart if on else runtime.cudaProfilerStop)()
