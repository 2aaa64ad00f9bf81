"""Finds the measurements that some paths stand for: runs, a sweep's folder, or tables."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from rankprof.analysis.predicting.from_runs import measurement_of
from rankprof.analysis.predicting.job import Refusal
from rankprof.analysis.predicting.measurement import Measurement
from rankprof.analysis.predicting.saved_tables import NAMES, read_tables
from rankprof.analysis.runs.folders import find_runs
from rankprof.schema import RECORD_PATTERN
from rankprof.sweep.trial import runs_of_trials


def measurements_in(paths: Iterable[Path], ranks: int | None) -> tuple[list[Measurement], list[str]]:
    """With a note for each run that is of no use. A config's latest run stands for it, before any table's rows."""
    folders, tables = list[Path](), list[Path]()
    for path in paths:
        try:
            own_folders, own_tables = _contents(path)
        except OSError as error:
            raise Refusal(f"{path} cannot be read: {error.strerror}") from None
        folders, tables = folders + own_folders, tables + own_tables
    found = find_runs(folders)
    from_runs, notes = {}, list(found.errors)
    for run in sorted(found.runs, key=lambda run: run.records[0].header.wall_ns):
        try:
            measured = measurement_of(run)
        except Refusal as error:
            notes.append(str(error))
            continue
        from_runs[measured.choice, measured.described.get("micro_batch")] = measured
    ran = {choice for choice, _ in from_runs}
    measurements = [*from_runs.values(), *(each for each in read_tables(tables, ranks) if each.choice not in ran)]
    if notes and not measurements:
        raise Refusal(notes[0])
    return measurements, [f"nothing is learnt from a run, as {note}" for note in notes]


def _contents(path: Path) -> tuple[list[Path], list[Path]]:
    """Its runs and its tables. The tables in a run's folder only repeat the record."""
    if not path.exists():
        raise Refusal(f"{path} does not exist")
    if not path.is_dir():
        return ([path], []) if path.match(RECORD_PATTERN) else ([], [path])
    if any(path.glob(RECORD_PATTERN)):
        return [path], []
    inside = sorted({each.parent.resolve() for each in path.glob(f"*/{RECORD_PATTERN}")})
    runs, tables = (
        [*inside, *runs_of_trials(path)],
        [each for each in sorted(path.iterdir()) if each.name.lower() in NAMES],
    )
    if not runs and not tables:
        raise Refusal(f"{path} holds no run, no sweep, and neither {' nor '.join(NAMES)}")
    return runs, tables
