"""Flight Recorder's dumps name the ranks that stopped first, and no rank that only waited."""

import itertools
import json
import os
import pickle
import shutil
from pathlib import Path

import pytest
from hung_jobs import Dumping, write_hang
from kernel_traces import entry, refusal, reported, write_dumps
from records import SHARED, needs_shared

DUMPS = SHARED / "traces/flight-recorder"
PAIRS = {"1": [0, 1], "2": [1, 2], "3": [2, 3]}


def hang(capsys, folder):
    (finding,) = reported(capsys, folder)["findings"]
    assert finding["kind"] == "hang"
    return finding


@needs_shared
@pytest.mark.parametrize(("case", "ranks", "group"), [("gpu_error_1st", [12], "74"), ("lock_gil_1st", [9, 14], "72")])
def test_real_hangs_name_injected_ranks_whether_pickled_or_in_json(case, ranks, group, capsys):
    Path("json").mkdir()
    for path in (DUMPS / case).iterdir():
        content = pickle.loads(path.read_bytes())
        content["pg_status"] = {key: {k: str(v) for k, v in own.items()} for key, own in content["pg_status"].items()}
        Path("json", f"{path.name}.json").write_text(json.dumps(content))
    for folder in (DUMPS / case, "json"):
        finding = hang(capsys, folder)
        assert (finding["ranks"], finding["group"], finding["operation"]) == (ranks, group, "all_to_all")


@needs_shared
@pytest.mark.parametrize(
    ("case", "lost", "ranks"),
    [
        ("lock_gil_1st", [3], [9, 14]),
        ("lock_gil_1st", [9, 14], [9, 14]),
        ("gpu_error_1st", [12], [12]),
        ("gpu_error_1st", [5, 13], [12]),
    ],
)
def test_a_missing_dump_is_blamed_only_if_no_other_rank_explains_the_hang(case, lost, ranks, capsys):
    shutil.copytree(DUMPS / case, "dumps", ignore=lambda *_: [f"_dump_{rank}" for rank in lost])
    assert hang(capsys, "dumps")["ranks"] == ranks


@pytest.mark.parametrize("as_json", [False, True])
@pytest.mark.parametrize(
    ("entries", "ranks"),
    [
        ([[entry("1", 5)], [entry("1", 4, state="completed"), entry("2", 8)], [entry("3", 2)], []], [3]),
        ([[entry("1", 5)], [entry("2", 0, "recv 0<-1")], [], []], [2]),
        ([[entry("1", 5)], [entry("1", 5)], [], []], []),
        ([[entry("1", 5)], [entry("2", 8)], None, []], [2]),
        ([[entry("1", 5)], [entry("2", 8, state="completed")], [entry("2", 7, state="completed")], []], [2]),
    ],
    ids=["through groups", "through a receive", "all have joined", "no dump", "retired on a timeout"],
)
def test_ranks_that_only_wait_are_not_blamed(entries, ranks, as_json, capsys):
    assert hang(capsys, write_dumps("dumps", entries, PAIRS, as_json))["ranks"] == ranks


@pytest.mark.parametrize(
    "how",
    [Dumping(*flags) for flags in itertools.product((False, True), repeat=3)] + [Dumping(True, counters=False)],
    ids=lambda how: " ".join(name for name in how._fields if getattr(how, name)),
)
def test_simulated_hangs_name_only_ranks_with_a_fault(how, capsys):
    named = []
    for seed in range(6):
        faulty = write_hang(str(seed), seed + 10, how, faults=1 + seed % 2)
        named.append(hang(capsys, str(seed))["ranks"])
        assert set(named[-1]) <= faulty
    assert (all if how.counters else any)(named)  # without counters, a rank with no entry tells nothing


@pytest.mark.parametrize("how", [Dumping(batched=True), Dumping(restarted=True), Dumping(True, restarted=True)])
def test_finished_batches_and_groups_from_before_a_restart_are_no_hang(how, capsys):
    write_hang("dumps", 0, how, faults=0)
    assert reported(capsys, "dumps")["findings"] == []


def test_after_a_restart_with_no_counters_a_rank_is_named_only_from_whole_dumps(capsys):
    for seed in range(6):
        write_hang(f"active-{seed}", seed, Dumping(only_active=True, restarted=True, counters=False), faults=1)
        finding = hang(capsys, f"active-{seed}")
        assert finding["ranks"] == [] and "seems to have restarted" in finding["problem"]
    faulty = write_hang("whole", 10, Dumping(restarted=True, counters=False), faults=1)
    assert set(hang(capsys, "whole")["ranks"]) == faulty


def test_a_device_that_never_began_a_collective_that_all_issued_is_named(capsys):
    entries = [[entry("1", 5, state="started")], [entry("2", 8, state="started"), entry("1", 5)], [entry("2", 8)], []]
    finding = hang(capsys, write_dumps("dumps", entries, PAIRS))
    assert (finding["ranks"], finding["group"], finding["sequence"]) == ([2], "2", 8)


def test_a_hang_is_told_as_a_problem_a_cost_and_advice(capsys):
    entries = [[{**entry("1", 5), "timeout_ms": 600_000}], [], [], []]
    assert hang(capsys, write_dumps("dumps", entries, PAIRS))["message"] == (
        "The job hung: rank 1 stopped first, and never joined all_reduce number 5 of group 1. "
        "That holds up 1 of the 4 ranks with a dump (25%), for up to the timeout of 10.0 min. "
        "Read the log of rank 1, and check its host and its device."
    )


def test_a_rank_that_issued_another_collective_is_named(capsys):
    entries = [[entry("0", 3, "broadcast" if rank == 1 else "all_reduce")] for rank in range(3)]
    assert hang(capsys, write_dumps("dumps", entries, {"0": [0, 1, 2]}))["ranks"] == [1]


def test_dumps_of_a_healthy_job_give_no_finding(capsys):
    entries = [[entry("0", 3, state="completed")]] * 2
    assert reported(capsys, write_dumps("dumps", entries, {"0": [0, 1]}))["findings"] == []


def test_a_pickle_runs_no_code_and_a_truncated_one_is_named(capsys):
    class Call:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    Path("dump_0").write_bytes(pickle.dumps({"entries": [Call()]}))
    assert "never runs code from a pickle" in refusal(capsys, "report", "dump_0")
    assert not Path("ran").exists()
    Path("dump_0").write_bytes(pickle.dumps({"entries": [entry("0", 1)]})[:-20])
    assert "dump_0 is not a whole Flight Recorder dump" in refusal(capsys, "report", "dump_0")
