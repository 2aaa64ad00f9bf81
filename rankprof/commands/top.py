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
_PIPE_HEIGHT = 40
_KEPT = 2000  # iterations of each rank


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN", help=RUN_HELP)
    parser.add_argument("--once", action="store_true", help="print one view, and exit")


def run(options: argparse.Namespace) -> int:
    from rich.live import Live
    from rich.text import Text

    from rankprof.analysis.diagnosis import recent, report_of
    from rankprof.analysis.runs.folders import Follower
    from rankprof.commands.reading import open_run, show
    from rankprof.exporters.terminal.console import console, text
    from rankprof.exporters.terminal.top import render

    follower, on = Follower(_KEPT), console()
    on_terminal = sys.stdout.isatty() and not on.is_dumb_terminal and not options.once
    live, keys = Live(console=console(), screen=True, auto_refresh=False), on_terminal and sys.stdin.isatty()
    with contextlib.ExitStack() as stack, contextlib.suppress(KeyboardInterrupt):
        for context in [live] * on_terminal + [_keys_at_once()] * keys:
            stack.enter_context(context)
        while True:
            began = time.monotonic()
            try:
                job = open_run(options.runs, follower=follower, quiet=on_terminal)
            except BadInput as error:
                if not on_terminal:
                    raise
                live.update(text(f"Waiting for a run: {error}. Press q to quit."), refresh=True)
            else:
                follower.forget_all_but(job)
                lines = render(report_of(recent(job)), on, on.height if on_terminal else _PIPE_HEIGHT)
                if on_terminal:
                    live.update(Text.from_ansi("\n".join(lines)), refresh=True)
                else:
                    show([*lines, ""])
                    sys.stdout.flush()
                    if options.once or job.status not in (RUNNING, HUNG):
                        break
            # It may share a host with the job, so it rests for at least as long as it works.
            if _quit_within(max(_EVERY_S, time.monotonic() - began), keys):
                break
    return 0


def _quit_within(seconds: float, keys: bool) -> bool:
    if not keys:
        time.sleep(seconds)
        return False
    return bool(select.select([sys.stdin], [], [], seconds)[0]) and os.read(sys.stdin.fileno(), 1) in (b"q", b"Q", b"")


@contextlib.contextmanager
def _keys_at_once() -> Iterator[None]:
    import termios
    import tty

    modes = termios.tcgetattr(sys.stdin)
    tty.setcbreak(sys.stdin)
    try:
        yield
    finally:
        termios.tcsetattr(sys.stdin, termios.TCSAFLUSH, modes)
