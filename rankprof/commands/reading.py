"""What the commands that read one run share."""

from __future__ import annotations

import contextlib
import os
import re
import sys
from collections.abc import Iterable
from pathlib import Path

from rankprof.analysis.jobs.roles import runs_of_job
from rankprof.analysis.jobs.whole_job import main_run
from rankprof.analysis.mapping import Mapper, one_by_one
from rankprof.analysis.readers.decoder import RecordError
from rankprof.analysis.runs.folders import Follower, find_runs
from rankprof.analysis.runs.run import Run
from rankprof.commands import BadInput
from rankprof.files import replace
from rankprof.loading import only_run
from rankprof.schema import RECORD_PATTERN
from rankprof.settings import peak_tflops
from rankprof.text import say, say_once

_MOST_WARNINGS = 5
_SIGNATURE_BYTES = 4096


def open_run(
    paths: Iterable[str], mapper: Mapper = one_by_one, follower: Follower | None = None, quiet: bool = False
) -> Run:
    found = find_runs(paths, mapper, follower)
    try:
        run = only_run(found)
    except RecordError as error:
        raise BadInput(str(error)) from None
    run.peak_tflops = peak_tflops()
    problems = [] if quiet else [*found.errors, *run.damage]
    for problem in problems[:_MOST_WARNINGS]:
        say_once(f"warning: {problem}")
    if len(problems) > _MOST_WARNINGS:
        say_once(f"warning: and {len(problems) - _MOST_WARNINGS} more of the like")
    return run


def open_job(paths: list[str], mapper: Mapper) -> list[Run]:
    """A run, and then those of its job's other roles. A folder of runs stands for the one among them that trains."""
    runs = runs_of_job(open_run(paths, mapper), mapper)
    given = Path(os.path.expanduser(paths[0]))
    first = main_run(runs) if given.is_dir() and not any(given.glob(RECORD_PATTERN)) else runs[0]
    first.peak_tflops = peak_tflops()
    return runs if first is runs[0] else runs_of_job(first, mapper)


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
