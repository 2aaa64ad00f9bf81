"""A run's files. At its end, with no collective, one process writes them for the last time and prints the summary."""

from __future__ import annotations

import contextlib
import os
import shlex
import shutil
import time
from pathlib import Path
from typing import TYPE_CHECKING, Callable

from rankprof.analysis.report import Report
from rankprof.analysis.runs.label import size_contradiction
from rankprof.analysis.wording import failed_request
from rankprof.exporters.files import peak_memory, timings
from rankprof.exporters.summary import summary
from rankprof.hooks.core.guard import guarded_cleanup
from rankprof.hooks.monitors.exits import write_status_at_exit
from rankprof.job.digests import DigestWriter, launcher_mark
from rankprof.job.exports import FAILURES, GiveUp, Refresher, report_in, write
from rankprof.job.profiles import Cause
from rankprof.schema import (
    CLOSED_FOLDER,
    DIGEST_FOLDER,
    FINISHED,
    HUNG,
    OUT_OF_MEMORY,
    RECORD_PATTERN,
    RUNNING,
    record_name,
)
from rankprof.text import say

if TYPE_CHECKING:
    from rankprof.hooks.session import Closed, Session

_CLAIM_WAIT_S = 1.0
_EXPORT_LIMIT_S = 3.5
_MOST_NOTES = 8
_CLAIMED = ".claimed"
_BEHIND = "the files could not be brought up to date inside the job, so they may lack its last iterations"
_NEVER_TRAINED = (
    "nothing was recorded, because this script never trained a model or called one twice. To time other work, put "
    'each pass in `with rankprof.iteration("decode"):`, or loop over `rankprof.iterate(batches, "decode")`'
)


class Files:
    """Sees to a session's digest and exports, from its record's opening to its end."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._refresher: Refresher | None = None
        captures = session.captures
        session.recorder.make_digest = lambda folder, header: DigestWriter(folder, header, lambda: captures.disturbed)
        session.recorder.on_open.append(self._opened)

    def _opened(self) -> None:
        recorder = self._session.recorder
        header, writer, config = recorder.header, recorder.writer, recorder.settings.config
        if header is not None and writer is not None and header.rank == 0 and not self._session.tracker.closed:
            self._refresher = Refresher(lambda: writer.folder)
            if config is not None and (how := size_contradiction(config, header.world_size)):
                say(f"the label {config} contradicts the job: {how}")

    @guarded_cleanup
    def close(self, error: BaseException | None, automatic: bool, cause: Cause) -> Closed | None:
        """Under the variable, a process that never ran a model leaves no record: it may be a launcher or a helper."""
        session = self._session
        try:
            closed = session.close(error, keep_empty=not automatic, superseded=cause is Cause.NEW_RUN)
        finally:
            if self._refresher is not None:
                self._refresher.stop()
        if closed is not None:
            if closed.status == OUT_OF_MEMORY:
                (closed.folder / peak_memory.NAME).unlink(missing_ok=True)  # from before it ran out
                if (snapshot := session.peaks.failure) is not None:
                    say(f"rank {closed.rank} ran out of memory {failed_request(snapshot)}")
            awaits_status = cause is Cause.EXIT and closed.status == FINISHED
            _after_closing(closed, "ended by SystemExit" if awaits_status and session.exits.status_is_unknown else None)
            if awaits_status:
                write_status_at_exit(closed.folder / CLOSED_FOLDER / str(closed.rank))
        elif session.idle and cause is not Cause.TAKEN_OVER:
            if error is None and session.ran_a_model:
                say(_NEVER_TRAINED)
            _finish_for_ranks(session.recorder.root)
        return closed


def _after_closing(closed: Closed, shown_status: str | None) -> None:
    folder, rank, world_size, status = closed
    (folder / CLOSED_FOLDER).mkdir(exist_ok=True)
    (folder / CLOSED_FOLDER / str(rank)).touch()
    count = len(os.listdir(folder / CLOSED_FOLDER))
    if count >= world_size:
        if _claim(folder / _CLAIMED):
            _finish(folder, shown_status)
    elif count >= _records_in(folder):
        # The other ranks are on nodes that do not share this folder, unless they are only late to open their records.
        if not _soon(lambda: _records_in(folder) > count) and _claim(folder / f"{_CLAIMED}-{count}"):
            _finish(folder, shown_status)
    elif rank == 0 and not (status == FINISHED and _soon(lambda: _is_claimed(folder))):
        _export(folder, unless=lambda: _is_claimed(folder))
        if not _is_claimed(folder):
            state = "other ranks have yet to end" if status == FINISHED else status.replace("_", " ")
            say(f"{state}. The files so far are in {folder}", *_commands(folder))


def _finish_for_ranks(root: Path) -> None:
    """For a launcher, which outlives ranks that a signal ended. With a shared folder, rank 0's does it alone."""
    for mark in root.glob(f"*/{DIGEST_FOLDER}/{launcher_mark(os.getpid())}*"):
        folder = mark.parents[1]
        leads = mark.name.endswith("-0") or not (folder / record_name(0)).exists()
        if leads and not _is_claimed(folder) and _claim(folder / f"{_CLAIMED}-launcher"):  # a rank may yet claim too
            _finish(folder)


def _records_in(folder: Path) -> int:
    return sum(1 for _ in folder.glob(RECORD_PATTERN))


def _claim(path: Path) -> bool:
    try:
        path.touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def _is_claimed(folder: Path) -> bool:
    return any(folder.glob(f"{_CLAIMED}*"))


def _soon(condition: Callable[[], bool]) -> bool:
    deadline = time.monotonic() + _CLAIM_WAIT_S
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True


def _export(folder: Path, unless: Callable[[], bool] = bool) -> tuple[Report | None, bool]:
    """Also says whether all files were written. It stops if a digest is lacking, the disk fails, or time runs out."""
    deadline, report = time.monotonic() + _EXPORT_LIMIT_S, None

    def pause() -> None:
        if time.monotonic() > deadline or unless():
            raise GiveUp

    with contextlib.suppress(*FAILURES):
        if (report := report_in(folder, pause)) is not None:
            write(report, folder, pause)
            return report, True
    return report, False


def _finish(folder: Path, shown_status: str | None = None) -> None:
    report, written = _export(folder)
    if report is None:
        say(_BEHIND, *_commands(folder))
        return
    said = [*report.notes, *timings.notes(report)]
    if len(said) > _MOST_NOTES:
        said[_MOST_NOTES:] = ["rankprof export gives more notes"]
    advice = _commands(folder)[1:] if written else [f"  {_BEHIND}", *_commands(folder)]
    if report.missing_ranks:
        advice = [
            "  if the nodes share no disk, copy this folder from each of them, and join the copies with:",
            f"  rankprof export node0/{folder.name} node1/{folder.name} ... -o joined",
        ]
    say(
        *summary(report, shown_status if report.status == FINISHED else None),
        *(f"  note: {note}" for note in said),
        f"  files: {folder}",
        *advice,
    )
    if written and not report.missing_ranks and report.status not in (RUNNING, HUNG):
        shutil.rmtree(folder / DIGEST_FOLDER, ignore_errors=True)


def _commands(folder: Path) -> list[str]:
    return [
        f"  for the files, run: rankprof export {shlex.quote(str(folder))}",
        f"  for the verdict, run: rankprof report {shlex.quote(str(folder))}",
    ]
