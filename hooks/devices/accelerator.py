"""What CUDA and Ascend share: pooled events, streams, and a caching allocator."""

from __future__ import annotations

import abc
import contextlib
import os
from collections.abc import Hashable, Iterator
from typing import Any, Callable, ClassVar, NamedTuple

from rankprof.hooks.core.upstream import has
from rankprof.hooks.devices.base import Device, Memory


class _Events(NamedTuple):
    """Stands for one event in a model that spans devices. It has one on each, as no two can be compared."""

    events: list[Any]

    def query(self) -> bool:
        return all(event.query() for event in self.events)

    def elapsed_time(self, later: _Events) -> float:
        return float(max(event.elapsed_time(other) for event, other in zip(self.events, later.events)))


class Accelerator(Device):
    asynchronous = True
    kind: ClassVar[str]
    backend: ClassVar[str]  # the class of its process groups
    blocking_wait_variables: ClassVar[tuple[str, ...]]
    max_events: ClassVar[int]
    native_event: ClassVar[str]  # the extension's class of events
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
    def reserved_by_index(cls) -> dict[int, int]:
        """The bytes that the allocator holds on each device where it holds any."""
        sizes = {index: cls.memory_of(index).reserved_bytes for index in range(cls.api().device_count())}
        return {index: size for index, size in sizes.items() if size}

    @classmethod
    def index_in_use(cls) -> int | None:
        """Guesses the device when no model shows it. A job may name its device in every call, with device 0 current."""
        current: int = cls.api().current_device()
        if not has(f"{cls.kind} memory") or (current and cls.memory_of(current).reserved_bytes):
            return current
        if reserved := cls.reserved_by_index():
            return max(reserved, key=lambda index: (reserved[index], cls.memory_of(index).peak_bytes or 0))
        has_context = getattr(cls.native(), f"_{cls.kind}_hasPrimaryContext", None)
        return current if has_context is None or has_context(current) else None

    @classmethod
    def memory_of(cls, index: int) -> Memory:
        if not has(f"{cls.kind} memory"):
            return Memory(None, None, None)
        try:
            stats = getattr(cls.native(), f"_{cls.kind}_memoryStats")(index)
        except RuntimeError:  # a pluggable allocator keeps no statistics
            return Memory(None, None, None)
        allocated = stats["allocated_bytes"]["all"]
        reserved_bytes = stats["reserved_bytes"]["all"]["current"]
        retries, allocations = stats.get("num_alloc_retries"), stats["allocation"]["all"]["allocated"]
        return Memory(allocated["peak"], allocated["current"], reserved_bytes, retries, allocations)

    def __init__(self, index: int) -> None:
        self.index = index
        self.label = f"{self.kind}:{index}"
        self.blocking_wait = any(
            os.environ.get(name, "").lower() not in ("", "0", "n", "no", "f", "false")
            for name in self.blocking_wait_variables
        )
        self._api = self.api()
        self._stream_ids = getattr(self.native(), f"_{self.kind}_getCurrentStream", self._slow_stream_ids)
        # These calls come at every mark, so they go straight to the extension, past torch's Python wrappers.
        capturing = getattr(self.native(), f"_{self.kind}_isCurrentStreamCapturing", None)
        vars(self)["capturing"] = capturing or getattr(self._api, "is_current_stream_capturing", bool)
        self._event_class = getattr(self.native(), self.native_event, self._api.Event)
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

    def start_memory_history(self) -> bool:
        """Has the allocator keep the Python stack of each block. Returns False if it does so already, or cannot."""
        is_on = getattr(self.native(), f"_{self.kind}_isHistoryEnabled", None)
        with contextlib.suppress(RuntimeError):  # only torch's own allocator has a history
            if is_on is not None and not is_on():
                self._api.memory._record_memory_history("state", "state", "python")
                return True
        return False

    def stop_memory_history(self) -> None:
        self._api.memory._record_memory_history(None)

    def held_blocks(self) -> Iterator[tuple[int, list[dict[str, Any]]]]:
        """Each allocated block's size and frames, innermost first. It has none if the history was off at the time."""
        with contextlib.suppress(RuntimeError):
            for segment in self._api.memory_snapshot():
                for block in segment["blocks"] if segment["device"] == self.index else ():
                    if block["state"] == "active_allocated":
                        yield block["size"], block.get("frames", [])

    def allocations(self) -> int | None:
        with contextlib.suppress(RuntimeError, AttributeError):
            return int(
                getattr(self.native(), f"_{self.kind}_memoryStats")(self.index)["allocation"]["all"]["allocated"]
            )
        return None

    def synchronize(self) -> None:
        for device in (self, *self.companions):
            self._api.synchronize(device.index)

    def prepare_thread(self) -> None:
        """A thread of ours must call this before `is_idle`, or its calls would land on device 0."""
        self._api.set_device(self.index)

    @abc.abstractmethod
    def is_idle(self, stream: Any) -> bool | None:
        """Whether the stream has nothing queued, or None after a device's error. Never call it during a capture."""

    def events_left(self) -> int:
        return self.max_events - self._made + len(self._free)

    def current_stream(self) -> tuple[Any, int]:
        """The calling thread's stream, and a small number for it."""
        # Building a stream object is slow, and on Ascend hashing one drains the task queue.
        stream_id = self._stream_ids(self.index)[0]
        known = self._streams.get(stream_id)
        if known is None:
            known = self._streams[stream_id] = self._new_stream_object(), len(self._streams)
            self.note_stream(stream_id)
        return known

    def _new_stream_object(self) -> Any:
        """For the calling thread's stream, which we have not met before."""
        return self._api.current_stream(self.index)

    def _slow_stream_ids(self, index: int) -> list[int]:
        return [self._api.current_stream(index).stream_id]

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
            event = self._event_class(enable_timing=True)
        event.record(stream)
        if self.companions:
            return _Events([event, *(device.record(device.current_stream()[0]) for device in self.companions)])
        return event

    def release(self, event: Any) -> None:
        if self.companions:
            for device, own in zip((self, *self.companions), event.events):
                device._free.append(own)
        else:
            self._free.append(event)

    def drop_events(self) -> None:
        for device in (self, *self.companions):
            device._free.clear()

    @property
    def indices(self) -> tuple[int, ...]:
        return self.index, *(device.index for device in self.companions)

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
