"""What a real terminal gets."""

import contextlib
import os
import pty
import re
import subprocess
import sys

import pytest
from synthetic import write_ddp

MARKUP = "[red]x[/]:smile:[/oops]"


def on_terminal(*arguments, **env):
    chunks = []
    variables = [f"{name}={value}" for name, value in {"TERM": "xterm-256color", "NO_COLOR": "", **env}.items()]
    leader, follower = pty.openpty()
    with subprocess.Popen(["env", *variables, sys.executable, "-m", "rankprof", *arguments], stdout=follower):
        os.close(follower)
        with open(leader, "rb", buffering=0) as screen, contextlib.suppress(OSError):  # the end is an error on Linux
            chunks.extend(iter(lambda: screen.read(4096), b""))
    return b"".join(chunks).decode()


@pytest.mark.parametrize(
    ("env", "is_styled"), [({"COLUMNS": 110}, True), ({"COLUMNS": 110, "NO_COLOR": 1}, False), ({"COLUMNS": 50}, False)]
)
def test_only_a_wide_terminal_that_wants_colour_gets_it_and_names_are_never_markup(env, is_styled):
    folder = write_ddp("runs", extra=lambda rank, _: {"forward": 30 * (rank == 2)}, config=MARKUP, span=MARKUP)
    shown = on_terminal("report", folder, **env)
    text = re.sub(r"\x1b\[[\d;]*m", "", shown)
    assert (shown != text, "\u2588" in text, text.count(MARKUP)) == (is_styled, is_styled, 2)
    assert max(map(len, text.splitlines())) <= env["COLUMNS"]
    assert re.search(r"^ +backward +83\.\d\d +64% +23\.\d\d", text, re.MULTILINE)
