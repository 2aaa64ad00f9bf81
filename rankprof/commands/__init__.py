"""One thin file for each command."""

from __future__ import annotations

import argparse
import os
from pathlib import Path

from rankprof.settings import parse_range

FAILED, BAD_INPUT, UNDECIDED = 1, 2, 3
RUN_HELP = "a run's folder, or a folder of runs for its latest; give each node's if they shared no disk"


class BadInput(Exception):
    """Ends a command with its message, which is one line."""


def unwritable(folder: object, error: OSError) -> BadInput:
    return BadInput(f"cannot write in {folder}: {error.strerror}; choose a folder with -o")


def user_path(text: str) -> Path:
    """For argparse. A shell leaves the `~` of `--option=~/name` as it is."""
    return Path(os.path.expanduser(text))


def numbers_in(text: str) -> list[range]:
    """For argparse: `0,2,8-15`."""
    try:
        return [range(first, last + 1) for first, last in map(parse_range, text.strip(", ").split(","))]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of numbers and ranges, such as 0,2,8-15") from None


def chosen_ranks(ranges: list[range], world_size: int) -> list[int]:
    if (highest := max(each[-1] for each in ranges)) >= world_size:
        raise BadInput(f"there is no rank {highest}: the run has ranks 0 to {world_size - 1}")
    return sorted({rank for each in ranges for rank in each})
