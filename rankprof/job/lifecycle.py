"""Which session is running in this process: one from `profile()`, one from `RANKPROF=1`, or none."""

from __future__ import annotations

import atexit
import functools
import importlib
import itertools
import os
import sys
import weakref
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, Callable, TypeVar

from rankprof.job.profiles import Cause, Profile
from rankprof.schema import DATA
from rankprof.settings import Settings, switch, with_variables
from rankprof.span_marker import span
from rankprof.text import say_once

if TYPE_CHECKING:
    from rankprof.hooks.session import Session
    from rankprof.hooks.training.module_calls import ModuleCallWrapper
    from rankprof.job.closing import Files
    from rankprof.job.live import LiveMetrics

T = TypeVar("T")


# A loop that trains very many small models, as in meta-learning, must not be flooded with runs.
_SHORT_RUN_NS, _MOST_SHORT_RUNS = 10 * 10**9, 100


class State:
    def __init__(self) -> None:
        self.session: Session | None = None
        self.profile: Profile | None = None  # these three belong to the session
        self.live: LiveMetrics | None = None
        self.files: Files | None = None
        self.wanted: bool | None = None  # whether the variable asks for a session; None until it is read
        # Models that were given to `watch` outside a `profile()`. Every later session watches them.
        self.models: list[tuple[weakref.ref[Any], str | None]] = []


state = State()


def current() -> Session | None:
    """The running session. Under `RANKPROF=1`, one is started if there is none."""
    if state.session is None and state.wanted is not False:
        state.wanted = bool(switch()) and _open(Profile(Settings(), automatic=True)) is not None
    return state.session


def torch_imported() -> None:
    # It may be our own import that brought torch in.
    if not any(name.startswith("rankprof.hooks.") for name in list(sys.modules)):
        current()


def start(profile: Profile) -> None:
    if switch() is False:
        return
    if state.profile is not None and not state.profile.automatic:
        say_once("ignoring a profile() inside another; the outer one goes on")
        return
    stop(state.profile, None, Cause.TAKEN_OVER)
    _open(profile)


def _open(profile: Profile) -> Session | None:
    try:
        from rankprof.hooks.core.upstream import ANYTHING, losses

        importlib.import_module("torch")
        for cause in losses(ANYTHING).values():
            say_once(f"not recording anything, as {cause}")
            return None
        from rankprof.hooks.session import open_session
        from rankprof.job.closing import Files
        from rankprof.job.live import LiveMetrics
    except Exception as error:  # noqa: BLE001
        say_once(f"not profiling, as rankprof cannot load beside this PyTorch: {type(error).__name__}: {error}")
        return None
    settings = with_variables(profile.settings)
    settings = settings._replace(dir=str(profile.root or settings.dir))
    session = state.session = open_session(settings, span, profile.automatic)
    if session is not None:
        profile.root = session.recorder.root
        state.profile, state.live, state.files = profile, LiveMetrics(session), Files(session)
        profile.is_running, session.recorder.sequel = True, profile.runs_begun
        profile.runs_begun += 1
        for reference, name in (*state.models, *profile.watched):
            if (model := reference()) is not None:
                session.modules.watching.watch(model, name)
        session.modules.on_new_run = _begin_new_run
        _stop_on_exit()
        _follow_ray_train(session)
        for actions in (session.recorder.on_open, session.detection.inference.on_first_call):
            actions += _stop_on_exit, _follow_notebook
    return session


def stop(profile: Profile | None, error: BaseException | None, cause: Cause = Cause.END_OF_BLOCK) -> None:
    live, files = state.live, state.files
    if profile is None or profile is not state.profile or live is None or files is None:
        return
    state.session = state.profile = state.live = state.files = None
    profile.is_running = False
    if (closed := files.close(error, profile.automatic, cause)) is not None:
        profile.ended.append((closed.folder, closed.world_size))
    live.close()


def _begin_new_run() -> ModuleCallWrapper | None:
    """Ends the run, and moves the iterations that the script has just begun to the next."""
    session, profile = state.session, state.profile
    if session is None or profile is None:
        return None
    profile.short_runs_in_a_row = profile.short_runs_in_a_row + 1 if session.recorder.now_ns() < _SHORT_RUN_NS else 0
    if profile.short_runs_in_a_row > _MOST_SHORT_RUNS:
        session.modules.on_new_run = lambda: None
        session.recorder.note_unmeasured(f"after {_MOST_SHORT_RUNS} short runs, this one holds all further models")
        return None
    begun = [(each.owner, each.phase.name) for each in session.tracker.open if not each.detected]
    for owner, _ in reversed(begun):
        session.marked.cancel(owner)
    stop(profile, None, Cause.NEW_RUN)
    if (session := _open(profile)) is None:
        return None
    for owner, phase in begun:
        session.marked.begin(owner, phase)
    return session.modules.calls


def _follow_notebook() -> None:
    """A notebook's process lives on after training, so there a run ends with its cell."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    if shell is not None and _end_cell not in shell.events.callbacks["post_run_cell"]:
        shell.events.register("post_run_cell", _end_cell)


def _end_cell(result: Any) -> None:
    session, profile = state.session, state.profile
    if (
        session is not None
        and profile is not None
        and profile.automatic
        and (not session.idle or session.tracker.ended > 1)
    ):
        stop(profile, getattr(result, "error_in_exec", None))
        current()


def _follow_ray_train(session: Session) -> None:
    """Ray Train catches the error of a worker's function, and later kills the worker. So a run ends with that call."""
    from rankprof.hooks.core.patches import wrap_call
    from rankprof.hooks.core.upstream import loaded

    def ended(begun: object, error: BaseException | None, result: object) -> None:
        if state.profile is not None and state.profile.automatic:
            stop(state.profile, error)

    def make(original: Callable[..., Any]) -> Callable[..., Any]:
        def run(runner: Any, target: Any, *args: Any, **kwargs: Any) -> Any:
            return original(runner, functools.wraps(target)(wrap_call(lambda: True, ended)(target)), *args, **kwargs)

        return run

    module = "ray.train.v2._internal.execution.worker_group.thread_runner"
    session.patches.wrap(loaded(module, "ThreadRunner"), "run", make)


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
    stop(state.profile, error, Cause.EXIT)


def _forget_in_child() -> None:
    """A forked child has the session's objects without its threads, and must not write its record."""
    if state.session is None or state.profile is None:
        return
    if state.profile.automatic and state.session.idle:
        state.session.start_again_in_child()
    else:
        state.session.disown()
        state.session, state.profile, state.live, state.files, state.wanted = None, None, None, None, False


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)


def watch(model: Any, name: str | None) -> None:
    session = current()
    watched = state.models if state.profile is None or state.profile.automatic else state.profile.watched
    watched[:] = [pair for pair in watched if pair[0]() is not None and pair[0]() is not model]
    watched.append((weakref.ref(model), name))
    if session is not None:
        session.modules.watching.watch(model, name)


def each_iteration(source: Iterable[T], phase: str) -> Iterator[T]:
    """The session is looked up for each item, since a new run may begin inside the loop."""
    owner, items = object(), None
    fetched: list[
        T
    ] = []  # an item is handed over with no reference left here, so it is freed as it would be without us
    if (session := current()) is not None:
        session.marked.begin(owner, phase)
        session.tracker.note_new_pass()
    try:
        while True:
            loading = None if isinstance(source, (range, itertools.count)) else state.session
            if loading is not None:
                loading.parts.enter(owner, DATA)
            try:
                items = iter(source) if items is None else items
                fetched.append(next(items))
            except StopIteration:
                if loading is not None:
                    loading.detection.batches.ended_directly()
                break
            finally:
                if loading is not None:
                    loading.parts.leave(owner)
            if loading is not None:
                loading.counter.saw_item(fetched)
            yield fetched.pop()
            if state.session is not None:
                state.session.marked.advance(owner)
        if state.session is not None:
            state.session.marked.cancel(owner)
    finally:
        if state.session is not None:
            state.session.marked.leave(owner)
