"""Makes a rank's file, and never touches one that is there."""

from __future__ import annotations

import contextlib
import itertools
import os
import tempfile
from pathlib import Path

from rankprof.schema import LATEST_LINK, record_name


def check_writable(root: Path) -> None:
    root.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=root).close()


def create_record(root: Path, run_id: str, rank: int) -> tuple[Path, int]:
    """Returns the run's folder, whose name is the run's id, and the open file.

    An id that was derived without a store can repeat. Each rank then moves on to the same next one.
    """
    for attempt in itertools.count(1):
        folder = root / (run_id if attempt == 1 else f"{run_id}.{attempt}")
        folder.mkdir(parents=True, exist_ok=True)
        try:
            file = os.open(folder / record_name(rank), os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o666)
        except FileExistsError:
            continue
        _link_latest(folder, rank)
        return folder, file
    raise AssertionError("unreachable")


def _link_latest(folder: Path, rank: int) -> None:
    link, staged = folder.parent / LATEST_LINK, folder / f".link-{rank}"
    # Some file systems have no links. Readers then go by the runs' start times.
    with contextlib.suppress(OSError):
        if os.readlink(link) != folder.name if link.is_symlink() else not link.exists():
            staged.symlink_to(folder.name)
            staged.replace(link)
