"""Huawei Ascend devices, through the torch-npu that the job has imported. We never import it."""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Hashable
from typing import Any

import torch

from rankprof.hooks.devices.accelerator import Accelerator

_IS_IDLE = {0: True, 1: False}  # by a stream's status: ACL_STREAM_STATUS_COMPLETE or ACL_STREAM_STATUS_NOT_READY


@functools.cache
def _runtime() -> Any:
    """CANN's, which torch-npu has loaded. None of our calls waits, so they keep Python's lock."""
    return ctypes.PyDLL("libascendcl.so")


def _elapsed_ms(start: Any, end: Any) -> float:
    """Both events must have been passed. torch-npu's own method would first wait until its task queue was empty.

    That would take away the host's lead in every iteration, and slow a job that needs the lead to hide its loading.
    """
    runtime, ms = _runtime(), ctypes.c_float()
    handles = ctypes.c_void_p(start.npu_event), ctypes.c_void_p(end.npu_event)
    # CANN fetches an event's time only when it is synchronised.
    if error := (
        runtime.aclrtSynchronizeEvent(handles[0])
        or runtime.aclrtSynchronizeEvent(handles[1])
        or runtime.aclrtEventElapsedTime(ctypes.byref(ms), *handles)
    ):
        raise RuntimeError(f"CANN could not read an event (error {error})")
    return ms.value


class Ascend(Accelerator):
    kind = "npu"
    backend = "ProcessGroupHCCL"
    blocking_wait_variables = ("TORCH_HCCL_BLOCKING_WAIT", "HCCL_BLOCKING_WAIT")
    native_event = "_NPUEventBase"
    # A device has about 65,535, shared with the job, and at that limit recording stalls.
    max_events = 24_576

    @staticmethod
    def api() -> Any:
        return vars(torch).get("npu")

    @staticmethod
    def native() -> Any:
        return getattr(sys.modules.get("torch_npu"), "_C", None)

    def __init__(self, index: int) -> None:
        super().__init__(index)
        self._event_class = type("Event", (self._event_class,), {"__slots__": (), "elapsed_time": _elapsed_ms})
        # CANN's handles, by the streams' ids. Reading one drains the task queue, so the job's thread does it once.
        self._handles: dict[int, int] = {}

    # We make no stream here. HCCL draws its own from the same pool, which may hold only eight.

    def _backend_stream_id(self, backend: Any, lone_peer: int | None) -> int | None:
        """It is None until the first operation has made the stream. HCCL answers for the current device."""
        if not hasattr(backend, "_get_stream_id") or not self.is_current():
            return None
        stream_id: int = backend._get_stream_id(lone_peer is not None, -1 if lone_peer is None else lone_peer)
        return None if stream_id < 0 else stream_id

    def lane(self, group: Any, backend: Any, lone_peer: int | None) -> Hashable:
        stream_id = self._backend_stream_id(backend, lone_peer)
        return (id(group), lone_peer) if stream_id is None else stream_id

    def backend_stream(self, backend: Any, lone_peer: int | None) -> int | None:
        stream_id = self._backend_stream_id(backend, lone_peer)
        if stream_id is None:
            return None
        if stream_id not in self._streams:
            device_type = self.current_stream()[0].device_type
            stream = self._api.Stream(stream_id=stream_id, device_index=self.index, device_type=device_type)
            self._streams.setdefault(stream_id, (stream, len(self._streams)))
        return self._streams[stream_id][1]

    def _new_stream_object(self) -> Any:
        stream = super()._new_stream_object()
        self._handles[stream.stream_id] = stream.npu_stream
        return stream

    def renew_handles(self) -> None:
        """Call it once torch-npu has replaced its streams, as it does to recover from a fault."""
        self._handles = {stream_id: self._streams[stream_id][0].npu_stream for stream_id in list(self._handles)}

    def is_idle(self, stream: Any) -> bool | None:
        """It asks CANN itself, which only reads the two ends of the device's queue.

        `Stream.query` would first drain the host's task queue. An event would lag behind that queue, and so make an
        idle device seem busy while torch-npu's launching thread is behind.
        """
        handle, status = self._handles.get(stream.stream_id), ctypes.c_int(-1)
        failed = handle is None or _runtime().aclrtStreamQuery(ctypes.c_void_p(handle), ctypes.byref(status))
        return None if failed else _IS_IDLE.get(status.value)

    def range_start(self, name: str, payload: int | None) -> Any:
        mstx = getattr(self._api, "mstx", None)
        if mstx is None or not hasattr(mstx, "range_start"):
            return None
        # Without a stream the range is the host's alone, and puts nothing on the device's queue.
        return mstx.range_start(name) or None

    def range_end(self, handle: Any) -> None:
        self._api.mstx.range_end(handle)
