"""What a ring library's file provides, and what it is given."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Callable, NamedTuple, Optional

if TYPE_CHECKING:
    from rankprof.hooks.rings.finder import AttentionFinder

# For each step, its query and key-value blocks. A key-value block is counted in ranks back from this one.
Blocks = Optional[list[list[tuple[int, int]]]]


class Observed(NamedTuple):
    name: str  # the Function's
    direction: str
    steps: int
    routes: int  # on which keys and values travelled
    position: int  # this rank's, in the ring
    argument: Callable[[str], Any]  # one of the call's, or else an attribute of its context


class Library(NamedTuple):
    modules: tuple[str, ...]
    blocks: Callable[[Observed], Blocks] = lambda observed: None
    attach: Callable[[AttentionFinder], None] = lambda finder: None
    one_lane: bool = False  # in backward, the gradient travels with the keys and values
    several_streams: bool = False  # it computes on more than one


def in_turn(observed: Observed, skips_later_ranks: bool = False, backwards: bool = False) -> Blocks:
    """One block in each step, from ever further back round the ring."""
    order = range(observed.steps)[:: -1 if backwards else 1]
    return [[] if skips_later_ranks and back > observed.position else [(0, back)] for back in order]
