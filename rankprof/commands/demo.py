from __future__ import annotations

import argparse

from rankprof.commands import BAD_INPUT, user_path
from rankprof.demo.cases import CASES
from rankprof.settings import DEFAULT_DIR
from rankprof.text import say

ABOUT = "train a small transformer with ring attention on four local ranks, or a job with a fault, and show the report"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    where = f"the folder in which runs are kept (default: {DEFAULT_DIR})"
    parser.add_argument("-o", "--output", type=user_path, metavar="DIR", help=where)
    kinds = f"run a job that shows one kind of finding: {', '.join(CASES)}"
    parser.add_argument("--case", metavar="NAME", help=kinds)


def run(options: argparse.Namespace) -> int:
    from rankprof.demo.launch import launch

    if options.case is None:
        return launch(options.output)
    if (name := options.case.strip().lower().replace("-", "_")) not in CASES:
        width = max(map(len, CASES))
        cases = (f"  {each:<{width}}  {case.fault}" for each, case in CASES.items())
        say(f"error: there is no case {options.case!r}. The cases are:", *cases)
        return BAD_INPUT
    from rankprof.demo.show_case import show_case

    return show_case(name, options.output)
