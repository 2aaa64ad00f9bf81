"""A list of integers that is kept in a file, so that a job's memory does not grow with its number of iterations."""

from __future__ import annotations

from array import array
from collections.abc import Iterable
from pathlib import Path

ITEM_BYTES = array("q").itemsize


class IntFile:
    """New values stay in memory until `flush` has written them, so nothing is lost if the disk refuses them."""

    def __init__(self, path: Path, stored: int = 0) -> None:
        """The list begins with the first `stored` values of the file."""
        self._path, self._stored = path, stored
        self._unwritten: array[int] = array("q")

    def __len__(self) -> int:
        return self._stored + len(self._unwritten)

    def __getitem__(self, part: slice, /) -> array[int]:
        start, stop, _ = part.indices(len(self))
        values = array("q")
        if start < min(stop, self._stored):
            with self._path.open("rb") as file:
                file.seek(start * ITEM_BYTES)
                values.frombytes(file.read((min(stop, self._stored) - start) * ITEM_BYTES))
        values += self._unwritten[max(0, start - self._stored) : max(0, stop - self._stored)]
        if len(values) < stop - start:
            raise OSError(f"{self._path} has been cut short")
        return values

    def extend(self, values: Iterable[int], /) -> None:
        self._unwritten.extend(values)

    def flush(self) -> None:
        if self._unwritten:
            with self._path.open("r+b" if self._stored else "wb") as file:
                file.seek(self._stored * ITEM_BYTES)
                file.write(self._unwritten)
            self._stored, self._unwritten = len(self), array("q")
