"""The calls that a script makes. They check their arguments and hand over to the running session."""

from __future__ import annotations

import os
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import TYPE_CHECKING, Any, Callable, Generic, NamedTuple, TypeVar, cast

from rankprof.job import lifecycle
from rankprof.job.lifecycle import state
from rankprof.job.profiles import Profile, Results
from rankprof.settings import (
    DEFAULT_DIR,
    Settings,
    check_amount,
    check_count,
    check_flag,
    check_meta,
    check_text,
    switch,
)

if TYPE_CHECKING:
    from rankprof.loading import LoadedRun

T = TypeVar("T")


class profile:
    """Records the block that it wraps, as a run in a new folder inside `dir`.

    After the block, the object that `with ... as run` gives has the same attributes as the result of `load`.

    Args:
        dir: The folder in which runs are kept.
        config: The label of the parallel layout, such as `dp2-tp1-pp1-cp2-noRC`.
        warmup: Iterations of each phase that are recorded but left out of timings.
        barrier: Synchronise the device and meet the other ranks before and after each iteration.
        meta: Facts to keep with the run. They head the timings file.
        ring: Observe ring attention.
        module_depth: How far below a watched model its modules are timed. 0 is the model alone.
        markers: Emit NVTX or MSTX ranges.

    A `RANKPROF_*` variable wins over its argument, and `RANKPROF=0` turns the profile off.
    """

    def __init__(
        self,
        dir: str | os.PathLike[str] | None = None,
        *,
        config: str | None = None,
        warmup: int = 2,
        barrier: bool = False,
        meta: Mapping[str, Any] | None = None,
        ring: bool = True,
        module_depth: int = 0,
        markers: bool = False,
    ) -> None:
        self._settings = Settings(
            dir=DEFAULT_DIR if dir is None else os.path.expanduser(check_text("dir", os.fspath(dir))),
            config=None if config is None else check_text("config", config),
            warmup=check_count("warmup", warmup),
            barrier=check_flag("barrier", barrier),
            ring=check_flag("ring", ring),
            module_depth=check_count("module_depth", module_depth),
            markers=check_flag("markers", markers),
            meta={} if meta is None else check_meta(meta),
        )
        self._profiles: list[Profile] = []

    def __enter__(self) -> Results:
        self._profiles.append(Profile(self._settings, automatic=False))
        lifecycle.start(self._profiles[-1])
        return Results(self._profiles[-1])

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        lifecycle.stop(self._profiles.pop(), error)


class iteration:
    """Marks one pass of a loop. Each phase has its own count, warm-up and timings."""

    __slots__ = ("_phase",)

    def __init__(self, phase: str = "train") -> None:
        self._phase = phase if type(phase) is str and phase else check_text("phase", phase)

    def __enter__(self) -> None:
        session = state.session or lifecycle.current()
        if session is not None:
            session.marked.begin(self, self._phase)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        session = state.session
        if session is not None:
            if error is not None:
                session.errors.saw(error)
            session.marked.end(self, kind is None)


class _Iterations(Generic[T]):
    """Can be looped over as often as its source can, or stepped with `next`.

    A loop takes up where `next` left off, and whatever follows that loop starts the source anew.
    """

    def __init__(self, source: Iterable[T], phase: str) -> None:
        self._source, self._phase = source, phase
        self._stepped: Iterator[T] | None = None  # the pass that `next` began
        self._taken_up: weakref.ref[Iterator[T]] | None = None  # the same pass, for as long as a loop holds it
        self._exhausted = False

    def __iter__(self) -> Iterator[T]:
        stepped = None if self._exhausted else self._stepped
        self._stepped, self._exhausted = None, False
        self._taken_up = None if stepped is None else weakref.ref(stepped)
        return stepped or lifecycle.each_iteration(self._source, self._phase)

    def __next__(self) -> T:
        items = self._stepped if self._taken_up is None else self._taken_up()
        if items is None:
            items = self._stepped = iter(self)
        try:
            return next(items)
        except BaseException:  # a generator that has raised gives nothing more
            self._exhausted = True
            raise


class _SizedIterations(_Iterations[T]):
    def __len__(self) -> int:
        return len(cast(Sized, self._source))


def iterate(iterable: Iterable[T], phase: str = "train") -> Iterable[T]:
    """Yields the items of `iterable`. Fetching an item and the loop's body for it are one iteration."""
    if not hasattr(iterable, "__iter__") and not hasattr(iterable, "__getitem__"):
        raise TypeError(f"iterate needs an iterable, not {type(iterable).__name__}")
    wrapper = _SizedIterations if isinstance(iterable, Sized) else _Iterations
    return wrapper(iterable, check_text("phase", phase))


def watch(model: T, name: str | None = None) -> T:
    """Times the forward, backward and recomputation of a module, and returns it.

    `name` stands for the model in the results. It defaults to the name of its class.
    """
    if not hasattr(model, "_modules") or not callable(model):
        raise TypeError(f"watch needs a torch.nn.Module, not {type(model).__name__}")
    lifecycle.watch(model, None if name is None else check_text("name", name))
    return model


def count(*, tokens: int | None = None, flops: float | None = None) -> None:
    """Adds to this rank's work in the current iteration. Give plain numbers: reading a tensor would synchronise."""
    tokens = None if tokens is None else check_count("tokens", check_amount("tokens", tokens))
    flops = None if flops is None else float(check_amount("flops", flops))
    session = state.session
    if session is not None:
        session.counter.add(tokens, flops)


def metrics() -> dict[str, float]:
    """This rank's figures for its latest iteration that the device has finished, for a tracker.

    It never waits. The dict is empty outside a profile, and lacks what was not measured.
    """
    return {} if state.live is None else state.live.metrics() or {}


class Timings(NamedTuple):
    slowest_ms: list[float]  # the slowest rank's time, for each repeat


def benchmark(
    function: Callable[[], object], phase: str = "benchmark", *, warmup: int = 10, repeat: int = 3
) -> Timings:
    """Times `function` between barriers, inside a profile or not. Every rank must call it."""
    if not callable(function):
        raise TypeError(f"benchmark needs a function to call, not {type(function).__name__}")
    phase, warmup = check_text("phase", phase), check_count("warmup", warmup)
    repeat = check_count("repeat", repeat, least=1)
    from rankprof.hooks.benchmark import measure

    slowest_ns = measure(function, phase, warmup, repeat, lifecycle.current(), announce=switch() is not False)
    return Timings([ns / 1e6 for ns in slowest_ns])


def load(path: str | os.PathLike[str], *more: str | os.PathLike[str]) -> LoadedRun:
    """Opens a run, without torch.

    `path` is a run's folder, or the folder that holds runs, which means its latest. If the nodes shared no disk,
    give each node's folder. Raises `ValueError` if nothing can be read, and warns about each file that cannot be
    read whole.
    """
    from rankprof.loading import load_one

    return load_one([path, *more])
