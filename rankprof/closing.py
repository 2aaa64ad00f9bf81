"""The end of a run. With no collective, one rank writes the exports and prints the summary."""

from __future__ import annotations

import os
import shlex
import time
from pathlib import Path
from typing import TYPE_CHECKING

from rankprof.hooks.guard import guarded_cleanup
from rankprof.schema import FINISHED, OUT_OF_MEMORY, RECORD_PATTERN
from rankprof.text import say

if TYPE_CHECKING:
    from rankprof.hooks.session import Session

CLAIM_WAIT_S = 1.0
# Reading this much takes a second at most, or little over. More would hold up the job's exit.
MAX_EXPORTED_BYTES = 4 << 20
MAX_EXPORTED_RANKS = 1024
_NEVER_TRAINED = (
    "nothing was recorded, because this script ran a model but never trained it. To profile inference, put each "
    'pass in `with rankprof.iteration("decode"):`, or loop over `rankprof.iterate(batches, "decode")`'
)


@guarded_cleanup
def close(session: Session, error: BaseException | None, automatic: bool, taken_over: bool) -> None:
    """Under the variable, a process that never trained leaves no record: it may be a launcher or a helper."""
    closed = session.close(error, keep_empty=not automatic)
    if closed is None:
        if session.idle and error is None and not taken_over and session.ran_a_model:
            say(_NEVER_TRAINED)
        return
    folder, rank, world_size, status = closed
    commands = (
        f"  for the files, run: rankprof export {shlex.quote(str(folder))}",
        f"  for the verdict, run: rankprof report {shlex.quote(str(folder))}",
    )
    if status == OUT_OF_MEMORY and (picture := session.loop.peaks.failure) is not None:
        from rankprof.exporters.memory_text import failed_request

        say(f"rank {rank} ran out of memory {failed_request(picture)}", *commands)
    elif status != FINISHED or world_size > MAX_EXPORTED_RANKS:
        if rank == 0:
            say(status.replace("_", " "), *commands)
    elif not _claim(folder, rank, world_size):
        if rank == 0 and not _claimed_soon(folder):
            say("other ranks have not closed their records in this folder. When they have ended:", *commands)
    elif sum(path.stat().st_size for path in folder.glob(RECORD_PATTERN)) > MAX_EXPORTED_BYTES:
        say("the record is too large to export inside the job", *commands)
    else:
        from rankprof.export import export_closed_run

        say(*export_closed_run(folder))


def _claim(folder: Path, rank: int, world_size: int) -> bool:
    """Says that this rank has closed. True for the one rank that finds all closed and is first to claim it."""
    closed = folder / ".closed"
    closed.mkdir(exist_ok=True)
    (closed / str(rank)).touch()
    if len(os.listdir(closed)) < world_size:
        return False
    try:
        (folder / ".claimed").touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def _claimed_soon(folder: Path) -> bool:
    deadline = time.monotonic() + CLAIM_WAIT_S
    while not (folder / ".claimed").exists():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.01)
    return True
