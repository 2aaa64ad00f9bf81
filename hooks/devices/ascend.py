"""Huawei Ascend devices, through the torch-npu that the job has imported. We never import it."""

from __future__ import annotations

import sys
import time
from collections.abc import Hashable
from typing import Any

import torch

from rankprof.hooks.devices.accelerator import Accelerator

_EMPTY_QUEUE_LAG_S = 200e-6  # an idle device passes an event within this


class Ascend(Accelerator):
    kind = "npu"
    backend = "ProcessGroupHCCL"
    blocking_wait_variables = ("TORCH_HCCL_BLOCKING_WAIT", "HCCL_BLOCKING_WAIT")
    native_event = "_NPUEventBase"
    # A device has about 65,535, shared with the job, and at that limit recording stalls.
    max_events = 24_576
    _probe: tuple[Any, Any] | None = None  # a stream, and an event of `is_idle` that it had not passed

    @staticmethod
    def api() -> Any:
        return vars(torch).get("npu")

    @staticmethod
    def native() -> Any:
        return getattr(sys.modules.get("torch_npu"), "_C", None)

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

    def is_idle(self, stream: Any) -> bool:
        """Asking the stream would drain the host's task queue. So we see how far an event lags behind its recording."""
        if self._probe is not None:
            if not self._probe[1].query() and self._probe[0] is stream:
                return False
            self.release(self._probe[1])
        if (event := self.record(stream)) is None:
            self._probe = None
            return False
        self._probe = stream, event
        time.sleep(_EMPTY_QUEUE_LAG_S)
        return bool(event.query())

    def drop_events(self) -> None:
        self._probe = None
        super().drop_events()

    def range_start(self, name: str, payload: int | None) -> Any:
        mstx = getattr(self._api, "mstx", None)
        if mstx is None or not hasattr(mstx, "range_start"):
            return None
        # Without a stream the range is the host's alone, and puts nothing on the device's queue.
        return mstx.range_start(name) or None

    def range_end(self, handle: Any) -> None:
        self._api.mstx.range_end(handle)
