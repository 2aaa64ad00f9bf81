"""The `rankprof` command. It exits with 0 if all is well, 1 if a job failed, and 2 for bad usage or input."""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path

from rankprof.settings import DEFAULT_DIR
from rankprof.text import one_line, say
from rankprof.version import VERSION

BAD_INPUT = 2
_JOINED_DIR = "rankprof-export"


def main(arguments: list[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        status: int = options.command(options)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    return status


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="rankprof", description="A profiler for distributed PyTorch training.")
    parser.add_argument("--version", action="version", version=f"rankprof {VERSION}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    about = "train a small transformer with ring attention on four local ranks, and show the result"
    demo = commands.add_parser("demo", help=about, description=about)
    demo.add_argument(
        "-o", "--output", metavar="DIR", help=f"the folder in which runs are kept (default: {DEFAULT_DIR})"
    )
    demo.set_defaults(command=_demo)

    about = "write the CSV, text and JSON files; join runs into one table, and nodes' folders into one run"
    export = commands.add_parser("export", help=about, description=about)
    export.add_argument("runs", nargs="+", metavar="RUN", help="a run's folder, or a folder of runs for its latest")
    where = f"where to write (default: the run's own folder, or {_JOINED_DIR} for several runs)"
    export.add_argument("-o", "--output", metavar="DIR", help=where)
    export.set_defaults(command=_export)
    return parser


def _demo(options: argparse.Namespace) -> int:
    from rankprof.demo.launch import launch

    return launch(options.output)


def _export(options: argparse.Namespace) -> int:
    from rankprof.analysis.folders import find_runs
    from rankprof.analysis.results import results_of
    from rankprof.export import lay_out, write
    from rankprof.exporters.notes import notes

    runs, errors = find_runs(options.runs)
    results = [results_of(run) for run in runs]
    errors += (damage for run in runs for damage in run.damage)
    for error in errors:
        say(f"error: {error}")
    if not runs:
        return BAD_INPUT
    for each in results:
        for note in notes(each):
            say(f"run {each.run.id} ({each.run.config}): {note}" if len(runs) > 1 else note)
    folder = Path(options.output or (runs[0].records[0].path.parent if len(runs) == 1 else _JOINED_DIR))
    layout = lay_out(results)
    try:
        kept = write(layout.files, folder)
    except OSError as error:
        say(f"error: cannot write in {folder}: {error.strerror}; choose a folder with -o")
        return BAD_INPUT
    for note in (*layout.notes, *kept):
        say(note)
    for path in layout.files:
        print(one_line(str(folder / path)))
    return BAD_INPUT if errors else 0
