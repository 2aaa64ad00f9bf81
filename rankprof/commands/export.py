from __future__ import annotations

import argparse
from pathlib import Path

from rankprof.commands import BAD_INPUT
from rankprof.text import one_line, say

ABOUT = "write the CSV, text and JSON files; join runs into one table, and nodes' folders into one run"
_JOINED_DIR = "rankprof-export"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a run's folder, or a folder of runs for its latest")
    where = f"where to write (default: the run's own folder, or {_JOINED_DIR} for several runs)"
    parser.add_argument("-o", "--output", metavar="DIR", help=where)


def run(options: argparse.Namespace) -> int:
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
