"""Traces of `torch.profiler`: the published ones, and made-up ones with known answers."""

import gzip
import json
import re
from pathlib import Path

import pytest
from harness import python
from kernel_traces import event, launched, refusal, reported, step, write_trace
from records import SHARED, needs_shared

from rankprof.cli import main

TIMES = "span_ms", "computing_ms", "exposed_communication_ms", "idle_ms"


@needs_shared
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("two-ranks", [[1222.847, 210.320, 336.983, 675.191], [1231.186, 271.973, 303.523, 651.136]]),
        ("amd", [[8.912, 0.111, 0, 8.763]]),
        ("event-sync", [[0.263, 0.049, 0, 0.212]]),
        ("alexnet", [[12920.244, 10.630, 0, 12854.103]]),
        ("cpu-only", [[None] * 4]),
    ],
)
def test_real_traces_give_the_published_figures(name, expected, capsys):
    rows = reported(capsys, SHARED / "traces/kineto" / name)["kernels"]
    assert [[row[key] for key in TIMES] for row in rows] == [pytest.approx(each, abs=1e-3) for each in expected]
    assert all(sum(row["idle_by_cause_ms"].values()) == pytest.approx(row["idle_ms"] or 0) for row in rows)


def test_kernels_go_to_what_launched_them_and_give_rates(capsys):
    (row,) = reported(capsys, write_trace("a.json", step(0) + step(1)))["kernels"]
    assert [row[key] for key in (*TIMES, "overlapped_ms", "steps")] == [1.8, 0.3, 1.3, 0.2, 0.1, 2]
    assert row["by_operator"][0] == {"name": "aten::mm", "total_ms": 0.2, "count": 2}
    assert [row[key][0]["name"] for key in ("by_module", "by_range")] == ["Linear_0", "encoder"]
    assert [each["name"] for each in row["by_category"]] == ["communication", "matmul", "elementwise"]
    assert row["matrices"][0]["flops_per_s"] == pytest.approx(2 * 200 * 500 * 1000 / 100e-6)
    (collective,) = row["collectives"]
    assert collective["bytes_per_s"] == pytest.approx(4e6 / 700e-6)
    assert collective["bus_bytes_per_s"] == pytest.approx(1.5 * collective["bytes_per_s"])


def test_each_gap_is_put_down_to_its_cause(capsys):
    events = [
        *launched("a", 1, 10, 10),
        *launched("queued", 2, 27, 3),
        event("cuda_runtime", "cudaStreamSynchronize", 3, 29),
        *launched("after a sync", 50, 50, 10),
        event("user_annotation", "enumerate(DataLoader)#_Iter.__next__", 70, 100),
        *launched("after a batch", 175, 175, 5),
        event("kernel", "with no launch", 183, 1, 7),
    ]
    (row,) = reported(capsys, write_trace("a.json", events))["kernels"]
    causes_us = {cause: round(ms * 1000) for cause, ms in row["idle_by_cause_ms"].items()}
    assert causes_us == {"queued": 7, "device_sync": 20, "data_loading": 100, "host": 15, "unknown": 3}


def test_older_spellings_and_any_layout_of_a_long_file_give_the_same_figures(capsys):
    awkward = 'k<{lambda()#1}, {"x"}>'
    events = [each for number in range(1200) for each in step(number, extra=awkward)]
    for each in events[::3]:
        each["args"]["nested"] = [{"a": 1}, {"b": 2}, {"c": 3}, {"d": 4}]
    text = write_trace("new.json", events, indent=1).read_text()
    old = text.replace('"kernel"', '"Kernel"').replace('"cpu_op"', '"Operator"').replace('"cuda_runtime"', '"Runtime"')
    old = old.replace('"user_annotation"', '"Operator"').replace('"a": 1', '"a": inf', 1)
    Path("old").write_bytes(b"%b" % gzip.compress(b"\xef\xbb\xbf" + old.replace("\n", "\r\n").encode(), 1))
    new, same = (reported(capsys, name) for name in ("new.json", "old"))
    assert len(text) > 3 << 20
    assert (new["kernels"][0]["computing_ms"], new["kernels"][0]["top"][2]["name"]) == (180, awkward)
    assert [same["kernels"][0][key] for key in (*TIMES, "top", "matrices", "steps")] == [
        new["kernels"][0][key] for key in (*TIMES, "top", "matrices", "steps")
    ]
    assert same["notes"] == new["notes"] == ["there is no trace of rank 1, so the slowest rank may be missing"]


def test_the_straggler_is_named_with_the_kernel_in_which_it_differs(capsys):
    for rank in range(4):
        write_trace(f"slow/{rank}.json", step(0, 300 if rank == 2 else 100), rank, 4)
        write_trace(f"even/{rank}.json", step(0, 100 + rank), rank, 4)
    report = reported(capsys, "slow")
    assert [(each["kind"], each["ranks"]) for each in report["findings"]] == [("slow_rank", [2])]
    assert [(each["name"], each["new_ms"]) for each in report["kernel_straggler"]["kernels"]] == [
        ("ampere_bf16_gemm_128x64", 0.3)
    ]
    assert report["findings"][0]["message"].startswith(
        "Rank 2 is the slowest of the 4 traced ranks: its device computes for 0.20 ms longer than on the others. "
        "The others wait 0.20 ms longer in communication, 25.0% of the traced time. "
    )
    assert reported(capsys, "even")["findings"] == []


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_truncated_trace_gives_what_came_before_the_cut(pack, capsys):
    raw = pack(write_trace("whole.json", [each for number in range(300) for each in step(number)]).read_bytes())
    Path("cut.json").write_bytes(raw[: len(raw) // 2])
    report = reported(capsys, "cut.json")
    assert 100 < report["kernels"][0]["steps"] < 200
    assert "cut.json is truncated" in report["notes"][0]


def test_a_truncated_trace_is_no_straggler_and_no_regression(capsys):
    write_trace("job/0.json", step(0))
    path = write_trace("job/1.json", step(0, 300), rank=1)
    assert reported(capsys, "job")["findings"][0]["ranks"] == [1]
    path.write_text(path.read_text()[:-50])
    report = reported(capsys, "job")
    assert (report["findings"], "stands out" in report["verdict"]) == ([], False)
    assert main(["compare", "job/0.json", "job/1.json"]) == 2
    assert "1.json is truncated, so it cannot be compared" in capsys.readouterr().err


def test_a_damaged_event_and_an_unreadable_rank_are_noted_and_the_rest_is_read(capsys):
    path = write_trace("job/0.json", step(0))
    path.write_text(path.read_text().replace('"encoder"', '"en"coder"'))
    Path("job/1.json").write_text('{"schemaVersion": 1, "devi')
    report = reported(capsys, "job")
    assert (report["kernels"][0]["computing_ms"], report["missing_ranks"]) == (0.15, [1])
    assert re.search("1.json ends before.*1 damaged event", " ".join(report["notes"]))


def test_of_a_ranks_several_traces_the_latest_is_read_and_two_jobs_are_refused(capsys):
    write_trace("job/b.json", step(0))
    write_trace("job/a.json", step(5))
    assert reported(capsys, "job")["kernels"][0]["path"] == "job/a.json"
    write_trace("job/c.json", step(0), world_size=8)
    assert "different jobs, with 2, 8 ranks" in refusal(capsys, "report", "job")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "no kernel trace or Flight Recorder dump"),
        (b"a,b\n1,2\n", "no kernel trace or Flight Recorder dump"),
        (b"", "is empty"),
        (b'{"traceEvents": []}', "no kernels and no PyTorch operators"),
        (b"\x1f\x8b\x08\x00" + b"\xff" * 50, "damaged gzip file"),
        (b"PK\x03\x04", "archive; unpack it"),
        (b"SQLite format 3\0" + b"\1" * 200, "damaged or truncated database"),
    ],
)
def test_something_else_gets_one_line_with_the_cause(content, cause, capsys):
    Path("it.json").mkdir() if content is None else Path("it.json").write_bytes(content)
    assert cause in refusal(capsys, "report", "it.json")


def test_a_gzip_file_that_unpacks_past_the_limit_is_refused(capsys):
    Path("big.json.gz").write_bytes(gzip.compress(b'{"traceEvents": [') + gzip.compress(b" " * (1 << 23)) * 5000)
    assert "unpacks past the limit of 200 times its size" in refusal(capsys, "report", "big.json.gz")


def test_names_stay_text_on_the_page_and_in_the_terminal(capsys):
    write_trace("a.json", step(0, extra="<script>\x1b[2J[bold]"))
    assert main(["report", "a.json", "--html", "page.html"]) == 0
    assert r"<script>\x1b[2J[bold]" in capsys.readouterr().out
    assert r"<td>&lt;script&gt;\x1b[2J[bold]</td>" in Path("page.html").read_text()


def test_compare_lists_the_kernels_that_came_went_or_changed_for_each_step(capsys):
    write_trace("base.json", step(0))
    write_trace("new.json", step(0, 200, "fused") + step(1, 200, "fused"))
    assert main(["compare", "base.json", "new.json", "--json"]) == 1
    changes = json.loads(capsys.readouterr().out)["kernels"]["changes"]
    assert {each["name"][:6]: (each["change"], each["new_ms"]) for each in changes} == {
        "ampere": ("changed", 0.2),
        "ncclDe": ("changed", 0.6),
        "fused": ("came", 0.05),
        "void a": ("went", 0),
    }
    assert main(["compare", "base.json", "base.json", "--markdown"]) == 0
    assert "0 kernels came, went or changed" in capsys.readouterr().out


def test_reading_a_trace_loads_no_torch():
    write_trace("a.json", step(0))
    source = """
        import sys
        from rankprof.cli import main
        print(main(["report", "a.json"]), main(["export", "a.json"]), "torch" in sys.modules)
    """
    assert python(source).stdout.splitlines()[-1] == "0 0 False"
