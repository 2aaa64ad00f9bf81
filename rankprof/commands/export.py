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
    from rankprof.analysis.api_tables import TABLES, table_of
    from rankprof.analysis.figures.engine import figures_of
    from rankprof.analysis.runs.folders import find_runs
    from rankprof.commands.long_work import long_work
    from rankprof.export import lay_out, write
    from rankprof.exporters.files import timings
    from rankprof.job import provisional

    if options.parquet and importlib.util.find_spec("pyarrow") is None:
        raise BadInput("--parquet needs pyarrow: pip install pyarrow")
    with long_work() as mapper:
        runs, errors = find_runs(options.runs, mapper)
        reports = [figures_of(run, mapper) for run in runs]
    errors += (damage for run in runs for damage in run.damage)
    for error in errors:
        say(f"error: {error}")
    if not runs:
        return BAD_INPUT
    for each in reports:
        for note in (*each.notes, *timings.notes(each)):
            say(f"run {each.id} ({each.config}): {note}" if len(runs) > 1 else note)
    folder = Path(options.output or (runs[0].records[0].path.parent if len(runs) == 1 else _JOINED_DIR))
    layout = lay_out(reports)
    files: dict[Path, Iterable[str] | bytes] = dict(layout.files)
    if options.parquet:
        from rankprof.exporters.files import parquet

        for name in TABLES:
            files[Path(f"{name}.parquet")] = parquet.render([(run.id, run.config, table_of(run, name)) for run in runs])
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
