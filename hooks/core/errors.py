"""The job's own exceptions, as they pass through our hooks."""

from __future__ import annotations

import sys
from typing import Callable

from rankprof.hooks.core.guard import guarded, raising
from rankprof.hooks.core.stacks import hide_our_frames

_LONGEST_CHAIN = 4
_NEW_FRAMES = 64  # an exception that we have seen before has gained at most about so many frames since


def identity(error: BaseException | None) -> object:
    """Holding an exception would keep its frames' tensors alive, and Python reuses its id once it has been caught."""
    return id(error), type(error), *(each for each in getattr(error, "args", ())[:1] if type(each) is str)


def chain_of(error: BaseException | None) -> list[str]:
    """The texts of an exception and of those that led to it, oldest first. The end of an iterator is no error."""
    chain: list[BaseException] = []
    while error is not None and len(chain) < _LONGEST_CHAIN:
        chain.insert(0, error)
        error = error.__cause__ or error.__context__
    return [f"{type(each).__name__}: {each}" for each in chain if each is chain[-1] or type(each) is not StopIteration]


class JobErrors:
    def __init__(self) -> None:
        self.observers: list[Callable[[BaseException], None]] = []
        self._latest: object = None

    @guarded
    def saw(self, error: BaseException) -> None:
        """Call this before closing the span, part or iteration that the error is leaving."""
        for action in self.observers:
            action(error)
        if not raising():
            hide_our_frames(error, _NEW_FRAMES if identity(error) == self._latest else sys.maxsize)
        self._latest = identity(error)
