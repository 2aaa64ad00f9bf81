"""Labels for a hand-written ring loop. The transfers and waits themselves are seen by wrappers."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Any

from rankprof.job.lifecycle import state
from rankprof.settings import check_text

if TYPE_CHECKING:
    from rankprof.hooks.rings.marked import MarkedPass

_DIRECTIONS = {"fwd": "fwd", "forward": "fwd", "bwd": "bwd", "backward": "bwd"}


class ring_pass:
    """Marks one forward (`"fwd"`) or backward (`"bwd"`) call of ring attention."""

    __slots__ = ("_direction", "_pass")

    def __init__(self, direction: str = "fwd") -> None:
        if check_text("direction", direction) not in _DIRECTIONS:
            raise ValueError(f'direction must be "fwd" or "bwd", not {direction!r}')
        self._direction = _DIRECTIONS[direction]
        self._pass: MarkedPass | None = None

    def __enter__(self) -> ring_pass:
        session = state.session
        self._pass = None if session is None else session.rings.begin(self._direction)
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if self._pass is not None:
            self._pass.end(finished=kind is None)
            self._pass = None

    def step(self) -> Step:
        """One round of the pass. It lasts until the next one starts, or the pass ends."""
        return Step(self)


class Step:
    """Each marker may come any number of times in a step."""

    __slots__ = ("_ring",)

    def __init__(self, ring: ring_pass) -> None:
        self._ring = ring

    def __enter__(self) -> Step:
        if self._ring._pass is not None:
            self._ring._pass.next_step()
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        pass

    def communicate(self, payload: str = "kv") -> Marker:
        """Wraps the issue of one payload's sends and receives."""
        return Marker(self._ring, "communicate", check_text("payload", payload))

    def compute(self, block: tuple[int, int] | None = None) -> Marker:
        """Wraps the computation of one (query block, key-value block), both counted from the rank's own."""
        if block is not None:
            try:
                query, key_value = block
                block = operator.index(query), operator.index(key_value)
            except (TypeError, ValueError):
                raise TypeError(f"block must be a pair of whole numbers, not {block!r}") from None
        return Marker(self._ring, "compute", block)

    def wait(self) -> Marker:
        """Wraps waits for transfers."""
        return Marker(self._ring, "wait", None)


class Marker:
    __slots__ = ("_kind", "_label", "_ring")

    def __init__(self, ring: ring_pass, kind: str, label: Any) -> None:
        self._ring, self._kind, self._label = ring, kind, label

    def __enter__(self) -> None:
        if self._ring._pass is not None:
            self._ring._pass.enter(self._kind, self._label)

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if self._ring._pass is not None:
            self._ring._pass.leave()
