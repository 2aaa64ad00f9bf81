"""Shows the progress of long work on a terminal, and spreads it over a few processes."""

from __future__ import annotations

import contextlib
import gc
import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, Callable

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from rankprof.analysis.mapping import Item, Mapper, Result

_QUIET_S = 1.5
_WORTH_SPREADING_S, _WORTH_SPREADING_BYTES = 0.5, 30e6
_SAMPLE_S = 0.02  # of work, from which the rest is estimated
_MOST_PROCESSES = 4  # each holds a whole record
_CHUNKS_FOR_EACH = 16
_inherited: list[Any] = []  # a forked process finds its function and items here, so that only results are pickled


def progress_bar() -> Progress:
    """It starts no thread, so the process can fork while it shows."""
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn()
    on = Console(stderr=True)
    return Progress(*columns, console=on, auto_refresh=False, transient=True, disable=not sys.stderr.isatty())


@contextlib.contextmanager
def long_work() -> Iterator[Mapper]:
    bar, shown_at = progress_bar(), time.monotonic() + _QUIET_S
    task = bar.add_task("")

    def mapper(
        what: str, function: Callable[[Item], Result], items: Sequence[Item], size_bytes: int = 0
    ) -> Iterator[Result]:
        nonlocal shown_at
        for done, result in enumerate(_results(function, items, size_bytes), 1):
            if time.monotonic() > shown_at:
                shown_at = time.monotonic() + 0.1
                bar.start()
                bar.update(task, description=what, completed=done, total=len(items), refresh=True)
            yield result

    # A run is millions of objects that all stay alive, and Python would search them for cycles again and again.
    thresholds = gc.get_threshold()
    gc.set_threshold(200_000, 10, 1000)
    try:
        yield mapper
    finally:
        gc.set_threshold(*thresholds)
        if bar.live.is_started:
            bar.stop()


def _results(function: Callable[[Item], Result], items: Sequence[Item], size_bytes: int) -> Iterator[Result]:
    processes = min(_MOST_PROCESSES, len(os.sched_getaffinity(0))) if sys.platform == "linux" else 1
    taken_s = 0.0
    for done, item in enumerate(items):
        left = len(items) - done
        is_slow = taken_s > _SAMPLE_S and taken_s / done * left > _WORTH_SPREADING_S
        if min(processes, left) > 1 and (is_slow or size_bytes > _WORTH_SPREADING_BYTES):
            yield from _in_processes(function, items[done:], processes)
            return
        began_s = time.monotonic()
        result = function(item)
        taken_s += time.monotonic() - began_s
        yield result


def _in_processes(function: Callable[[Item], Result], items: Sequence[Item], processes: int) -> Iterator[Result]:
    _inherited[:] = function, items
    pool = ProcessPoolExecutor(
        processes, multiprocessing.get_context("fork"), signal.signal, (signal.SIGINT, signal.SIG_IGN)
    )
    try:
        yield from pool.map(_result_at, range(len(items)), chunksize=len(items) // (_CHUNKS_FOR_EACH * processes) + 1)
    finally:
        pool.shutdown(cancel_futures=True)
        _inherited.clear()


def _result_at(index: int) -> Any:
    function, items = _inherited
    return function(items[index])
