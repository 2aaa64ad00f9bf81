"""What the commands that read one run share."""

from __future__ import annotations

import contextlib
import gc
import os
import re
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from rankprof.analysis.decoder import RecordError
from rankprof.analysis.folders import Progress, Reader, find_runs
from rankprof.analysis.run import Run
from rankprof.commands import BadInput
from rankprof.files import replace
from rankprof.loading import only_run
from rankprof.schema import RECORD_PATTERN
from rankprof.text import say, say_once

_QUIET_S = 1.5
_MOST_WARNINGS = 5
_SIGNATURE_BYTES = 4096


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


def open_run(
    paths: Iterable[str], progress: Progress = lambda *_: None, reader: Reader | None = None, quiet: bool = False
) -> Run:
    found = find_runs(paths, progress, reader)
    try:
        run = only_run(found)
    except RecordError as error:
        raise BadInput(str(error)) from None
    problems = [] if quiet else [*found.errors, *run.damage]
    for problem in problems[:_MOST_WARNINGS]:
        say_once(f"warning: {problem}")
    if len(problems) > _MOST_WARNINGS:
        say_once(f"warning: and {len(problems) - _MOST_WARNINGS} more of the like")
    return run


def save(path: Path, chunks: Iterable[bytes], signature: re.Pattern[bytes]) -> None:
    """The file appears whole, by rename. It replaces only an empty file, or one that starts with the `signature`."""
    if Path(os.path.realpath(path)).match(RECORD_PATTERN):
        raise BadInput(f"{path} is named like a record, which is never overwritten; choose another name")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.exists() and not path.is_file():  # a pipe; or a folder, which gives the error
            with path.open("wb") as file:
                file.writelines(chunks)
        else:
            _check_replaceable(path, signature)
            replace(Path(os.path.realpath(path)), chunks)
    except OSError as error:
        raise BadInput(f"cannot write {path}: {error.strerror}") from None
    say(f"wrote {path}")


def _check_replaceable(path: Path, signature: re.Pattern[bytes]) -> None:
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        if (start := file.read(_SIGNATURE_BYTES)) and not signature.match(start):
            raise BadInput(f"{path} exists and this command did not write it, so it is kept; choose another name")


def show(lines: Iterable[str]) -> None:
    """Whatever the terminal's encoding."""
    encoding = sys.stdout.encoding or "utf-8"
    print("\n".join(lines).encode(encoding, "backslashreplace").decode(encoding))
