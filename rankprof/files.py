"""Writes a file so that a reader sees the old one or the new one, whole."""

from __future__ import annotations

import contextlib
import itertools
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path


@contextlib.contextmanager
def staged(path: Path, chunks: Iterable[bytes]) -> Iterator[None]:
    """The new file is written before the block, and takes its place after it, with the old one's permissions."""
    new = path.with_name(f".{path.name[:50]}.{os.urandom(4).hex()}")
    try:
        with new.open("xb") as file:
            with contextlib.suppress(OSError):  # there is no old file, or the file system keeps no permissions
                shutil.copymode(path, new)
            file.writelines(chunks)
        yield
        new.replace(path)
    finally:
        new.unlink(missing_ok=True)


def replace(path: Path, chunks: Iterable[bytes]) -> None:
    with staged(path, chunks):
        pass


def set_aside(path: Path) -> str:
    """Renames a file that is in the way to `NAME.old1` or the like, and returns a note that says so."""
    spares = (path.with_name(f"{path.name}.old{number}") for number in itertools.count(1))
    spare = next(spare for spare in spares if not os.path.lexists(spare))
    path.rename(spare)
    return f"the earlier {path} is kept as {spare.name}"
