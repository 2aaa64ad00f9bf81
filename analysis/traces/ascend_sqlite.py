"""Reads the SQLite export of `torch_npu.profiler`. Versions differ, so any table or column may be absent."""

from __future__ import annotations

import collections
import contextlib
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rankprof.analysis.kernel_report import Row
from rankprof.analysis.traces import model
from rankprof.analysis.traces.ascend_links import Account, Link
from rankprof.analysis.traces.categories import MATMUL, category_of_type
from rankprof.analysis.traces.chrome import ascend_collective, ascend_label
from rankprof.analysis.traces.model import UNKNOWN, Draft, Label, TraceError, whole_number
from rankprof.analysis.traces.operands import MATRIX_OPERATORS, ascend_inputs, kernel_product, operator_product

_OPERATOR, _PYTHON_FUNCTION = 50001, 50003  # types in PYTORCH_API
_SHAPE_COLUMNS = "input_shapes", "input_data_types", "output_shapes", "output_data_types"


class Database:
    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection
        self._tables = {name for (name,) in connection.execute("SELECT name FROM sqlite_master WHERE type = 'table'")}
        self._strings = dict(self.rows("STRING_IDS", "id value"))

    def has(self, table: str) -> bool:
        return table in self._tables

    def rows(self, table: str, columns: str) -> Iterator[Any]:
        """An absent column is None in every row. `a|b` is whichever of the two the table has."""
        if not self.has(table):
            return iter(())
        present = {row[1] for row in self._connection.execute(f"PRAGMA table_info({table})")}
        chosen = (
            next((f'"{name}"' for name in each.split("|") if name in present), "NULL") for each in columns.split()
        )
        return self._connection.execute(f"SELECT {', '.join(chosen)} FROM {table}")

    def text(self, key: object) -> str | None:
        value = self._strings.get(key, key if isinstance(key, str) else None)
        return None if value in (None, "", "N/A") else str(value)


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Database]:
    try:
        with contextlib.closing(sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro&immutable=1", uri=True)) as file:
            file.text_factory = lambda raw: raw.decode(errors="replace")
            yield Database(file)
    except (sqlite3.Error, TypeError, ValueError, OverflowError) as error:
        raise TraceError(f"{path} is a damaged or truncated database: {error}") from None


def read_database(path: Path, draft: Draft) -> None:
    with opened(path) as database:
        if not any(map(database.has, ("TASK", "PYTORCH_API"))):
            raise TraceError(f"{path} is a SQLite database, but not one from Ascend's profiler")
        _read_kernels(database, draft)
        _read_collectives(database, draft)
        _read_host(database, draft)
        ranks = {whole_number(rank) for (rank,) in database.rows("RANK_DEVICE_MAP", "rankId")}
        draft.notes.rank = ranks.pop() if len(ranks) == 1 else None
        if draft.notes.rank is None and path.name.startswith("ascend_pytorch_profiler_"):
            draft.notes.rank = whole_number(path.stem.rpartition("_")[2])
        sizes = (size for (size,) in database.rows("MEMORY_RECORD", "totalAllocated|total_allocated"))
        draft.notes.peak_bytes = max((int(size) for size in sizes if size is not None), default=None)


def _id(value: object) -> int:
    return value if type(value) is int else UNKNOWN


def _read_kernels(database: Database, draft: Draft) -> None:
    columns = (
        "globalTaskId name opType taskType blockDim|blockNum inputShapes inputDataTypes outputShapes outputDataTypes"
    )
    described = {row[0]: row[1:] for row in database.rows("COMPUTE_TASK_INFO", columns)}
    matrix_rows = collections.defaultdict(list)
    for key, start_ns, end_ns, stream, task, launch in database.rows(
        "TASK", "globalTaskId startNs endNs streamId taskId connectionId"
    ):
        if key not in described:
            continue
        name, op_type, core, blocks, *shapes = described[key]
        label = ascend_label(database.text(name) or "unnamed", database.text(op_type), database.text(core))
        if label is None or (label.kind == model.COMMUNICATION and database.has("COMMUNICATION_OP")):
            continue
        place = draft.add_event(label, int(start_ns), int(end_ns), stream, _id(launch))
        if category_of_type(label.type or "") == MATMUL:
            inputs, dtypes, outputs, _ = texts = [database.text(each) or "" for each in shapes]
            row: Row = {"task_id": task, "block_dim": blocks, **dict(zip(_SHAPE_COLUMNS, texts))}
            draft.notes.counters[place] = row
            matrix_rows[key].append(row)
            if (product := kernel_product(inputs, outputs, dtypes)) is not None:
                draft.notes.products[place] = product
    for key, name, value in database.rows("TASK_PMU_INFO", "globalTaskId name value"):
        if key in matrix_rows and (counter := database.text(name) or "").endswith(("_ratio", "_cycles", "_rate")):
            for row in matrix_rows[key]:
                row[counter] = value


def _read_collectives(database: Database, draft: Draft) -> None:
    dtypes = dict(database.rows("ENUM_HCCL_DATA_TYPE", "id name"))
    for key, start_ns, end_ns, launch, group, count, dtype, ranks in database.rows(
        "COMMUNICATION_OP", "opName startNs endNs connectionId groupName count dataType rankSize"
    ):
        name = database.text(key) or "unnamed"
        label = Label(name, model.COMMUNICATION, name)
        place = draft.add_event(label, int(start_ns), int(end_ns), "communication", _id(launch))
        draft.notes.collectives[place] = ascend_collective(name, count, dtypes.get(dtype), ranks, database.text(group))


def _read_host(database: Database, draft: Draft) -> None:
    launches = collections.defaultdict(list)
    for key, launch in database.rows("CONNECTION_IDS", "id connectionId"):
        launches[key].append(launch)
    for start, end, thread, key, name_key, kind, shapes, dtypes in database.rows(
        "PYTORCH_API", "startNs endNs globalTid connectionId name type inputShapes inputDtypes"
    ):
        name = database.text(name_key) or ""
        if kind == _PYTHON_FUNCTION:
            if name.startswith("nn.Module: "):
                draft.add_range(name, model.MODULE, int(start), int(end), thread)
        elif kind in (_OPERATOR, None) and not name.startswith(("Enqueue", "Dequeue")):
            if not name.startswith("aclnn"):
                place = draft.add_range(name, model.OPERATOR, int(start), int(end), thread)
                if name in MATRIX_OPERATORS:
                    inputs = ascend_inputs(database.text(shapes) or "", database.text(dtypes))
                    if (product := operator_product(name, *inputs)) is not None:
                        draft.notes.called_products[place] = product
            for launch in launches.get(key, ()):
                draft.add_launch(_id(launch), int(start), thread)
    for start, end, thread, name_key in database.rows("CANN_API", "startNs endNs globalTid name"):
        if (name := database.text(name_key) or "").startswith("aclrtSynchronize"):
            draft.add_range(name, model.SYNC, int(start), int(end), thread)


def read_accounts(path: Path) -> list[Account]:
    """From `analysis.db`, which has what the text export has in its two files on communication."""
    links: dict[Any, dict[str, Link]] = collections.defaultdict(dict)
    pairs = collections.defaultdict(list)
    transit = "transport_type transit_size transit_time bandwidth"
    with opened(path) as database:
        for step, name, group, kind, *figures, packet_mb, count, packets_ms in database.rows(
            "CommAnalyzerBandwidth",
            f"step hccl_op_name group_name {transit} large_packet_ratio package_size count total_duration",
        ):
            size_mb, time_ms, gb_per_s, large_share = (float(each or 0) for each in figures)
            link = links[step, name, group].setdefault(kind, Link(size_mb, time_ms, gb_per_s, large_share))
            if count:
                link.packets[str(packet_mb)] = int(count), float(packets_ms or 0)
        for step, entry, name, source, target, kind, size_mb, time_ms, _ in database.rows(
            "CommAnalyzerMatrix", f"step hccl_op_name op_name src_rank dst_rank {transit}"
        ):
            if not str(entry).endswith("-total"):
                link = Link(float(size_mb or 0), float(time_ms or 0), transport=kind)
                pairs[step, name].append((f"{source}-{target}", link))
        times = "start_timestamp elapse_time transit_time wait_time synchronization_time idle_time"
        columns = "start_timestamp_us elapsed_time_ms transit_time_ms wait_time_ms synchronization_time_ms idle_time_ms"
        return [
            Account(
                str(scope or "collective"),
                str(name),
                str(group or ""),
                dict(zip(columns.split(), values)),
                links[step, name, group],
                pairs[step, name] if pairs else None,
            )
            for step, name, group, scope, *values in database.rows(
                "CommAnalyzerTime", f"step hccl_op_name group_name type {times}"
            )
        ]
