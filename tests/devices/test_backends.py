"""Waiting is never taken for work, and one rank's own transfers are never taken for its peer's lateness."""

import json

import pytest
import torch
from harness import KIND, SIMULATED, median, planted, rows, timing, torchrun

import rankprof
from rankprof.cli import main

ON_SIMULATED_CUDA = SIMULATED and KIND == "cuda"
cuda_only = pytest.mark.skipif(not ON_SIMULATED_CUDA or torch.__version__ < "2.14", reason="needs simulated CUDA")


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    more = ["behind_its_own_send", "newer_operations", "many_streams"] * ON_SIMULATED_CUDA
    return torchrun(2, "backends.py", "late_for_buffers", *more, folder=tmp_path_factory.mktemp("backends"))


def report(folder, capsys):
    assert main(["report", str(folder), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


@timing
def test_a_rank_0_that_is_late_for_ddps_buffers_is_the_one_to_blame(job, capsys):
    findings = report(job.folder / "late_for_buffers", capsys)["findings"]
    assert [(each["kind"], each["ranks"]) for each in findings if each["ranks"]] == [("slow_rank", [0])]
    run = rankprof.load(job.folder / "late_for_buffers")
    assert median(run, "transfers", "exposed_ms", rank=1, kind="broadcast") == planted(30)


@timing
@cuda_only
def test_time_behind_a_ranks_own_transfer_is_neither_the_peers_nor_the_wires(job):
    run = rankprof.load(job.folder / "behind_its_own_send")
    found = [median(run, "transfers", f"{column}_ms", rank=0, kind="recv") for column in ("time", "peer", "wire")]
    assert found == [planted(32), planted(0), planted(8)]


@timing
@cuda_only
def test_the_waits_of_torchs_newer_operations_are_not_work(job):
    run = rankprof.load(job.folder / "newer_operations")
    assert [row["kind"] for row in rows(run, "transfers", rank=0, iteration=5)][1:] == ["all_to_all", "recv", "gather"]
    assert median(run, "iterations", "waiting_ms", rank=0) == planted(60)


@timing
@cuda_only
def test_no_stream_of_ours_holds_up_a_job_that_fills_the_work_queues(job):
    assert median(rankprof.load(job.folder / "many_streams"), "iterations", "time_ms") == planted(60)


@cuda_only
def test_ranks_that_the_watchdog_aborts_are_not_taken_for_the_cause(capsys):
    env = {"GROUP_TIMEOUT_S": 6, "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": 100, "TORCH_NCCL_COORD_CHECK_MILSEC": 100}
    assert "Watchdog caught" in torchrun(2, "backends.py", "stuck_at_the_start", env=env, check=False).stderr
    finding = report("stuck_at_the_start", capsys)["findings"][0]
    assert (finding["kind"], finding["ranks"], finding["waiting_ranks"]) == ("hang", [1], [0])
