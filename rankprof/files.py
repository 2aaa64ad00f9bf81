"""Writes a file so that a reader sees the old one or the new one, whole."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path


@contextlib.contextmanager
def staged(path: Path, chunks: Iterable[bytes]) -> Iterator[None]:
    """The new file is written before the block, and takes its place after it."""
    new = path.with_name(f".{path.name[:100]}.{os.urandom(4).hex()}")
    try:
        with new.open("xb") as file:
            file.writelines(chunks)
        yield
        new.replace(path)
    finally:
        new.unlink(missing_ok=True)


def replace(path: Path, chunks: Iterable[bytes]) -> None:
    with staged(path, chunks):
        pass
