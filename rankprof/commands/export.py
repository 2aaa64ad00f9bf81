from __future__ import annotations

import argparse
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from rankprof.commands import BAD_INPUT, BadInput, unwritable, user_path
from rankprof.text import one_line, say

if TYPE_CHECKING:
    from rankprof.analysis.traces.sources import Sources

ABOUT = "write the CSV, text and JSON files; join runs into one table, and nodes' folders into one run"
_JOINED_DIR = "rankprof-export"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "runs", nargs="+", metavar="PATH", help="a run's folder, a folder of runs for its latest, or kernel traces"
    )
    where = f"where to write (default: the run's own folder, or {_JOINED_DIR} for several runs or for traces)"
    parser.add_argument("-o", "--output", type=user_path, metavar="DIR", help=where)
    parser.add_argument("--config", metavar="LABEL", help="the label of traces (default: their folder's name)")
    parser.add_argument("--parquet", action="store_true", help="also write each table of the API as a Parquet file")


def run(options: argparse.Namespace) -> int:
    from rankprof.analysis.traces.sources import find_sources

    sources = find_sources(options.runs)
    return _of_traces(options, sources) if sources.found or sources.problems else _of_runs(options)


def _write(files: Mapping[Path, Iterable[str] | bytes], folder: Path, notes: Iterable[str] = ()) -> None:
    from rankprof.export import write

    try:
        kept = write(files, folder)
    except OSError as error:
        raise unwritable(folder, error) from None
    for note in (*notes, *kept):
        say(note)
    for path in files:
        print(one_line(str(folder / path)))


def _of_traces(options: argparse.Namespace, sources: Sources) -> int:
    from rankprof.commands.long_work import long_work
    from rankprof.commands.traces import tables_in
    from rankprof.export import lay_out_kernels

    if options.parquet:
        raise BadInput("--parquet writes a run's tables, which traces do not have")
    with long_work() as mapper:
        tables, errors = tables_in(sources, options.config, mapper)
    errors += (f"{path} is left out, as it holds no trace; export runs and traces apart" for path in sources.others)
    for error in errors:
        say(f"error: {error}")
    _write(lay_out_kernels(tables, with_peaks=True), Path(options.output or _JOINED_DIR))
    return BAD_INPUT if errors else 0


def _of_runs(options: argparse.Namespace) -> int:
    from rankprof.analysis.api_tables import TABLES, table_of
    from rankprof.analysis.figures.engine import figures_of
    from rankprof.analysis.runs.folders import find_runs
    from rankprof.commands.long_work import long_work
    from rankprof.commands.traces import captured
    from rankprof.export import lay_out, lay_out_kernels
    from rankprof.exporters.files import timings
    from rankprof.job import provisional

    if options.config is not None:
        raise BadInput("--config labels traces; a run has its label from RANKPROF_CONFIG")
    with long_work() as mapper:
        runs, errors = find_runs(options.runs, mapper)
        reports = [figures_of(run, mapper) for run in runs]
        tables = [(run, own) for run in runs if (own := captured(run, mapper, with_tables=True).tables)]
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
    labels = [run.config for run, _ in tables]
    configs = {run.config if labels.count(run.config) == 1 else f"{run.config}-{run.id}": own for run, own in tables}
    files.update(lay_out_kernels(configs, with_peaks=False))
    if options.parquet:
        from rankprof.exporters.files import parquet

        for name in TABLES:
            files[Path(f"{name}.parquet")] = parquet.render([(run.id, run.config, table_of(run, name)) for run in runs])
    if len(runs) == 1 and folder.resolve() == runs[0].records[0].path.parent.resolve() and not runs[0].missing_ranks:
        provisional.remove(folder)
    _write(files, folder, layout.notes)
    return BAD_INPUT if errors else 0
