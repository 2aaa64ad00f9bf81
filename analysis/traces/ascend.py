"""Reads one rank's folder from `torch_npu.profiler`, using whichever of its files are there."""

from __future__ import annotations

import contextlib
import csv
import math
import re
from collections.abc import Iterator
from pathlib import Path

import msgspec

from rankprof.analysis.traces import ascend_links, ascend_sqlite, model
from rankprof.analysis.traces.categories import MATMUL, category_of_type
from rankprof.analysis.traces.chrome import ChromeReader, ascend_label
from rankprof.analysis.traces.model import UNKNOWN, Draft, TraceError, ns_of, whole_number
from rankprof.analysis.traces.operands import kernel_product
from rankprof.analysis.wording import counted

OUTPUT, KERNELS, TIMELINE = "ASCEND_PROFILER_OUTPUT", "kernel_details.csv", "trace_view.json"
DATABASES = "ascend_pytorch_profiler*.db"
_RENAMED = {"op_name": "name", "op_type": "type", "task_type": "accelerator_core", "block_num": "block_dim"}
_RENAMED.update(task_start_time_us="start_time_us", task_duration_us="duration_us", step="step_id")
_ROUNDED = re.compile(r"\d[.,]\d{1,10}E\+\d\d", re.IGNORECASE)


def is_rank_folder(folder: Path) -> bool:
    return (
        (folder.name.endswith("_ascend_pt") and not any(folder.glob("*_ascend_pt")))
        or (folder / OUTPUT).is_dir()
        or (folder / KERNELS).is_file()
    )


def is_unanalysed(folder: Path) -> bool:
    return not (folder / OUTPUT).is_dir() and (any(folder.glob("PROF_*")) or (folder / "FRAMEWORK").is_dir())


def read_ascend(path: Path) -> Draft:
    """`path` is the rank's folder, or its database."""
    draft = Draft()
    output = path.parent if path.is_file() else path / OUTPUT if (path / OUTPUT).is_dir() else path
    database = path if path.is_file() else min(output.glob(DATABASES), default=None)
    if database is not None and (database == path or not (output / KERNELS).is_file()):
        ascend_sqlite.read_database(database, draft)
    elif (output / KERNELS).is_file() or (output / TIMELINE).is_file():
        _read_text(output, draft)
    elif is_unanalysed(path):
        how = "run torch_npu.profiler.profiler.analyse on it, on a host with CANN"
        raise TraceError(f"{path} has only the profiler's raw data; {how}")
    else:
        raise TraceError(f"{path} has no {KERNELS}, no {TIMELINE} and no database, so it has no kernels to read")
    with _optional(draft, output / "communication.json"):
        draft.notes.links = [row for each in _accounts(output) for row in ascend_links.rows_of(each)]
    with _optional(draft, output / "memory_record.csv") as memory:
        if sizes_mb := _numbers(memory, "total_allocated_mb"):
            draft.notes.peak_bytes = round(max(sizes_mb) * 2**20)
    with _optional(draft, output / "step_trace_time.csv") as steps:
        draft.notes.vendor_computing_ns = 1000 * sum(_numbers(steps, "computing")) or None
    if (rank := _rank(output.parent if output.name == OUTPUT else output)) is not None:
        draft.notes.rank = rank
    return draft


@contextlib.contextmanager
def _optional(draft: Draft, path: Path) -> Iterator[Path]:
    try:
        yield path
    except TraceError as error:
        draft.notes.warnings.append(str(error))
    except (OSError, ValueError, msgspec.DecodeError) as error:
        draft.notes.warnings.append(f"{path} is left out, as it cannot be read: {error}")


def _accounts(output: Path) -> list[ascend_links.Account]:
    if (text := output / "communication.json").is_file():
        return list(ascend_links.read_accounts(text, output / "communication_matrix.json"))
    return ascend_sqlite.read_accounts(database) if (database := output / "analysis.db").is_file() else []


def _rank(folder: Path) -> int | None:
    """`Device_id` in the tables counts within one host, so it is not the rank."""
    for path in sorted(folder.glob("profiler_info*.json")):
        with contextlib.suppress(OSError, ValueError, msgspec.DecodeError):
            rank = msgspec.json.decode(path.read_bytes(), type=dict).get("rank_id")
            if whole_number(rank) is not None:
                return whole_number(rank)
        if (rank := whole_number(path.stem.rpartition("_")[2])) is not None:
            return int(rank)
    return None


def _column(title: str) -> str:
    """`Start Time(us)` becomes `start_time_us`."""
    name = re.sub(r"[^a-z0-9]+", "_", title.lower().replace("%", "percent")).strip("_")
    return _RENAMED.get(name, name)


def _rows(path: Path) -> Iterator[dict[str, str]]:
    """Cells with no value are left out. A row that is cut short comes as an empty one."""
    with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        first = file.readline()
        delimiter = max(",\t;", key=first.count)
        try:
            columns = [_column(title) for title in next(csv.reader([first], delimiter=delimiter), [])]
            for row in filter(None, csv.reader(file, delimiter=delimiter)):
                cells = zip(columns, map(str.strip, row)) if len(row) >= len(columns) else ()
                yield {column: cell for column, cell in cells if cell not in ("", "N/A")}
        except csv.Error as error:
            raise TraceError(f"{path} is damaged: {error}") from None


def _numbers(path: Path, column: str) -> list[float]:
    values = (float(row[column]) for row in (_rows(path) if path.is_file() else ()) if column in row)
    return list(filter(math.isfinite, values))


def _read_text(output: Path, draft: Draft) -> None:
    """The timeline adds the host's side: which operator launched each kernel, and when."""
    timeline = ChromeReader(draft)
    if (output / TIMELINE).is_file():
        with _optional(draft, output / TIMELINE) as path:
            timeline.read(path)
    kinds = _read_kernels(output / KERNELS, draft, timeline) if (output / KERNELS).is_file() else set()
    timeline.add_tasks(tuple({model.COMPUTE, model.COMMUNICATION} - kinds))


def _read_kernels(path: Path, draft: Draft, timeline: ChromeReader) -> set[int]:
    """Returns the kinds of kernel that it found."""
    kinds, devices, damaged, notes = set(), set(), 0, draft.notes
    for row in _rows(path):
        if _ROUNDED.fullmatch(start := row.get("start_time_us", "")):
            raise TraceError(f"{path} has the start time {start}, rounded as by a spreadsheet; use the original file")
        try:
            name, start_ns, step = row["name"], ns_of(row["start_time_us"]), whole_number(row.get("step_id"))
            if (label := ascend_label(name, row.get("type"), row.get("accelerator_core"))) is None:
                continue
            end_ns, stream = start_ns + round(float(row["duration_us"]) * 1000), row.get("stream_id")
            stream = stream or ("communication" if label.kind == model.COMMUNICATION else "")  # level 0 has no streams
            launch = timeline.launch_of(start_ns)
            place = draft.add_event(label, start_ns, end_ns, stream, launch, UNKNOWN if step is None else step)
        except (KeyError, ValueError, OverflowError):
            damaged += 1
            continue
        kinds.add(label.kind)
        devices.add(row.get("device_id"))
        if name in timeline.collectives:
            notes.collectives[place] = timeline.collectives[name]
        elif category_of_type(label.type or "") == MATMUL:
            notes.counters[place] = dict(row)
            shapes = (row.get(column, "") for column in ("input_shapes", "output_shapes", "input_data_types"))
            if (product := kernel_product(*shapes)) is not None:
                notes.products[place] = product
    if damaged and not kinds:
        notes.warnings.append(f"{path} has no row with a Name, and numbers in Start Time(us) and Duration(us)")
    elif damaged:
        notes.is_whole = False
        notes.warnings.append(f"{path} has {counted(damaged, 'truncated or damaged row')}, which the figures leave out")
    if len(devices - {None}) > 1:
        notes.warnings.append(f"{path} has {len(devices - {None})} devices, which count as busy while any one is")
    return kinds
