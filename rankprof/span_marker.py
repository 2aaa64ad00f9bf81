"""The API's span. It may sit in an inner loop, so it does not look for a session: one gives it its methods."""

from __future__ import annotations

import functools
from typing import Any, Callable, TypeVar, cast

from rankprof.settings import check_text

F = TypeVar("F", bound=Callable[..., Any])


class span:
    """Names an interval inside an iteration. It is a context manager and a decorator."""

    __slots__ = ("_name",)

    def __init__(self, name: str) -> None:
        self._name = name if type(name) is str and name else check_text("a span's name", name)

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        pass

    def __call__(self, function: F) -> F:
        name = self._name

        @functools.wraps(function)
        def spanned(*args: Any, **kwargs: Any) -> Any:
            with span(name):
                return function(*args, **kwargs)

        return cast(F, spanned)
