"""`rankprof export` and `rankprof.load`: which records they take, where files go, and what they say of bad input."""

import shutil
from pathlib import Path

import pytest
from records import export, iterations, write_rank, write_run

import rankprof


def files(folder):
    return sorted(str(path.relative_to(folder)) for path in Path(folder).rglob("*") if path.is_file())


def errors(capsys):
    return [line for line in capsys.readouterr().err.splitlines() if line.startswith("rankprof: error: ")]


def test_runs_with_their_own_labels_join_one_table():
    folders = [write_run("runs", [[ms]] * 2, run_id=label, config=label) for label, ms in (("b-pp2", 2), ("a", 1))]
    assert export(*folders) == 0
    assert files("rankprof-export") == [
        *("peak_memory.csv", "step_time_summary.csv"),
        *("timings_pp1_world2_summary.txt", "timings_pp2_world2_summary.txt"),
    ]
    assert Path("rankprof-export/step_time_summary.csv").read_text().splitlines()[1:] == ["a,1.0", "b-pp2,2.0"]


def test_colliding_file_names_go_to_subfolders_and_the_table_stays_joined():
    export(
        *(write_run("runs", [[1]], run_id=str(n), config=label) for n, label in enumerate(["RC", "rc"])), "-o", "out"
    )
    assert files("out") == [
        *("RC-0/timings_pp1_world1_summary.txt", "peak_memory.csv"),
        *("rc-1/timings_pp1_world1_summary.txt", "step_time_summary.csv"),
    ]


def test_runs_that_share_a_label_get_their_own_files_with_a_note(capsys):
    folders = [write_run("runs", [[1]], run_id=dtype, meta={"dtype": dtype}) for dtype in ("bf16", "fp32")]
    export(*folders, write_run("runs", [[1], [1]], run_id="other"), "-o", "out")
    assert [name for name in files("out") if "peak" in name] == [
        "peak_memory.csv",
        "world1-bf16/peak_memory.csv",
        "world1-fp32/peak_memory.csv",
    ]
    assert capsys.readouterr().err.count("shares the label world1") == 2


def test_the_folders_of_nodes_join_into_one_run_and_missing_ranks_are_named(capsys):
    for rank in (0, 1, 4, 5):
        write_rank(f"node{rank // 2}", iterations([rank + 1]), rank=rank, world_size=8)
    assert export("node2", "node0", "node0/rankprof-latest", "-o", "out") == 0
    assert "no record of ranks 2, 3, 6, 7" in capsys.readouterr().err
    assert [line.split(",")[1] for line in Path("out/peak_memory.csv").read_text().split()[1:]] == list("0145")
    with pytest.warns(UserWarning, match="no record of ranks 2, 3, 6, 7"):
        assert rankprof.load("node0", "node2").missing_ranks == [2, 3, 6, 7]


def test_different_runs_are_never_merged():
    write_rank("node0", rank=0, world_size=2, run_id="a")
    shutil.copy(write_rank("node1", rank=1, world_size=2, run_id="b"), "node0/a")
    with pytest.raises(ValueError, match="2 different runs"):
        rankprof.load("node0")


def test_two_records_of_one_rank_are_an_error_and_not_a_silent_choice(capsys):
    first, second = (write_rank(f"node{pid}", pid=pid) for pid in (1, 2))
    assert export(first, second, "-o", "out") == 2
    assert "is another record of rank 0" in errors(capsys)[0]


def test_a_folder_of_runs_means_its_latest_even_without_the_link():
    for run_id, wall_ns in (("z-old", 1), ("a-new", 2)):
        write_rank("runs", run_id=run_id, config=run_id, wall_ns=wall_ns)
    assert rankprof.load("runs").config == "a-new"
    Path("runs/rankprof-latest").unlink()
    assert rankprof.load("runs").config == "a-new"


def damage_a_line(raw):
    return raw.replace(b'"v":[0,1,', b"\xff\x00", 1)


@pytest.mark.parametrize(
    ("spoil", "cause", "ranks_left"),
    [
        (lambda raw: b"", "is empty", 1),
        (lambda raw: b"\x89PNG\r\n\x1a\n", "is not a rankprof record", 1),
        (lambda raw: b'{"type": "header", "tool": "other"}\n', "is not a rankprof record", 1),
        (lambda raw: raw[:40], "has a damaged header", 1),
        (lambda raw: raw.replace(b'"rank":1', b'"rank":7'), "has a damaged header", 1),
        (lambda raw: raw.replace(b'"version":2', b'"version":3'), "has format version 3", 1),
        (damage_a_line, "is damaged at line 6", 2),
    ],
)
def test_a_bad_record_gets_one_line_and_the_rest_is_exported(spoil, cause, ranks_left, capsys):
    bad = write_run("runs", [[1, 2, 3]] * 2) / "rank-00001.jsonl"
    bad.write_bytes(spoil(bad.read_bytes()))
    assert export(bad.parent, "-o", "out") == 2
    said = capsys.readouterr().err
    assert said.count("error") == 1
    assert said.startswith(f"rankprof: error: {bad} {cause}")
    assert ("no record of rank 1" in said) == (ranks_left == 1)
    assert len(Path("out/peak_memory.csv").read_text().split()) == 1 + ranks_left
    with pytest.warns(UserWarning) as warned:
        rankprof.load("runs")
    assert cause in str(warned[0].message)


@pytest.mark.parametrize(("path", "cause"), [("nowhere", "does not exist"), (".", "holds no rankprof record")])
def test_a_path_with_no_record_is_named(path, cause, capsys):
    assert export(path) == 2
    (error,) = errors(capsys)
    assert f"{path} {cause}" in error
    with pytest.raises(ValueError, match=cause):
        rankprof.load(path)


def test_a_missing_run_does_not_stop_the_others(capsys):
    assert export("nowhere", write_run("runs", [[1]]), "-o", "out") == 2
    assert len(errors(capsys)) == 1
    assert "peak_memory.csv" in files("out")


def test_an_unwritable_output_is_an_error_with_its_cause(capsys):
    Path("file").touch()
    assert export(write_run("runs", [[1]]), "-o", "file/out") == 2
    assert "Not a directory" in errors(capsys)[0]


def test_a_file_in_the_way_is_kept_and_an_equal_one_is_left_alone():
    folder = write_run("runs", [[1]])
    Path("out").mkdir()
    Path("out/peak_memory.csv").write_text("last year's table")
    for _ in range(2):
        assert export(folder, "-o", "out") == 0
    assert Path("out/peak_memory.csv.old1").read_text() == "last year's table"
    assert len(files("out")) == 4


def test_an_unknown_table_lists_the_known_ones():
    with pytest.raises(ValueError, match="choose from iterations, memory"):
        rankprof.load(write_run("runs", [[1]])).table("steps")
