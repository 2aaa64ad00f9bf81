"""Lets a rank that SIGTERM ends be told from one that was killed, and shows where it was.

A handler in Python would run only once the main thread came back from a collective, so a stuck job would stop dying.
`faulthandler`'s runs at once. It writes the stack, and then raises the signal again with the default action.
"""

from __future__ import annotations

import contextlib
import faulthandler
import os
import re
import signal
import weakref
from collections.abc import Iterator
from pathlib import Path

from rankprof.schema import SIGTERM_SUFFIX


def _has_default_action() -> bool:
    """Only the kernel knows of handlers that were set outside Python."""
    try:
        status = Path("/proc/self/status").read_text(errors="replace")
    except OSError:
        return False
    masks = re.findall(r"^Sig(?:Ign|Cgt):\s*(\w+)", status, re.MULTILINE)
    # The first process of a container ignores a signal that has no handler.
    return os.getpid() != 1 and bool(masks) and not any(int(mask, 16) >> (signal.SIGTERM - 1) & 1 for mask in masks)


class _Target:
    """It lives for as long as `faulthandler` holds it, so its end shows that the job has registered its own."""

    def __init__(self) -> None:
        self._number = os.open(os.devnull, os.O_WRONLY)
        weakref.finalize(self, os.close, self._number).atexit = False

    def fileno(self) -> int:
        return self._number


class SigtermNote:
    def __init__(self) -> None:
        self._registered: weakref.ref[_Target] | None = None
        self._record: Path | None = None  # the rank's own, once it has opened

    def _target(self) -> _Target | None:
        return None if self._registered is None else self._registered()

    def start(self) -> None:
        """A job that has a handler of its own is left alone, and one that sets a handler later replaces ours."""
        if _has_default_action():
            faulthandler.unregister(signal.SIGTERM)  # one that the job replaced and then dropped
            target = _Target()
            faulthandler.register(signal.SIGTERM, target, all_threads=False, chain=True)
            self._registered = weakref.ref(target)

    @contextlib.contextmanager
    def kept_beside(self, record: Path) -> Iterator[None]:
        """Opens the stack's file beside the record. It runs on the writer's thread, so the job does not wait."""
        self._record = record
        self._open_beside(record)
        yield
        record.with_suffix(SIGTERM_SUFFIX).unlink(missing_ok=True)

    def keep_while_starting(self, short_record: Path) -> None:
        """The rank's own record may open meanwhile on another thread, and that one must get the stack."""
        self.start()
        self._open_beside(short_record)
        if self._record is not None:
            self._open_beside(self._record)

    def _open_beside(self, record: Path) -> None:
        if (target := self._target()) is not None:
            with record.with_suffix(SIGTERM_SUFFIX).open("ab") as file:
                os.dup2(file.fileno(), target.fileno(), inheritable=False)

    def stop(self) -> None:
        # Unregistering sets the default action, over any handler that the job has set since.
        if self._target() is not None and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            faulthandler.unregister(signal.SIGTERM)
        self._registered = None
