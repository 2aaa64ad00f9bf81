"""Makes a rank's file, and never touches one that is there."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

from rankprof.schema import LATEST_LINK, RECORD_PATTERN, latest_link, record_name

_RUN_ID = re.compile(r"(\d{8}-\d{6}-[0-9a-f]{8}|(job|launch)-[0-9a-f]{12})(\.\d+)?")


def check_writable(root: Path) -> None:
    root.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=root).close()


def _names(run_id: str) -> Iterator[str]:
    """An id that was derived without a store can repeat. Each rank then moves on to the same next one."""
    yield run_id
    yield from (f"{run_id}.{attempt}" for attempt in itertools.count(2))


def name_for_launch(root: Path, launch_id: str, rank: int, since_s: float) -> str:
    """Passes over the folders of earlier launches: those that have this rank's record, or no change since that time."""

    def is_taken(folder: Path) -> bool:
        try:
            return folder.stat().st_mtime < since_s or (folder / record_name(rank)).exists()
        except OSError:
            return False

    return next(name for name in _names(launch_id) if not is_taken(root / name))


def create_record(root: Path, run_id: str, rank: int) -> tuple[Path, int]:
    """Returns the run's folder, whose name is the run's id, and the open file."""
    for folder in map(root.joinpath, _names(run_id)):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            file = os.open(folder / record_name(rank), os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o666)
        except FileExistsError:
            continue
        link_latest(folder, rank)
        return folder, file
    raise AssertionError("unreachable")


def link_latest(folder: Path, rank: int) -> None:
    link, staged = latest_link(folder.parent), folder / f".link-{rank}"
    # Some file systems have no links. Readers then go by the runs' start times.
    with contextlib.suppress(OSError):
        if not os.path.lexists(link) or (_is_our_link(link) and os.readlink(link) != folder.name):
            staged.symlink_to(folder.name)
            staged.replace(link)
        if link.name != LATEST_LINK and _is_our_link(link.with_name(LATEST_LINK)):
            link.with_name(LATEST_LINK).unlink()  # it would lead to an older run, and stand in the job's way


def _is_our_link(link: Path) -> bool:
    """Whether it leads to a run beside it, or did until that run was deleted."""
    if not link.is_symlink() or os.sep in (target := os.readlink(link)):
        return False
    return any(link.glob(RECORD_PATTERN)) or _RUN_ID.fullmatch(target) is not None
