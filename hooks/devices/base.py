"""The device interface. Its defaults suit a device whose work is the host's own."""

from __future__ import annotations

import abc
import sys
from collections.abc import Sequence
from typing import Any, Callable, NamedTuple


class Memory(NamedTuple):
    peak_bytes: int | None  # since the counter was last reset
    allocated_bytes: int | None
    reserved_bytes: int | None
    retries: int | None = None  # times that the allocator had to empty its cache to go on
    allocations: int | None = None  # how many blocks it has handed out so far
    mapped_bytes: int = 0  # of the allocated bytes, those that are pages of files


class Device(abc.ABC):
    label: str  # as torch spells it
    asynchronous = False  # work is queued, so it must be timed by events
    one_queue = False  # work starts in the host's order across all streams
    companions: Sequence[Any] = ()  # the model's other devices; set this before any event is recorded

    @property
    def indices(self) -> tuple[int, ...]:
        """Of the accelerators on which it times work. There are several for a model that spans them."""
        return ()

    @abc.abstractmethod
    def memory(self, fresh: bool = False) -> Memory:
        """Unless `fresh`, a reading that is slow to take may be seconds old, if the peak has not risen."""

    def cached_bytes(self) -> int:
        """How many of the allocated bytes the job has freed, and its allocator has kept."""
        return 0

    def whole_memory(self) -> tuple[int | None, int | None]:
        """The bytes that everything on the device uses, and its size."""
        return None, None

    def observe_failed_requests(self, observer: Callable[..., None]) -> bool:
        """Has the allocator call `observer(index, bytes, ...)` before it raises. Returns whether it can."""
        return False

    def allocations(self) -> int | None:
        """How many allocations the allocator has made."""
        return None

    def events_left(self) -> int:
        return sys.maxsize

    def drop_events(self) -> None:  # noqa: B027
        """Frees the pooled events. The garbage collector might do so on a new thread, which would touch device 0."""

    def is_current(self) -> bool:
        """Whether it is the calling thread's current device."""
        return True

    def capturing(self) -> bool:
        """Whether a graph is being captured, during which no event may be recorded or read."""
        return False

    def synchronize(self) -> None:  # noqa: B027
        pass

    def range_start(self, name: str, payload: int | None) -> Any:
        """Opens a range for the vendor's profiler. None means that there is nothing to end."""
        return None

    def range_end(self, handle: Any) -> None:  # noqa: B027
        pass

    def hardware(self) -> str | None:
        """The maker's name for the device."""
        return None

    def uuid(self) -> str | None:
        """The device's id in NVML."""
        return None

    def vendor_profiler(self, on: bool) -> None:  # noqa: B027
        """Tells a vendor's profiler that the job runs under to start or stop collecting."""
