from __future__ import annotations

import argparse
import importlib.util
from collections.abc import Iterable
from pathlib import Path

from rankprof.commands import BAD_INPUT, BadInput, unwritable, user_path
from rankprof.text import one_line, say

ABOUT = "write the CSV, text and JSON files; join runs into one table, and nodes' folders into one run"
_JOINED_DIR = "rankprof-export"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a run's folder, or a folder of runs for its latest")
    where = f"where to write (default: the run's own folder, or {_JOINED_DIR} for several runs)"
    parser.add_argument("-o", "--output", type=user_path, metavar="DIR", help=where)
    parser.add_argument("--parquet", action="store_true", help="also write each table of the API as a Parquet file")


def run(options: argparse.Namespace) -> int:
    from rankprof.analysis.folders import find_runs
    from rankprof.analysis.results import results_of
    from rankprof.export import lay_out, write
    from rankprof.exporters.notes import notes
    from rankprof.job import provisional

    if options.parquet and importlib.util.find_spec("pyarrow") is None:
        raise BadInput("--parquet needs pyarrow: pip install pyarrow")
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
    files: dict[Path, Iterable[str] | bytes] = dict(layout.files)
    if options.parquet:
        from rankprof.exporters import parquet

        files.update({Path(name): content for name, content in parquet.render(runs).items()})
    if len(runs) == 1 and folder.resolve() == runs[0].records[0].path.parent.resolve() and not runs[0].missing_ranks:
        provisional.remove(folder)
    try:
        kept = write(files, folder)
    except OSError as error:
        raise unwritable(folder, error) from None
    for note in (*layout.notes, *kept):
        say(note)
    for path in files:
        print(one_line(str(folder / path)))
    return BAD_INPUT if errors else 0
