"""Under `RANKPROF=1`, `rankprof.pth` calls this as Python starts. Nothing more happens until torch is imported."""

from __future__ import annotations

import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from rankprof.job import lifecycle


class _AfterTorch:
    """An import finder that lets the others find torch, and starts a session once it has loaded."""

    def __init__(self) -> None:
        self._asking_others = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != "torch" or self._asking_others:
            return None
        self._asking_others = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._asking_others = False
        # The spec may be only for a library that asks whether torch is installed, so we stay until it loads.
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader, self)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Any, finder: _AfterTorch) -> None:
        self._loader, self._finder = loader, finder

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._loader
        if module.__spec__ is not None:
            module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        if self._finder in sys.meta_path:
            sys.meta_path.remove(self._finder)
        lifecycle.torch_imported()


def install() -> None:
    # In a virtual environment, Python reads a .pth file twice.
    if "torch" in sys.modules:
        lifecycle.torch_imported()
    elif not any(isinstance(finder, _AfterTorch) for finder in sys.meta_path):
        sys.meta_path.insert(0, _AfterTorch())
