"""Every change that we make to torch goes through here, so that it can be undone."""

from __future__ import annotations

import functools
import gc
import inspect
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any, Callable

from rankprof.hooks.core.guard import skip_dynamo
from rankprof.hooks.core.upstream import PATCHED

Function = Callable[..., Any]
_ABSENT = object()
Begin = Callable[..., Any]
End = Callable[[Any, "BaseException | None", Any], None]


def wrap_call(begin: Begin, end: End = lambda begun, error, result: None) -> Callable[[Function], Function]:
    """Makes a wrapper. `begin` gets the call's arguments.

    Unless `begin` returns None, `end` gets what it returned, the call's exception, and the call's result.
    """

    def make(original: Function) -> Function:
        @skip_dynamo
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            begun = begin(*args, **kwargs)
            if begun is None:
                return original(*args, **kwargs)
            try:
                result = original(*args, **kwargs)
            except BaseException as error:
                end(begun, error, None)
                raise
            end(begun, None, result)
            return result

        return wrapper

    return make


def subclasses(base: type | None) -> Iterator[type]:
    direct: list[type] = [] if base is None else base.__subclasses__()
    for subclass in direct:
        yield subclass
        yield from subclasses(subclass)


class _LikeABuiltin:
    """Unlike a Python function, it gets no `self` where a class keeps it, as in `class Runner: exit = sys.exit`."""

    def __init__(self, function: Function) -> None:
        self._function = function
        functools.update_wrapper(self, function)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def __reduce__(self) -> str:
        return self._function.__name__


class Patches:
    def __init__(self) -> None:
        self._undo: list[Callable[[], object]] = []
        self._wrapped: set[tuple[int, str]] = set()

    def wrap(self, owner: Any, name: str, make: Callable[[Function], Function]) -> bool:
        """Replaces a function of a class or module by `make(function)`, once. False if it is not there."""
        if (id(owner), name) in self._wrapped:
            return True
        original = None if owner is None else getattr(owner, name, None)
        if original is None:
            return False
        self._wrapped.add((id(owner), name))
        wrapper: Any = skip_dynamo(functools.wraps(original)(make(original)))
        # Pickle finds a function by these names, as when a job hands `torch.save` to a pool of processes.
        if isinstance(owner, ModuleType):
            wrapper.__module__, wrapper.__qualname__ = owner.__name__, name
        elif wrapper.__module__ == owner.__module__:
            wrapper.__qualname__ = f"{owner.__qualname__}.{name}"
        wrapper = _LikeABuiltin(wrapper) if owner in (sys, gc) else wrapper
        is_static = isinstance(inspect.getattr_static(owner, name, None), staticmethod)
        self.replace(owner, name, staticmethod(wrapper) if is_static else wrapper)
        return True

    def replace(self, owner: Any, name: str, value: object) -> None:
        assert name in PATCHED or "rankprof." in repr(owner), f"upstream.txt must list {name}"
        stored = vars(owner).get(name, _ABSENT)
        setattr(owner, name, value)

        def undo() -> None:
            # If someone has wrapped ours since, it stays under theirs, and passes calls through.
            if vars(owner).get(name) is value:
                self._wrapped.discard((id(owner), name))
                if stored is _ABSENT:
                    delattr(owner, name)
                else:
                    setattr(owner, name, stored)

        self._undo.append(undo)

    def on_undo(self, action: Callable[[], object]) -> None:
        self._undo.append(action)

    def undo(self) -> None:
        while self._undo:
            self._undo.pop()()
