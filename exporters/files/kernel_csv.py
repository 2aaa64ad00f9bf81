"""LM-SimBench's tables about kernels. A value that the trace does not have is an empty cell."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence

from rankprof.analysis.kernel_report import Cell, RankTables, Row
from rankprof.exporters.files import peak_memory
from rankprof.exporters.files.csv_text import cell

STEPS, OPERATORS = "step_trace_time_summary.csv", "operator_latency_by_category.csv"
COLLECTIVES, MATRICES = "comm_time.csv", "matrix_operator_latency.csv"
COLUMNS = {
    STEPS: """optimization_config rank_id computing communication_not_overlapped overlapped communication free stage
        bubble communication_not_overlapped_and_exclude_receive""",
    OPERATORS: """optimization_config rank_id op_category op_type core_type count total_time_us min_time_us avg_time_us
        max_time_us ratio_percent""",
    COLLECTIVES: """comm_scope comm_type comm_group op_name start_timestamp_us elapsed_time_ms transit_time_ms
        wait_time_ms synchronization_time_ms idle_time_ms wait_time_ratio synchronization_time_ratio link_type
        link_transit_size_mb link_transit_time_ms link_bandwidth_gbps large_packet_ratio size_distribution packet_count
        packet_time_ms matrix_pair_count matrix_transport_types matrix_rank_pairs matrix_transit_size_mb
        matrix_transit_time_ms""",
    MATRICES: """task_id stream_id name type accelerator_core duration_us wait_time_us block_dim input_shapes
        input_data_types output_shapes output_data_types a_shape b_shape c_shape batch m n k shape_signature
        aicore_time_us aic_total_cycles aic_mac_time_us aic_mac_ratio aic_scalar_time_us aic_scalar_ratio
        aic_mte1_time_us aic_mte1_ratio aic_mte2_time_us aic_mte2_ratio aic_fixpipe_time_us aic_fixpipe_ratio
        aic_icache_miss_rate cube_utilization_percent""",
    peak_memory.NAME: "optimization_config rank_id peak_memory_mb",
}
_NUMBER = re.compile(r"-?[0-9]+(\.[0-9]+)?")


def _cell(value: Cell) -> str:
    if isinstance(value, str):
        return value if _NUMBER.fullmatch(value) else cell(value)
    return "" if value is None else cell(repr(value)) if isinstance(value, bytes) else repr(value)


def _text(name: str, rows: Iterable[Row]) -> str:
    columns = COLUMNS[name].split()
    lines = (",".join(_cell(row.get(column)) for column in columns) for row in rows)
    return "".join(f"{line}\r\n" for line in (",".join(columns), *lines))


def joined(configs: Mapping[str, Sequence[RankTables]]) -> dict[str, str]:
    """The tables with rows from every config and rank. One with no row is left out."""
    rows: dict[str, list[Row]] = {STEPS: [], OPERATORS: [], peak_memory.NAME: []}
    for config in sorted(configs):
        for rank in configs[config]:
            key: Row = {"optimization_config": config, "rank_id": rank.rank}
            rows[STEPS] += [] if rank.step is None else [{**key, **rank.step}]
            rows[OPERATORS] += ({**key, **row} for row in rank.operators)
            if rank.peak_bytes is not None:
                rows[peak_memory.NAME].append({**key, "peak_memory_mb": rank.peak_bytes / 2**20})
    return {name: _text(name, own) for name, own in rows.items() if own}


def of_rank(rank: RankTables) -> dict[str, str]:
    if not (rank.operators or rank.collectives):
        return {}
    return {COLLECTIVES: _text(COLLECTIVES, rank.collectives), MATRICES: _text(MATRICES, rank.matrices)}
