"""What the commands that read one run share."""

from __future__ import annotations

import contextlib
import gc
import sys
import time
from collections.abc import Iterable, Iterator

from rankprof.analysis.decoder import RecordError
from rankprof.analysis.folders import Progress, find_runs
from rankprof.analysis.run import Run
from rankprof.commands import BadInput
from rankprof.loading import only_run
from rankprof.text import say

_QUIET_S = 1.5


@contextlib.contextmanager
def long_work() -> Iterator[Progress]:
    """Shows progress on a terminal, once the work has turned out to be long."""
    shown_at, shown = time.monotonic() + _QUIET_S, False

    def progress(what: str, done: int, total: int) -> None:
        nonlocal shown_at, shown
        if time.monotonic() > shown_at and sys.stderr.isatty():
            shown_at, shown = time.monotonic() + 0.1, True
            print(f"\r\x1b[K{what}: {done:,} of {total:,}", end="", file=sys.stderr, flush=True)

    # A run is millions of objects that all stay alive, and Python would search them for cycles again and again.
    thresholds = gc.get_threshold()
    gc.set_threshold(200_000, 10, 1000)
    try:
        yield progress
    finally:
        gc.set_threshold(*thresholds)
        if shown:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)


def open_run(paths: Iterable[str], progress: Progress) -> Run:
    found = find_runs(paths, progress)
    try:
        run = only_run(found)
    except RecordError as error:
        raise BadInput(str(error)) from None
    warn([*found.errors, *run.damage])
    return run


def warn(problems: list[str]) -> None:
    for problem in problems[:5]:
        say(f"warning: {problem}")
    if len(problems) > 5:
        say(f"warning: and {len(problems) - 5} more of the like")


def show(lines: Iterable[str]) -> None:
    """Whatever the terminal's encoding."""
    encoding = sys.stdout.encoding or "utf-8"
    print("\n".join(lines).encode(encoding, "backslashreplace").decode(encoding))
