"""Under `RANKPROF=1`, `rankprof.pth` calls this as Python starts. Nothing more happens until torch is imported."""

from __future__ import annotations

from rankprof.imports import after_import
from rankprof.job import lifecycle


def install() -> None:
    """In a virtual environment, Python calls this twice."""
    after_import("torch", lifecycle.torch_imported)
