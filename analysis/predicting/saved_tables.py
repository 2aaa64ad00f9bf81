"""Reads `peak_memory.csv` and `step_time_summary.csv`, also as a spreadsheet saves them."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from rankprof.analysis.predicting.job import Choice, Refusal
from rankprof.analysis.predicting.measurement import Measurement, choice_named

NAMES = ("peak_memory.csv", "step_time_summary.csv")
_CONFIG, _RANK, _PEAK, _TIME = "optimization_config", "rank_id", "peak_memory_mb", "iteration_time_ms"
_MOST_CHARACTERS = 16 << 20
_MOST_TITLE_ROWS = 20
_GROUPED = r"[1-9]\d{{0,2}}(?:{0}\d{{3}})+"


def read_tables(paths: Iterable[Path], ranks: int | None) -> list[Measurement]:
    """A table is known by its header, whatever its name. `ranks` is the sweep file's."""
    found: dict[Choice, Measurement] = {}
    values: dict[Choice, dict[int | None, float]] = {}  # by rank, with the time under None
    choices: dict[str, Choice] = {}
    for path in paths:
        for where, label, rank, value in _rows(path):
            try:
                choice = choices.get(label) or choices.setdefault(label, choice_named(label, ranks))
            except ValueError as error:
                raise Refusal(f"{where}: the label {label[:80]!r} is wrong: {error}") from None
            if choice not in found:
                found[choice], values[choice] = Measurement(choice, where), {}
            if rank is not None and rank >= choice.ranks():
                raise Refusal(f"{where}: {label} has {choice.ranks()} ranks, so there is no rank {rank}")
            if values[choice].setdefault(rank, value) != value:
                what = "time" if rank is None else f"peak of rank {rank}"
                raise Refusal(f"{where}: the {what} of {label} was given before, with another value")
    for choice, measurement in found.items():
        _fill(measurement, values[choice], ranks)
    return list(found.values())


def _fill(measurement: Measurement, values: dict[int | None, float], ranks: int | None) -> None:
    choice, time_ms = measurement.choice, values.pop(None, None)
    needs = f"{measurement.source}: {choice.label} takes {choice.ranks()} ranks"
    if values and 2 * len(values) <= choice.ranks():
        raise Refusal(f"{needs}, and the table has only {len(values)} of them; is the label right?")
    if not values and ranks not in (None, choice.ranks()):
        raise Refusal(f"{needs}, not the sweep file's {ranks}; if the label is right, give its peak memory too")
    measurement.iteration_ns = None if time_ms is None else time_ms * 1e6
    per_stage = choice.ranks() // choice.ranks(("pp",))
    for rank, peak_mb in values.items():
        stage = (rank or 0) // per_stage
        measurement.peaks_bytes[stage] = max(measurement.peaks_bytes.get(stage, 0), peak_mb * 2**20)


def _rows(path: Path) -> Iterator[tuple[str, str, int | None, float]]:
    """Each row's place, label, rank if it is of a peak, and value."""
    lines = io.StringIO(_text(path)).readlines()
    start, delimiter, head = _header(path, lines)
    column = _TIME if _TIME in head else _PEAK
    wanted = [_CONFIG, column, *([_RANK] if column == _PEAK else [])]
    if bad := [name for name in wanted if head.count(name) != 1]:
        columns = f"{_CONFIG}, and either {_TIME} or both {_RANK} and {_PEAK}"
        raise Refusal(f"{path}, line {start + 1}: it must have one column {bad[0]}; a table has {columns}")
    reader, count = csv.reader(lines[start + 1 :], delimiter=delimiter, skipinitialspace=True), 0
    try:
        for row in reader:
            where, cells = f"{path}, line {start + 1 + reader.line_num}", [cell.strip() for cell in row]
            if not any(cells) or cells[0].startswith("#") or list(map(_folded, cells)) == head:
                continue
            if any(cells[len(head) :]):
                raise Refusal(f"{where}: it has more cells than the header; put a number that has a comma in quotes")
            by_name = dict(zip(head, cells))
            if empty := [name for name in wanted if not by_name.get(name)]:
                raise Refusal(f"{where}: it has no {empty[0]}")
            rank = _rank(where, by_name[_RANK]) if column == _PEAK else None
            yield where, by_name[_CONFIG], rank, _number(where, column, by_name[column], delimiter)
            count += 1
    except csv.Error as error:
        raise Refusal(f"{path}, line {start + 1 + reader.line_num}: this is not CSV ({error})") from None
    if not count:
        raise Refusal(f"{path} has no rows under its header")


def _text(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(_MOST_CHARACTERS + 1)
    except OSError as error:
        raise Refusal(f"{path} cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise Refusal(f"{path} is not UTF-8; save it as CSV in UTF-8") from None
    if len(text) > _MOST_CHARACTERS:
        raise Refusal(f"{path} is over {_MOST_CHARACTERS >> 20} MiB, which is the most for a table")
    return text


def _folded(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().strip('"').strip().lower())


def _header(path: Path, lines: list[str]) -> tuple[int, str, list[str]]:
    """Its place among the lines, the delimiter that it uses, and its names."""
    for place, line in enumerate(lines[:_MOST_TITLE_ROWS]):
        for delimiter in ",;\t|":
            head = [_folded(name) for name in line.split(delimiter)]
            if len(head) > 1 and {_CONFIG, _RANK, _TIME} & set(head):
                return place, delimiter, head
    raise Refusal(f"{path}, line 1: there is no header with {_CONFIG}, as {' and '.join(NAMES)} have")


def _rank(where: str, text: str) -> int:
    if (found := re.fullmatch(r"([0-9]{1,7})([.,]0+)?", text)) is None:
        raise Refusal(f"{where}: {_RANK} must be a whole number from 0 up, not {text[:40]!r}")
    return int(found[1])


def _number(where: str, column: str, text: str, delimiter: str) -> float:
    """A file with other delimiters than commas may have decimal commas, and so points between thousands."""
    plain = re.sub(r"(?<=\d)[\s'\u2019](?=\d{3}(?!\d))", "", text)
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}" if delimiter == "," else r"[1-9]\d{0,2}[.,]\d{3}", plain):
        fix = "save it without separators of thousands, and with more or fewer than three decimals"
        raise Refusal(f"{where}: {text} may have thousands or decimals after its separator; {fix}")
    if re.fullmatch(_GROUPED.format(",") + r"(\.\d*)?", plain):
        plain = plain.replace(",", "")
    elif re.fullmatch(_GROUPED.format(r"\.") + r",\d*", plain):
        plain = plain.replace(".", "")
    plain = plain.replace(",", ".")
    if not re.fullmatch(r"\+?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,3})?", plain) or not 1e-3 <= float(plain) <= 1e10:
        raise Refusal(f"{where}: {column} must be a number from 0.001 to 1e10, not {text[:40]!r}")
    return float(plain)
