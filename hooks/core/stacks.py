"""The job's Python stacks. As text they have the outermost frame first, and none of our own."""

from __future__ import annotations

import functools
import gc
import inspect
import itertools
import os
import sys
import threading
import traceback
import weakref
from collections.abc import Iterable, Iterator
from operator import add, attrgetter, methodcaller
from types import CodeType, FrameType, TracebackType
from typing import Any, Callable

from rankprof.schema import MAX_STACK_FRAMES

HOOKS_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
FRAME_FIELDS = "f_code", "f_lineno", "f_lasti", "module"  # the last is the `__name__` in its globals
_place_of, _globals_of = attrgetter(*FRAME_FIELDS[:-1]), attrgetter("f_globals")
# In these versions, a collection that starts inside `sys._current_frames` can deadlock the interpreter.
_COLLECTION_CAN_DEADLOCK = (3, 11) <= sys.version_info < (3, 11, 10)
_qualified_names: dict[CodeType, str] = {}


def frame_text(file: str, line: int | None, function: str) -> str:
    return f"{file[-200:]}:{line} in {function[:100]}"


def is_our_module(name: str) -> bool:
    """The demo is a job like any other."""
    return name.startswith("rankprof.") and not name.startswith("rankprof.demo")


def is_ours(frame_globals: dict[str, Any]) -> bool:
    return is_our_module(str(frame_globals.get("__name__")))


def _lines(frames: Iterable[tuple[FrameType, int]]) -> tuple[str, ...]:
    lines = [
        frame_text(frame.f_code.co_filename, line, frame.f_code.co_name)
        for frame, line in frames
        if not is_ours(frame.f_globals)
    ]
    return tuple(lines[-MAX_STACK_FRAMES:])


def calling_frames() -> Iterator[FrameType]:
    """The calling thread's frames, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def shared_depth(first: Iterable[tuple[CodeType, int]], second: Iterable[tuple[CodeType, int]]) -> int:
    """How many functions two stacks have in common. Each frame is a code and a place in it, outermost first."""
    depth = 0
    for (code, place), (other_code, other_place) in zip(first, second):
        depth += code is other_code
        if code is not other_code or place != other_place:
            break
    return depth


class _FrameTag:
    """It is stored as a frame's trace function, so it is freed with the frame. Only a debugger would call it."""

    def __call__(self, *args: object) -> None:
        pass


def on_return(frame: FrameType, action: Callable[[object], None]) -> weakref.ref[object] | None:
    """Runs `action` when the frame's call returns, if the result is still held then. None if a tracer has the frame.

    Holding the frame itself would keep the job's tensors alive.
    """
    if frame.f_trace is None:
        frame.f_trace = _FrameTag()
    return weakref.ref(frame.f_trace, action) if isinstance(frame.f_trace, _FrameTag) else None


def hide_our_frames(error: BaseException, most: int) -> None:
    """Takes our wrappers out of the newest entries of a traceback. Before Python 3.11, the outermost may come back."""
    entries: list[TracebackType] = []
    entry = error.__traceback__
    while entry is not None and len(entries) < most:
        entries += [entry] * (not str(entry.tb_frame.f_globals.get("__name__")).startswith("rankprof.hooks."))
        entry = entry.tb_next
    for kept, following in zip(entries, [*entries[1:], entry]):
        kept.tb_next = following
    error.__traceback__ = entries[0] if entries else None


def is_interruption(error: BaseException) -> bool:
    """Whether a signal handler raised it, wherever the thread was. A handler is given the frame that it interrupts."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    values = (each for frame in frames if not is_ours(frame.f_globals) for each in frame.f_locals.values())
    given = {id(each) for value in values for each in (value if type(value) is tuple else [value])}
    return not isinstance(error, Exception) or not given.isdisjoint(map(id, frames))


def stack_of_error(error: BaseException) -> tuple[str, ...]:
    return _lines(traceback.walk_tb(error.__traceback__))


def calling_stack() -> tuple[str, ...]:
    return _lines((frame, frame.f_lineno) for frame in reversed(list(calling_frames())))


def _in_one_step(items: Iterator[Any]) -> tuple[Any, ...]:
    """Runs a chain of iterators that are written in C, so that no other thread runs meanwhile."""
    if not (_COLLECTION_CAN_DEADLOCK and gc.isenabled()):
        return tuple(items)
    gc.disable()
    try:
        return tuple(items)
    finally:
        gc.enable()


def threads_in_python() -> tuple[int, ...]:
    return _in_one_step(itertools.chain.from_iterable(itertools.starmap(sys._current_frames, [()])))


def innermost_codes() -> dict[int, tuple[CodeType, CodeType | None]]:
    """By thread: the code of its innermost frame, and of that frame's caller."""

    def read(method: Any) -> Iterator[Any]:
        return itertools.chain.from_iterable(map(method, itertools.starmap(sys._current_frames, [()])))

    callers = map(
        getattr, map(attrgetter("f_back"), read(dict.values)), itertools.repeat("f_code"), itertools.repeat(None)
    )
    codes = itertools.zip_longest(map(attrgetter("f_code"), read(dict.values)), callers)
    # A collection can let a thread begin or end between the three readings.
    return {thread: pair for thread, pair in _in_one_step(itertools.zip_longest(read(dict.keys), codes)) if pair}


def _frames_when_asked(ident: int | None) -> Iterator[FrameType]:
    innermost = map(methodcaller("get", ident), itertools.starmap(sys._current_frames, [()]))
    return itertools.takewhile(
        bool, itertools.accumulate(itertools.chain(innermost, itertools.repeat("f_back")), getattr)
    )


def frame_reader(ident: int | None) -> Callable[[], tuple[Any, ...]]:
    """Prepares one call of `frames_of_thread`, so that the call itself takes less time."""
    places = map(_place_of, _frames_when_asked(ident))
    modules = map(str, map(methodcaller("get", "__name__"), map(_globals_of, _frames_when_asked(ident))))
    # Both walks must run to their ends, or one would still hold a frame.
    fields = itertools.chain.from_iterable(itertools.starmap(add, itertools.zip_longest(places, zip(modules))))
    return functools.partial(_in_one_step, fields)


def frames_of_thread(ident: int | None) -> tuple[Any, ...]:
    """The `FRAME_FIELDS` of each of a thread's frames, in one flat tuple, innermost first.

    The thread does not run while we hold any of its frames or their globals. Either could keep its tensors alive.
    """
    return frame_reader(ident)()


def innermost_frame_of(ident: int | None) -> tuple[CodeType, int, int, dict[str, Any]] | None:
    """Its code, line, offset and globals, if the thread is in Python."""
    fields = map(attrgetter(*FRAME_FIELDS[:-1], "f_globals"), _frames_when_asked(ident))
    return next(iter(_in_one_step(fields)), None)


def threads_of_autograd() -> list[int]:
    """On an accelerator backward runs on a thread that Python did not start. These are such threads in Python now."""
    started = {thread.ident for thread in threading.enumerate() if type(thread).__name__ != "_DummyThread"}
    return [ident for ident in threads_in_python() if ident not in started]


def stack_of_thread(ident: int | None) -> tuple[str, ...]:
    """The frames of a backward's thread follow."""
    threads = [*(each for each in threads_of_autograd() if each != ident), ident]
    fields = iter([field for thread in threads for field in frames_of_thread(thread)])
    frames = zip(*[fields] * len(FRAME_FIELDS))
    lines = [
        frame_text(code.co_filename, line, code.co_name)
        for code, line, _, module in frames
        if not is_our_module(module)
    ]
    return tuple(reversed(lines[:MAX_STACK_FRAMES]))


def qualified_name(frame: FrameType) -> str:
    """A method's name has its class. Before Python 3.11 code does not know that, so we search its module's classes."""
    code = frame.f_code
    if sys.version_info >= (3, 11):
        return code.co_qualname
    if code not in _qualified_names:
        classes = (each for each in list(frame.f_globals.values()) if issubclass(type(each), type))
        methods = (inspect.unwrap(each) for kind in classes if inspect.isfunction(each := vars(kind).get(code.co_name)))
        names = (each.__qualname__ for each in methods if getattr(each, "__code__", None) is code)
        _qualified_names[code] = next(names, code.co_name)
    return _qualified_names[code]
