"""Folders from `torch_npu.profiler`, held to the vendor's own sums, and LM-SimBench's tables from either vendor."""

import csv
import json
import shutil
import sqlite3
from pathlib import Path

import pytest
from kernel_traces import event, refusal, reported, step, write_trace
from records import SHARED, export, needs_shared

ASCEND, OUTPUT = SHARED / "traces/ascend", "ASCEND_PROFILER_OUTPUT"


def table(path):
    with Path(path).open(newline="") as file:
        return list(csv.DictReader(file))


def vendors(rank, name):
    return table(ASCEND / f"rank{rank}_ascend_pt" / OUTPUT / name)


def copied(*names):
    folder = Path("host_1_ascend_pt", OUTPUT)
    folder.mkdir(parents=True)
    shutil.copy(ASCEND / "rank1_ascend_pt/profiler_info_1.json", folder.parent)
    for name in names:
        shutil.copyfile(ASCEND / "rank1_ascend_pt" / OUTPUT / name, folder / name)
    return folder


def assert_matches_the_vendor(row):
    (own,) = vendors(row["rank"], "step_trace_time.csv")
    ours = [1000 * row[f"{key}_ms"] for key in ("computing", "exposed_communication", "overlapped", "idle")]
    titles = "Computing", "Communication(Not Overlapped)", "Overlapped", "Free"
    assert ours == pytest.approx([float(own[title]) for title in titles], rel=1e-4)


def flops(row):
    return sum(each["flops_per_s"] * each["total_ms"] / 1000 for each in row["matrices"])


@needs_shared
def test_the_tables_match_the_vendors_own_sums():
    assert export(ASCEND, "-o", "out", "--config", "dp8") == 0
    steps, operators, peaks = (
        table(f"out/{name}.csv") for name in ("step_trace_time_summary", "operator_latency_by_category", "peak_memory")
    )
    for rank in (0, 1):
        theirs = list(vendors(rank, "step_trace_time.csv")[0].values())[1:9]
        assert list(map(float, list(steps[rank].values())[1:])) == pytest.approx([rank, *map(float, theirs)], rel=1e-4)
        ours = sorted(list(row.values())[3:] for row in operators if row["rank_id"] == str(rank))
        for own, row in zip(ours, sorted(list(each.values()) for each in vendors(rank, "op_statistic.csv"))):
            assert (own[:3], list(map(float, own[3:]))) == (row[:3], pytest.approx(list(map(float, row[3:])), abs=0.06))
        sizes = [float(row["Total Allocated(MB)"] or 0) for row in vendors(rank, "memory_record.csv")]
        assert (len(ours), float(peaks[rank]["peak_memory_mb"])) == (33, pytest.approx(max(sizes)))
    first, second, *rest = table("out/dp8/rank_0/comm_time.csv")
    assert (first["comm_type"], first["link_type"], second["link_type"], len(rest)) == ("allReduce", "HCCS", "SDMA", 6)
    assert (first["elapsed_time_ms"], first["packet_count"]) == ("79.08952021875", "14")
    first, *rest = table("out/dp8/rank_0/matrix_operator_latency.csv")
    wanted = {"type": "MatMulV2", "duration_us": "346.567", "m": "32", "n": "4096", "k": "9216", "block_dim": "16"}
    assert ({key: first[key] for key in wanted}, len(rest)) == (wanted, 8)


@needs_shared
@pytest.mark.parametrize("kept", ["kernel_details.csv", "trace_view.json"])
def test_either_file_of_kernels_is_enough(kept, capsys):
    (row,) = reported(capsys, copied(kept).parent)["kernels"]
    assert row["rank"] == 1
    assert_matches_the_vendor(row)


@needs_shared
def test_level_0_with_a_device_column_and_no_collectives_in_its_table(capsys):
    kernels = [row for row in vendors(1, "kernel_details.csv") if not row["Name"].startswith("hcom")]
    with (copied("trace_view.json") / "kernel_details.csv").open("w", encoding="utf-8-sig", newline="") as file:
        titles = ["Device_id", "Name", "Type", "Accelerator Core", "Start Time(us)", "Duration(us)"]
        writer = csv.DictWriter(file, titles, extrasaction="ignore")
        writer.writeheader()
        writer.writerows({**row, "Device_id": 5, "Type": "N/A", "Accelerator Core": "N/A"} for row in kernels)
    (row,) = reported(capsys, ".")["kernels"]
    assert_matches_the_vendor(row)
    assert row["rank"] == 1
    # With no shapes of kernels, those of their operators give the same FLOPs.
    at_level_1 = reported(capsys, ASCEND)["kernels"][1]
    assert flops(row) == pytest.approx(flops(at_level_1))
    assert {each["name"]: each["count"] for each in row["by_category"]}["matmul"] == 9


def task(name, start_us, length_us, task_type="AI_CORE"):
    return event(None, name, str(start_us), length_us, 7, **{"Task Type": task_type})


def arrow(launch_us, start_us):
    shared = {"cat": "async_npu", "name": "torch_to_npu", "id": start_us, "pid": 99, "tid": 1}
    return [{**shared, "ph": "s", "ts": str(launch_us)}, {**shared, "ph": "f", "ts": str(start_us)}]


@pytest.mark.parametrize(("step_us", "free_us"), [(None, 170), (500, 120), (100, 50)])
def test_idle_time_at_the_edges_counts_as_in_a_newer_profilers_own_sums(step_us, free_us, capsys):
    events = [task("a", 100, 10), *arrow(10, 100), task("b", 170, 10), *arrow(20, 170), task("xAivKernel", 140, 5)]
    events += [event(None, "hcom_allReduce__1_0_1", "120", 10, 8, count=10**4, data_type="FP16", rank_size=4)]
    events += [event(None, "Free", "50", 50, 9), event(None, "Free", "180", 70, 9)]
    events += [event("cpu_op", "ProfilerStep#3", "0", step_us)] if step_us else []
    Path("trace_view.json").write_text(json.dumps(events))
    (row,) = reported(capsys, "trace_view.json")["kernels"]
    assert [row["idle_ms"], sum(row["idle_by_cause_ms"].values())] == pytest.approx([free_us / 1000] * 2)
    assert row["collectives"][0]["bus_bytes_per_s"] == pytest.approx(1.5 * 2e4 / 10e-6)
    assert export("trace_view.json", "-o", "out") == 0
    (own,) = table("out/step_trace_time_summary.csv")
    assert [float(own[key]) for key in ("computing", "communication", "free")] == [20, 10, free_us]


def test_our_own_ranges_are_told_from_operators(capsys):
    names = "rankprof: train_iter_4", "rankprof: my span", "aten::relu"
    events = [event("cpu_op", name, str(depth), 50 - 2 * depth) for depth, name in enumerate(names)]
    Path("trace_view.json").write_text(json.dumps([*events, task("relu", 100, 10), *arrow(10, 100)]))
    (row,) = reported(capsys, "trace_view.json")["kernels"]
    assert (row["steps"], row["by_range"][0]["name"], row["by_operator"][0]["name"]) == (1, "my span", "aten::relu")


def write_database(path, **tables):
    with sqlite3.connect(path) as database:
        for name, (columns, *rows) in tables.items():
            database.execute(f"CREATE TABLE {name} ({columns})")
            database.executemany(f"INSERT INTO {name} VALUES ({','.join('?' * len(rows[0]))})", rows)
    database.close()


def test_a_folder_with_only_databases(capsys):
    folder = Path("a b?_ascend_pt", OUTPUT)
    folder.mkdir(parents=True)
    strings = "aclnnMm_MatMulV2", "MatMulV2", "AI_CORE", '"8,4;2,4"', '"8,2"', "hcom_receive__1_0_1", "aten::mm"
    write_database(
        folder / "ascend_pytorch_profiler_3.db",
        STRING_IDS=["id, value", *enumerate(strings)],
        TASK=["globalTaskId, startNs, endNs, streamId, connectionId", (1, 1000, 3000, 2, 70), (2, 0, 9000, 2, 71)],
        COMPUTE_TASK_INFO=["globalTaskId, name, opType, taskType, inputShapes, outputShapes", (1, 0, 1, 2, 3, 4)],
        COMMUNICATION_OP=["opName, startNs, endNs, count, dataType", (5, 4000, 8000, 10, 4)],
        ENUM_HCCL_DATA_TYPE=["id, name", (4, "FP32")],
        PYTORCH_API=["startNs, endNs, globalTid, connectionId, name, type", ("500", "600", 1, 0, 6, 50001)],
        CONNECTION_IDS=["id, connectionId", (0, 70)],
        RANK_DEVICE_MAP=["rankId, deviceId", (3, 7)],
        MEMORY_RECORD=["totalAllocated", (1 << 20,), (3 << 20,), (None,)],
    )
    name = "hcom_receive__1_0_1"
    write_database(
        folder / "analysis.db",
        CommAnalyzerTime=["hccl_op_name, elapse_time, type", (name, 0.004, "p2p")],
        CommAnalyzerBandwidth=["hccl_op_name, transport_type, transit_size, transit_time", (name, "RDMA", 4, 2)],
    )
    (row,) = reported(capsys, folder.parent)["kernels"]
    assert [row[key] for key in ("rank", "computing_ms", "idle_ms", "peak_bytes")] == [3, 0.002, 0.001, 3 << 20]
    assert (row["by_operator"][0]["name"], row["matrices"][0]["k"]) == ("aten::mm", 4)
    assert (row["collectives"][0]["size_bytes"], row["collectives"][0]["link_bytes_per_s"]) == (40, 2e9)
    assert export(".", "-o", "out") == 0
    assert list(table("out/step_trace_time_summary.csv")[0].values())[-3:] == ["3.0", "4.0", "0.0"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("Name,Start Time(us),Duration(us)\na,1.73641E+15,2\n", "rounded as by a spreadsheet"),
        ("Name,Duration(us)\na,2\n", "no row with a Name, and numbers in Start Time(us)"),
    ],
)
def test_a_table_without_usable_times_is_refused_with_the_cause(text, cause, capsys):
    Path("kernel_details.csv").write_text(text)
    assert cause in refusal(capsys, "report", ".")


def test_raw_data_gets_the_way_to_analyse_it(capsys):
    Path("host_ascend_pt/PROF_000001").mkdir(parents=True)
    assert "run torch_npu.profiler.profiler.analyse on it" in refusal(capsys, "report", ".")


def test_torch_profiler_traces_give_the_same_tables_for_each_config_folder():
    for config in ("dp2-tp1", "dp1-tp2"):
        write_trace(f"model/{config}/host/0.json", step(0) + step(1, 300, "=gemm()"))
    assert export("model", "-o", "out") == 0
    assert [list(row.values()) for row in table("out/step_trace_time_summary.csv")] == [
        [config, "0", "350.0", "450.0", "50.0", "500.0", "0.0", "800.0", "0.0", "450.0"]
        for config in ("dp1-tp2", "dp2-tp1")
    ]
    assert list(table("out/operator_latency_by_category.csv")[0].values())[2:7] == [
        "elementwise", "aten::add_", "", "2", "100.0"
    ]  # fmt: skip
    first, _ = table("out/dp2-tp1/rank_0/comm_time.csv")
    assert (first["comm_type"], first["elapsed_time_ms"], first["wait_time_ms"]) == ("allReduce", "0.7", "")
    assert [row["shape_signature"] for row in table("out/dp2-tp1/rank_0/matrix_operator_latency.csv")] == [
        "200x500;500x1000->200x1000"
    ] * 2
    assert not Path("out/peak_memory.csv").exists()


def test_a_label_is_no_formula_and_no_path_and_memory_events_give_a_peak():
    memory = [
        {"ph": "i", "name": "[memory]", "args": {"Device Type": kind, "Total Allocated": size << 20}}
        for kind, size in ((0, 9), (1, 5), (1, 2))
    ]
    assert export(write_trace("0.json", step(0) + memory), "-o", "out", "--config", "=../x") == 0
    assert list(table("out/peak_memory.csv")[0].values()) == ["'=../x", "0", "5.0"]
    assert Path("out/x/rank_0/comm_time.csv").exists()
