"""Which session is running in this process: one from `profile()`, one from `RANKPROF=1`, or none."""

from __future__ import annotations

import atexit
import importlib
import itertools
import os
import sys
import weakref
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

from rankprof.schema import DATA
from rankprof.settings import Settings, switch, with_variables
from rankprof.span_marker import span
from rankprof.text import say_once

if TYPE_CHECKING:
    from rankprof.job.closing import Files
    from rankprof.hooks.session import Session
    from rankprof.job.live import LiveMetrics

T = TypeVar("T")


class State:
    def __init__(self) -> None:
        self.session: Session | None = None
        self.live: LiveMetrics | None = None  # these two are the session's
        self.files: Files | None = None
        self.automatic = False  # the session came from the variable
        self.wanted: bool | None = None  # whether the variable asks for a session; None until it is read
        # Models that were given to `watch` outside a `profile()`. Every later session watches them.
        self.models: list[tuple[weakref.ref[Any], str | None]] = []


state = State()


def current() -> Session | None:
    """The running session. Under `RANKPROF=1`, one is started if there is none."""
    if state.session is None and state.wanted is not False:
        state.wanted = bool(switch()) and _open(Settings(), automatic=True) is not None
    return state.session


def torch_imported() -> None:
    # It may be our own import that brought torch in.
    if not any(name.startswith("rankprof.hooks.") for name in list(sys.modules)):
        current()


def start(settings: Settings) -> Session | None:
    if switch() is False:
        return None
    if state.session is not None and not state.automatic:
        say_once("ignoring a profile() inside another; the outer one goes on")
        return None
    stop(state.session, None, taken_over=True)
    return _open(settings, automatic=False)


def _open(settings: Settings, automatic: bool) -> Session | None:
    try:
        from rankprof.hooks.core.upstream import ANYTHING, losses

        importlib.import_module("torch")
        for cause in losses(ANYTHING).values():
            say_once(f"not recording anything, as {cause}")
            return None
        from rankprof.job.closing import Files
        from rankprof.hooks.session import open_session
        from rankprof.job.live import LiveMetrics
    except Exception as error:  # noqa: BLE001
        say_once(f"not profiling, as rankprof cannot load beside this PyTorch: {type(error).__name__}: {error}")
        return None
    session = state.session = open_session(with_variables(settings), span, automatic)
    state.automatic = automatic
    if session is not None:
        state.live, state.files = LiveMetrics(session), Files(session)
        for reference, name in state.models:
            if (model := reference()) is not None:
                session.modules.watch(model, name)
        _stop_on_exit()
        session.recorder.on_open.append(_stop_on_exit)
    return session


def stop(session: Session | None, error: BaseException | None, taken_over: bool = False) -> None:
    if session is None or session is not state.session:
        return
    live, files, state.session, state.live, state.files = state.live, state.files, None, None, None
    if files is not None:
        files.close(error, state.automatic, taken_over)
    if live is not None:
        live.close()


def _stop_on_exit() -> None:
    # Handlers run last in, first out. This one must run before those that take the devices down.
    atexit.unregister(_stop_at_exit)
    atexit.register(_stop_at_exit)
    # A process that `multiprocessing` started may leave without running them.
    multiprocessing = sys.modules.get("multiprocessing.util")
    if multiprocessing is not None and multiprocessing.process.parent_process() is not None:
        multiprocessing.Finalize(None, _stop_at_exit, exitpriority=100)


def _stop_at_exit() -> None:
    # The interpreter leaves an uncaught exception in `last_value`. In a `multiprocessing` child it is still in flight.
    error = sys.exc_info()[1] or (None if hasattr(sys, "ps1") else getattr(sys, "last_value", None))
    while isinstance(error, SystemExit) and error.code and error.__context__ is not None:
        error = error.__context__
    if error is None and state.session is not None:
        error = state.session.exits.pending()
    stop(state.session, error)


def _forget_in_child() -> None:
    """A forked child has the session's objects without its threads, and must not write its record."""
    if state.session is not None and not (state.automatic and state.session.idle):
        state.session.disown()
        state.session, state.live, state.files, state.wanted = None, None, None, False


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)


def watch(model: Any, name: str | None) -> None:
    session = current()
    if session is None or state.automatic:
        state.models = [pair for pair in state.models if pair[0]() is not None and pair[0]() is not model]
        state.models.append((weakref.ref(model), name))
    if session is not None:
        session.modules.watch(model, name)


def each_iteration(source: Iterable[T], phase: str) -> Iterator[T]:
    session = current()
    if session is None:
        yield from itertools.chain(source)  # without `chain`, leaving the loop early would close a generator
        return
    owner, loop = object(), session.loop
    try:
        loop.begin(owner, phase)
        # The item is handed over without a reference left here, so it is freed when it would be without us.
        items, fetched = None, []
        while True:
            session.parts.enter(owner, DATA)
            try:
                items = iter(source) if items is None else items
                fetched.append(next(items))
            except StopIteration:
                break
            finally:
                session.parts.leave(owner)
            yield fetched.pop()
            session.express.advance(owner)
        loop.cancel(owner)
    finally:
        loop.leave(owner)
