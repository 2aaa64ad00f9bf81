"""Runs a job, and ends it with all that it started once standard input closes.

The sweep holds the other end. So even if the sweep is killed, no job trains on for ever.
"""

from __future__ import annotations

import contextlib
import ctypes
import select
import subprocess
import sys
import time

import psutil

_GRACE_S = 15
_PR_SET_CHILD_SUBREAPER = 36


def main(command: list[str]) -> int:
    if sys.platform == "linux":  # ranks whose launcher has died then stay our descendants
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        job = subprocess.Popen(command, stdin=subprocess.DEVNULL)
    except OSError as error:
        print(f"Error: cannot run {command[0]}: {error.strerror}")
        return 127
    while job.poll() is None and not select.select([sys.stdin], [], [], 0.1)[0]:
        pass
    _signal_all("terminate")
    deadline = time.monotonic() + _GRACE_S
    while _living():
        time.sleep(0.05)
        if time.monotonic() > deadline:
            _signal_all("kill")
    status = job.wait()
    return status if status >= 0 else 128 - status


def _living() -> list[psutil.Process]:
    living = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            living += [process] * (process.status() != psutil.STATUS_ZOMBIE)
    return living


def _signal_all(how: str) -> None:
    for process in _living():
        with contextlib.suppress(psutil.Error):
            getattr(process, how)()


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
