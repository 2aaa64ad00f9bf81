from __future__ import annotations

import argparse

from rankprof.commands import user_path
from rankprof.settings import DEFAULT_DIR

ABOUT = "train a small transformer with ring attention on four local ranks, and show the result"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    where = f"the folder in which runs are kept (default: {DEFAULT_DIR})"
    parser.add_argument("-o", "--output", type=user_path, metavar="DIR", help=where)


def run(options: argparse.Namespace) -> int:
    from rankprof.demo.launch import launch

    return launch(options.output)
