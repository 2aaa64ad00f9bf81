"""Runs our code as soon as the job has imported a module. We import neither torch nor a framework for it."""

from __future__ import annotations

import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, Callable

_actions: dict[str, Callable[[], None]] = {}  # by the name of the module that each waits for


class _Finder:
    """It lets the other finders find a module, and only wraps the loader."""

    def __init__(self) -> None:
        self._asking_others: set[str] = set()

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in _actions or name in self._asking_others:
            return None
        self._asking_others.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._asking_others.discard(name)
        # The spec may be only for a library that asks whether the module is installed, so the action stays.
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader, name)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Any, name: str) -> None:
        self._loader, self._name = loader, name

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._loader
        if module.__spec__ is not None:
            module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        if (action := _actions.pop(self._name, None)) is not None:
            action()


# It is never taken out again, since another thread may be going through the list.
_finder = _Finder()


def after_import(name: str, action: Callable[[], None]) -> None:
    """Runs it at once if the module is loaded. It takes the place of any action that still waits for that module."""
    if name in sys.modules:
        action()
        return
    _actions[name] = action
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)


def cancel(name: str) -> None:
    _actions.pop(name, None)
