"""Writes a file so that a reader sees the old one or the new one, whole."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path


def replace(path: Path, chunks: Iterable[bytes]) -> None:
    staged = path.with_name(f".{path.name[:100]}.{os.urandom(4).hex()}")
    try:
        with staged.open("xb") as file:
            file.writelines(chunks)
        staged.replace(path)
    finally:
        staged.unlink(missing_ok=True)
