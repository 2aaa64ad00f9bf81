from __future__ import annotations

import argparse
import contextlib
import os
import select
import sys
import time
from collections.abc import Iterator

from rankprof.commands import RUN_HELP, BadInput
from rankprof.schema import HUNG, RUNNING

ABOUT = "watch a running job: its current verdict, and each rank's latest figures"
_EVERY_S = 1.0
_KEPT = 2000  # iterations of each rank


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN", help=RUN_HELP)
    parser.add_argument("--once", action="store_true", help="print one view, and exit")


def run(options: argparse.Namespace) -> int:
    from rankprof.analysis.diagnosis import diagnose
    from rankprof.analysis.folders import Follower
    from rankprof.commands.reading import open_run, show
    from rankprof.exporters.report_text import wrapped
    from rankprof.exporters.top_text import render

    follower, on_terminal = Follower(_KEPT), sys.stdout.isatty() and not options.once
    with _screen() if on_terminal else contextlib.nullcontext(), contextlib.suppress(KeyboardInterrupt):
        while True:
            began = time.monotonic()
            # The last column and line stay empty, or the terminal would clear the one and scroll for the other.
            width, height = (size - 1 for size in (os.get_terminal_size() if on_terminal else (121, 41)))
            width, height = (width, height) if width > 0 else (79, 23)
            try:
                job = open_run(options.runs, reader=follower, quiet=on_terminal)
            except BadInput as error:
                if not on_terminal:
                    raise
                lines = wrapped([f"Waiting for a run: {error}. Press q to quit."], width)
            else:
                follower.forget_all_but(job)
                lines = render(diagnose(job, recent=True), width, height)
            # On a terminal, each line clears what was to its right, and the last what was below.
            show(["\x1b[H" + "\x1b[K\n".join(lines[:height]) + "\x1b[J"] if on_terminal else [*lines, ""])
            sys.stdout.flush()
            if options.once or (not on_terminal and job.status not in (RUNNING, HUNG)):
                break
            # It may share a host with the job, so it rests for at least as long as it works.
            if _quit_within(max(_EVERY_S, time.monotonic() - began), on_terminal and sys.stdin.isatty()):
                break
    return 0


def _quit_within(seconds: float, keys: bool) -> bool:
    if not keys:
        time.sleep(seconds)
        return False
    return bool(select.select([sys.stdin], [], [], seconds)[0]) and os.read(sys.stdin.fileno(), 1) in (b"q", b"Q", b"")


@contextlib.contextmanager
def _screen() -> Iterator[None]:
    """The terminal's other screen, with no cursor or wrapping, and keys that arrive at once."""
    import termios
    import tty

    modes = termios.tcgetattr(sys.stdin) if sys.stdin.isatty() else None
    if modes is not None:
        tty.setcbreak(sys.stdin)
    print("\x1b[?1049h\x1b[?25l\x1b[?7l", end="")
    try:
        yield
    finally:
        print("\x1b[?7h\x1b[?25h\x1b[?1049l", end="", flush=True)
        if modes is not None:
            termios.tcsetattr(sys.stdin, termios.TCSAFLUSH, modes)
