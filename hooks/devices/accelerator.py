"""What CUDA and Ascend share: pooled events, streams, and a caching allocator."""

from __future__ import annotations

import abc
import contextlib
import os
from collections.abc import Hashable
from typing import Any, Callable, ClassVar

from rankprof.hooks.devices.base import Device, Memory


class Accelerator(Device):
    asynchronous = True
    kind: ClassVar[str]
    backend: ClassVar[str]  # the class of its process groups
    blocking_wait_variables: ClassVar[tuple[str, ...]]
    max_events: ClassVar[int]
    allows_early_waits: ClassVar[bool] = False  # we know all that `Work.wait` does on its backend

    @staticmethod
    @abc.abstractmethod
    def api() -> Any:
        """`torch.cuda` or its like, or None if the job has not loaded it."""

    @staticmethod
    @abc.abstractmethod
    def native() -> Any:
        """The extension module under `api`."""

    @classmethod
    def initialized(cls) -> bool:
        api = cls.api()
        return api is not None and bool(api.is_initialized())

    @classmethod
    def index_in_use(cls) -> int | None:
        api = cls.api()
        current: int = api.current_device()
        if cls.memory_of(current).reserved_bytes:
            return current
        # A job may name its device in every call, and never make it the current one.
        reserved, index = max((cls.memory_of(index).reserved_bytes or 0, index) for index in range(api.device_count()))
        if reserved:
            return index
        has_context = getattr(cls.native(), f"_{cls.kind}_hasPrimaryContext", None)
        return current if has_context is None or has_context(current) else None

    @classmethod
    def memory_of(cls, index: int) -> Memory:
        try:
            stats = getattr(cls.native(), f"_{cls.kind}_memoryStats")(index)
        except RuntimeError:  # a pluggable allocator keeps no statistics
            return Memory(None, None, None)
        allocated = stats["allocated_bytes"]["all"]
        reserved_bytes = stats["reserved_bytes"]["all"]["current"]
        return Memory(allocated["peak"], allocated["current"], reserved_bytes, stats.get("num_alloc_retries"))

    def __init__(self, index: int) -> None:
        self.index = index
        self.label = f"{self.kind}:{index}"
        self.blocking_wait = any(
            os.environ.get(name, "").lower() not in ("", "0", "n", "no", "f", "false")
            for name in self.blocking_wait_variables
        )
        self._api = self.api()
        self._stream_ids = getattr(self.native(), f"_{self.kind}_getCurrentStream")
        self._capturing = getattr(self._api, "is_current_stream_capturing", lambda: False)
        self._streams: dict[int, tuple[Any, int]] = {}
        self._free: list[Any] = []
        self._made = 0

    def memory(self, fresh: bool = False) -> Memory:
        return self.memory_of(self.index)

    def hardware(self) -> str | None:
        with contextlib.suppress(RuntimeError):
            return str(self._api.get_device_name(self.index))
        return None

    def whole_memory(self) -> tuple[int | None, int | None]:
        if not hasattr(self._api, "mem_get_info") or self.capturing():
            return None, None
        free_bytes, total_bytes = self._api.mem_get_info(self.index)
        return total_bytes - free_bytes, total_bytes

    def observe_failed_requests(self, observer: Callable[..., None]) -> bool:
        attach = getattr(self.native(), f"_{self.kind}_attach_out_of_memory_observer", None)
        if attach is None:
            return False
        try:
            attach(observer)
        except RuntimeError:  # only torch's own allocator takes one
            return False
        return True

    def allocations(self) -> int | None:
        with contextlib.suppress(RuntimeError):
            return int(
                getattr(self.native(), f"_{self.kind}_memoryStats")(self.index)["allocation"]["all"]["allocated"]
            )
        return None

    def capturing(self) -> bool:
        return bool(self._capturing())

    def synchronize(self) -> None:
        self._api.synchronize(self.index)

    def events_left(self) -> int:
        return self.max_events - self._made + len(self._free)

    def current_stream(self) -> tuple[Any, int]:
        """The calling thread's stream, and a small number for it."""
        # Building a stream object is slow, and on Ascend hashing one drains the task queue.
        stream_id = self._stream_ids(self.index)[0]
        known = self._streams.get(stream_id)
        if known is None:
            known = self._streams[stream_id] = self._api.current_stream(self.index), len(self._streams)
            self.note_stream(stream_id)
        return known

    def numbered_stream(self, number: int) -> tuple[Any, int]:
        return list(self._streams.values())[number]

    def record(self, stream: Any) -> Any:
        """Records a pooled event. None if the pool is empty."""
        try:
            event = self._free.pop()
        except IndexError:
            if self._made >= self.max_events:
                return None
            self._made += 1
            event = self._api.Event(enable_timing=True)
        event.record(stream)
        return event

    def release(self, event: Any) -> None:
        self._free.append(event)

    def drop_events(self) -> None:
        self._free.clear()

    @abc.abstractmethod
    def lane(self, group: Any, backend: Any, lone_peer: int | None) -> Hashable:
        """Stands for the backend's stream that will carry an operation. Only a lone send or receive has a peer."""

    def backend_stream(self, backend: Any, lone_peer: int | None) -> int | None:
        """The number of that stream, if the backend says which it is."""
        return None

    def note_stream(self, stream: Hashable) -> None:
        """Says that the job uses the stream with this id, or this lane's."""

    def side_stream(self, lane: Hashable) -> Any:
        """A stream of our own for a lane's transfers, or None if one could hold up the job's."""
        return None

    def is_current(self) -> bool:
        return bool(self._api.current_device() == self.index)

    def set_stream(self, stream: Any) -> None:
        self._api.set_stream(stream)
