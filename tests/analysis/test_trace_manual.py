"""The examples in the manual's page on traces, which read real files from vendors' tools."""

import shlex
from pathlib import Path

import manual
import pytest
from records import SHARED, needs_shared

from rankprof.cli import main

COMMANDS = [each for block in manual.blocks(manual.ROOT / "docs/traces.md") for each in block.commands]


@needs_shared
@pytest.mark.parametrize(("command", "shown"), COMMANDS, ids=[command for command, _ in COMMANDS])
def test_an_example_works_and_prints_what_is_shown(command, shown, capsys):
    for folder in ("kineto/two-ranks", "flight-recorder/lock_gil_1st"):
        Path(Path(folder).name).symlink_to(SHARED / "traces" / folder)
    assert main(shlex.split(command)[1:]) == 0
    printed = " ".join(capsys.readouterr().out.split())
    lines = [" ".join(line.split()) for line in (shown or "").splitlines() if line != "..."]
    assert [line for line in lines if line not in printed] == []
