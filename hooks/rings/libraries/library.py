"""What a ring library's file provides, and what it is given."""

from __future__ import annotations

from typing import Any, Callable, NamedTuple, Optional, Protocol

# For each step, its query and key-value blocks. A key-value block is counted in ranks back from this one.
Blocks = Optional[list[list[tuple[int, int]]]]


class LoopHooks(Protocol):
    def wrap_loop(self, module: Any, name: str, direction: str) -> None: ...
    def wrap_step_end(self, owner: Any, name: str) -> None: ...


class Observed(NamedTuple):
    name: str  # of the Function
    direction: str
    steps: int
    routes: int  # on which keys and values travelled
    position: int  # of this rank in the ring
    argument: Callable[[str], Any]  # gives an argument of the call, or else an attribute of its context


class Library(NamedTuple):
    modules: tuple[str, ...]
    blocks: Callable[[Observed], Blocks] = lambda observed: None
    attach: Callable[[LoopHooks], None] = lambda finder: None
    one_lane: bool = False  # in backward, the gradient travels with the keys and values
    several_streams: bool = False  # the library computes on more than one stream


def in_turn(observed: Observed, skips_later_ranks: bool = False, backwards: bool = False) -> Blocks:
    """One block in each step, from ever further back round the ring."""
    order = range(observed.steps)[:: -1 if backwards else 1]
    return [[] if skips_later_ranks and back > observed.position else [(0, back)] for back in order]
