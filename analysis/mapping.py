"""Long work is handed to a `Mapper`, so that a command can show its progress and spread it over processes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Callable, Protocol, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


class Mapper(Protocol):
    def __call__(
        self, what: str, function: Callable[[Item], Result], items: Sequence[Item], size_bytes: int = 0
    ) -> Iterator[Result]:
        """Gives the results in order. They may come from another process, so the function must change nothing.

        `size_bytes` is the size of the records that it works on, if that is known.
        """


def one_by_one(
    what: str, function: Callable[[Item], Result], items: Sequence[Item], size_bytes: int = 0
) -> Iterator[Result]:
    return map(function, items)
