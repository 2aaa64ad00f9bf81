"""Every job leaves its files, however long it ran and however it ended. They are what `rankprof export` gives."""

import os
import random
import signal
import sys
import time
from pathlib import Path

import pytest
from harness import (
    ON_CPU,
    SLOW,
    csv_values,
    exported,
    finish,
    rows,
    run_folder,
    script,
    start,
    timing,
    torchrun,
    torchrun_command,
)

import rankprof
from rankprof.cli import main

TABLES = {"peak_memory.csv", "step_time_summary.csv"}
RINGS = {"ring_attention_profile.txt", "ring_attention_profile.json"}


def ring_pass(steps):
    with rankprof.ring_pass() as ring:
        for index in range(steps):
            with ring.step() as step, step.compute((0, index)):
                pass


def exported_afterwards(*folders):
    assert main(["export", *map(str, folders), "-o", "afterwards"]) == 0
    return {path.name: path.read_text() for path in Path("afterwards").rglob("*.*")}


@timing
def test_a_long_job_leaves_its_files_and_its_summary(capsys):
    with rankprof.profile("runs"):
        for _ in rankprof.iterate(range(60_000)):
            ring_pass(1)
    assert (run_folder("runs") / "rank-00000.jsonl").stat().st_size > 4 << 20
    files = exported("runs")
    assert set(files) == {*TABLES, *RINGS, "timings_pp1_world1_summary.txt"}
    assert files["timings_pp1_world1_summary.txt"].count("  iter_") == 60_000 - 2
    assert "over 59998 iterations" in capsys.readouterr().err.replace(",", "")
    assert files == exported_afterwards("runs")


@pytest.mark.parametrize("seed", range(60 if SLOW else 6))
def test_the_jobs_files_are_those_of_the_whole_record(seed):
    chance = random.Random(seed)
    with rankprof.profile("runs", warmup=chance.randrange(4)):
        for _ in range(chance.randint(2, 4)):
            for number in rankprof.iterate(range(chance.randrange(5, 120)), chance.choice(["train", "eval", "a b"])):
                ring_pass(chance.randint(1, 3))
                time.sleep(chance.choice([0, 0, 0.002]))
                if number > 5 and chance.random() < 0.01:
                    break
    files = exported("runs")
    assert set(files) >= TABLES | RINGS
    assert files == exported_afterwards("runs")


ENDLESS = """
    import os, time, planted, torch
    planted.start()
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for number in range(10**9):
        model(torch.ones(2)).sum().backward()
        time.sleep(0.01)
        optimizer.step()
        if number == 250:
            open("far", "w").close()
"""


@pytest.mark.parametrize("ranks", [2, 1], ids=["torchrun", "no launcher"])
@timing
def test_a_job_that_its_scheduler_stops_leaves_its_files(ranks):
    command = torchrun_command(ranks) if ranks > 1 else [sys.executable]
    process = start([*command, script(ENDLESS)], ".", {**ON_CPU, "RANKPROF": 1})
    try:
        deadline = time.monotonic() + 120
        while not (Path("far").exists() and "step_time_summary.csv" in exported("rankprof-runs")):
            assert time.monotonic() < deadline
            time.sleep(0.1)
    finally:
        process.terminate()
    job, files = finish(process, ".", check=False), exported("rankprof-runs")
    assert set(files) == {*TABLES, f"timings_pp1_world{ranks}_summary.txt"}
    assert len(csv_values("rankprof-runs", "peak_memory.csv")) == ranks
    if ranks > 1:
        assert job.said == ["rankprof: world2, 2 ranks on cpu, stopped"]
        assert (
            files["timings_pp1_world2_summary.txt"]
            == exported_afterwards("rankprof-runs")["timings_pp1_world2_summary.txt"]
        )
    else:
        assert job.status == -signal.SIGTERM


@timing
def test_nodes_that_share_no_folder_say_how_to_join_them():
    source = """
        import os, time, planted, rankprof
        planted.start()
        with rankprof.profile(f"node{os.environ['RANK']}"):
            for _ in rankprof.iterate(range(6)):
                time.sleep(0.01 + 0.03 * int(os.environ["RANK"]))
        planted.finish()
    """
    job = torchrun(2, source, env=ON_CPU)
    assert job.stderr.count("join the copies with:\n  rankprof export node0/") == 2
    assert set(exported("node0")) == {"peak_memory.csv"}  # alone, it cannot know the slowest rank's time
    files = exported_afterwards("node0", "node1")
    slow = [row["time_ms"] for row in rows(rankprof.load("node0", "node1"), "iterations", rank=1, warmup=False)]
    assert float(files["step_time_summary.csv"].split(",")[-1]) == pytest.approx(sum(slow) / 4)
    assert os.listdir("afterwards").count("timings_pp1_world2_summary.txt") == 1


def test_a_rank_that_only_runs_a_teacher_leaves_the_run_whole():
    source = """
        import planted, torch, torch.distributed as dist
        planted.start()
        model, x = torch.nn.Linear(2, 2), torch.ones(2)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(8):
            if dist.get_rank():
                with torch.no_grad():
                    dist.send(model(x), 0)
            else:
                dist.recv(x, 1)
                model(x).sum().backward()
                optimizer.step()
            dist.barrier()
        planted.finish()
    """
    torchrun(2, source, env={**ON_CPU, "RANKPROF": 1})
    assert [len(csv_values("rankprof-runs", name)) for name in sorted(TABLES)] == [2, 1]


@timing
def test_the_files_catch_up_after_the_disk_has_failed_for_a_while():
    with rankprof.profile("runs"):
        for number in rankprof.iterate(range(30)):
            time.sleep(0.1 if number < 20 else 0)
            if number in (8, 19):
                hidden, away = (run_folder("runs") / name for name in (".digests", "away"))
                hidden.rename(away) if number == 8 else away.rename(hidden)
    assert exported("runs") == exported_afterwards("runs")
