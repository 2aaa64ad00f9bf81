"""Every hook that a job calls is guarded: our errors become one warning, and Dynamo does not compile our code."""

from __future__ import annotations

import contextlib
import functools
import os
import traceback
from collections.abc import Iterator
from typing import Any, Callable, TypeVar, cast

import torch

from rankprof.hooks.core.stacks import calling_frames, is_interruption
from rankprof.text import say, say_once

F = TypeVar("F", bound=Callable[..., Any])

_eval_frame: Any = torch._C._dynamo.eval_frame
_set_eval_frame = _eval_frame.set_eval_frame
compiling: Callable[[], bool] = getattr(torch.compiler, "is_compiling", None) or torch._utils.is_compiling

# This is cheaper than `compiling`, and true only under Dynamo. It suits code that is safe in any other kind of trace.
tracing: Callable[[], bool] = getattr(torch.compiler, "is_dynamo_compiling", compiling)


def raising() -> bool:
    """In our own tests, our errors rise."""
    return bool(os.environ.get("_RANKPROF_RAISE"))


class Guard:
    def __init__(self) -> None:
        self.disabled = False  # the hooks do nothing: one of them failed, or this is a forked child
        self.warned = False
        self.on_failure: Callable[[str], None] | None = None

    def reset(self) -> None:
        self.disabled = self.warned = False
        self.on_failure = None

    def fail(self, error: Exception) -> None:
        """The job still gets an exception that its own signal handler has raised inside a hook."""
        if raising():
            raise error
        # What the failed hook left half done could give wrong numbers, so nothing more is measured.
        self.disabled = True
        if not self.warned:
            self._warn(error)
        if is_interruption(error):
            raise error

    def _warn(self, error: Exception) -> None:
        self.warned = True
        where = traceback.extract_tb(error.__traceback__)[-1]
        first_line = str(error).partition("\n")[0]
        cause = f"{type(error).__name__}: {first_line} ({os.path.basename(where.filename)}:{where.lineno})"
        say(f"recording has stopped and the job goes on, after {cause}")
        if self.on_failure is not None:
            guarded_cleanup(self.on_failure)(cause)


guard = Guard()


def skip_dynamo(function: F) -> F:
    """Keeps Dynamo from compiling this function's own frame. What it calls is compiled as usual."""
    if hasattr(_eval_frame, "set_code_exec_strategy"):
        action = _eval_frame._FrameAction
        strategy = _eval_frame._FrameExecStrategy(action.SKIP, action.DEFAULT)
        _eval_frame.set_code_exec_strategy(function.__code__, strategy)
    else:
        _eval_frame.skip_code(function.__code__)
    return function


def guarded(function: F) -> F:
    """The hook returns None if it fails, after any hook has failed, and while code is being compiled."""

    @functools.wraps(function)
    def entry(*args: Any, **kwargs: Any) -> Any:
        if compiling() or guard.disabled:
            return None
        dynamo = _set_eval_frame(None)
        try:
            return function(*args, **kwargs)
        except Exception as error:  # noqa: BLE001
            guard.fail(error)
            return None
        finally:
            _set_eval_frame(dynamo)

    return cast(F, skip_dynamo(entry))


GUARD_CODE = guarded(print).__code__


def inside_hook() -> bool:
    """Whether this thread is inside a hook. It walks the stack, so it is for rare callers."""
    return any(frame.f_code is GUARD_CODE for frame in calling_frames())


@contextlib.contextmanager
def tolerating(what: str) -> Iterator[None]:
    """Wraps code that relies on another library's internals. If they have moved, all else is still recorded."""
    try:
        yield
    except (AttributeError, ImportError, LookupError, TypeError, ValueError, RuntimeError, AssertionError) as error:
        if raising() or is_interruption(error):
            raise
        say_once(f"not recording {what}, as this version is not one that rankprof knows ({type(error).__name__})")


def guarded_cleanup(function: F) -> F:
    """Guards a function that must run even after a hook has failed."""

    @functools.wraps(function)
    def entry(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except Exception as error:  # noqa: BLE001
            guard.fail(error)
            return None

    return cast(F, entry)
