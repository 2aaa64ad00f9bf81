import ast
import csv
import io
import json
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from records import export, iterations, ring_iteration, ring_schedule, write_rank, write_run

from rankprof.analysis.wording import ranks
from rankprof.exporters.files.csv_text import cell
from rankprof.schema import GATED, UNFINISHED, WARMUP, Iteration

HOSTILE = [
    'a "quoted", name',
    "two\nlines\r",
    "</script>",
    "=SUM(1)",
    "../../up",
    "模型 مرحبا",
    "\x1b[2J",
    "lone\udc80",
]


def ring_file(folder, name="ring_attention_profile.json"):
    return json.loads((folder / name).read_text())


def test_peak_memory_sorts_ranks_as_numbers_and_keeps_every_digit():
    for rank in range(12):
        folder = write_rank("runs", rank=rank, world_size=12, peak=(1 << 30) + rank).parent
    export(folder)
    lines = (folder / "peak_memory.csv").read_bytes().split(b"\r\n")
    assert lines[:3] == [
        b"optimization_config,rank_id,peak_memory_mb",
        b"world12,0,1024.0",
        b"world12,1,1024.0000009536743",
    ]
    assert [line.split(b",")[1] for line in lines[1:-1]] == [b"%d" % rank for rank in range(12)]
    assert lines[-1] == b""


def test_step_time_is_the_largest_mean_and_not_the_mean_of_maxima():
    folder = write_run("runs", [[10, 30], [31, 10]], config="a")
    export(folder)
    assert (folder / "step_time_summary.csv").read_bytes() == b"optimization_config,iteration_time_ms\na,20.5\n"


@pytest.mark.parametrize(("phase", "expected"), [("train", "1.0"), ("prefill", "50.0")])
def test_the_main_phase_is_train_or_else_the_longest(phase, expected):
    folder = write_rank("runs", iterations([50], "decode") + iterations([1, 1], phase)).parent
    export(folder)
    assert (folder / "step_time_summary.csv").read_text().endswith(f",{expected}\n")


def test_timings_leave_out_warmup_and_unfinished_iterations_and_keep_their_numbers(capsys):
    lines = iterations([900], flags=WARMUP) + iterations([1], first=1) + iterations([7], flags=UNFINISHED, first=2)
    lines += [*iterations([2], first=3), Iteration("train", 4, 0, 5, None), *iterations([4], "eval", GATED)]
    folder = write_rank("runs", lines, config="dp1-tp2-pp4-cp1-RC", meta={"shape": [1, [2, 3]], "lr": 0.5}).parent
    export(folder)
    assert (folder / "timings_pp4_world1_summary.txt").read_text().splitlines() == [
        "# world_size=1 pp_size=4 shape=[1,[2,3]] lr=0.5",
        "# 'slow' = max over ranks per iter (each rank's own time; ranks ran freely in 2 of 3 iters)",
        "# per-rank/per-GPU detail: open the .nsys-rep in nsys-ui (Timeline view)",
        *("", "[train] slowest-rank per iter (ms):", "  iter_0\t1.0000", "  iter_2\t2.0000"),
        *("  mean\t1.5000", "  min\t1.0000", "  max\t2.0000"),
        *(
            "",
            "[eval] slowest-rank per iter (ms):",
            "  iter_0\t4.0000",
            "  mean\t4.0000",
            "  min\t4.0000",
            "  max\t4.0000",
        ),
    ]
    said = capsys.readouterr().err
    assert "1 iteration that ended in a break" in said
    assert "1 iteration whose device time could not be read" in said


def test_ranks_with_different_counts_are_compared_where_all_have_run_and_are_named(capsys):
    folder = write_run("runs", [[1, 2, 3], [5, 1], [1, 1]])
    export(folder)
    assert "iter_0\t5.0000\n  iter_1\t2.0000\n  mean" in (folder / "timings_pp1_world3_summary.txt").read_text()
    assert "2 on ranks 1, 2, 3 on rank 0" in capsys.readouterr().err


def test_what_was_not_measured_is_left_out_and_named(capsys):
    lines = [
        *ring_iteration(0, [("fwd", ring_schedule(2), [(None, 2, 0, 2), (0, 2, 0, 2)])]),
        *ring_iteration(1, [("fwd", ring_schedule(2), [(9, 4, 0, 4), (0, 2, 0, 2)])]),
    ]
    folder = write_rank("runs", lines, peak=None).parent
    export(folder)
    exported = ring_file(folder)
    assert "rank_0_fwd_comm_time_step_000(second)" not in exported
    assert exported["rank_0_fwd_comm_time_step_001(second)"] == 0
    assert exported["rank_0_fwd_compute_time_step_000(second)"] == 0.003
    assert not (folder / "peak_memory.csv").exists()
    said = capsys.readouterr().err
    assert "On rank 0, fwd comm was not measured in step 0" in said
    assert "On rank 0, peak memory is unknown" in said


def test_passes_with_different_schedules_are_never_averaged_and_the_costliest_gets_the_plain_name():
    small, large = ("fwd", ring_schedule(2), [(1, 1, 1, 4)] * 2), ("fwd", ring_schedule(2, "q"), [(1, 1, 1, 7)] * 2)
    lines = ring_iteration(0, [large] * 9, WARMUP) + ring_iteration(1, [large, small, small])
    folder = write_rank("runs", lines).parent
    export(folder)
    key = "rank_0_fwd_total_time_step_001(second)"
    assert (ring_file(folder)[key], ring_file(folder, "ring_attention_profile_2.json")[key]) == (0.004, 0.007)
    assert "[('q', 1)]" in (folder / "ring_attention_profile_2.txt").read_text()


@pytest.mark.parametrize("name", HOSTILE)
def test_users_text_stays_text(name, capsys, tmp_path):
    lines = ring_iteration(0, [("fwd", ring_schedule(2, name), [(1, 1, 1, 2)] * 2)], phase=name)
    folders = [
        write_rank("runs", lines, run_id=run, config=name, meta={name: name, "dtype": name}).parent for run in "ab"
    ]
    assert export(*folders, "-o", "deep/out") == 0
    written = [path for path in tmp_path.rglob("*") if path.is_file() and "runs" not in path.parts]
    assert len(written) == 10
    assert {path.parent.parent for path in written} == {tmp_path / "deep/out"}
    folder, text = written[0].parent, name.replace("\udc80", "\\udc80")
    for table in ("peak_memory.csv", "step_time_summary.csv"):
        with (folder / table).open(newline="", encoding="utf-8") as file:
            assert [row[0] for row in csv.reader(file)][1:] == [f"'{text}" if name.startswith("=") else text]
    assert len((folder / "timings_pp1_world1_summary.txt").read_bytes().splitlines()) == 9
    assert ring_file(folder)["rank_0_fwd"][0]["communication_list"] == [[text, 1]]
    notation = (folder / "ring_attention_profile.txt").read_text().split("communication_list=")[1].split(",\n")[0]
    assert ast.literal_eval(notation) == [(text, 1)]
    terminal = "".join(capsys.readouterr())
    assert all(line.isprintable() and line.startswith(("rankprof: ", "deep/out/")) for line in terminal.splitlines())


@given(st.text(st.characters(exclude_characters="\0"), min_size=1))
def test_a_cell_reads_back_as_its_text_and_is_never_a_formula(text):
    ((read, _),) = csv.reader(io.StringIO(f"{cell(text)},1\n", newline=""))
    assert read in (text, f"'{text}")
    assert not read.lstrip().startswith(("=", "+", "-", "@"))


@settings(max_examples=25)
@given(st.lists(st.lists(st.integers(1, 10**12), min_size=3, max_size=3), min_size=1, max_size=4))
def test_timings_are_the_maxima_over_ranks(times_ns):
    with tempfile.TemporaryDirectory() as root:
        folder = write_run(root, [[ns / 1e6 for ns in times] for times in times_ns])
        export(folder)
        lines = next(Path(folder).glob("timings*")).read_text().splitlines()[5:]
    slowest = [max(column) / 1e6 for column in zip(*times_ns)]
    expected = [*slowest, sum(slowest) / 3, min(slowest), max(slowest)]
    assert [float(line.split("\t")[1]) for line in lines] == pytest.approx(expected, abs=5.1e-5, rel=0)


def test_lists_of_ranks_stay_short():
    assert (ranks([3]), ranks([5, 0, 1, 2, 7, 8])) == ("rank 3", "ranks 0-2, 5, 7, 8")
    assert ranks(range(0, 10_000, 2)) == "ranks 0, 2, 4, 6, 8, 10, 12, 14 and 4992 more"
