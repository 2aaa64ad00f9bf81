"""One job is watched, captured and slowed as it runs. The tests follow each other in that order."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
from campaign import await_status, report
from harness import JOBS, ON_CPU, finish, rows, run, slow, start, timing, torchrun, torchrun_command, traced_names

import rankprof
from rankprof.analysis.runs.folders import Follower, find_runs
from rankprof.cli import main

RANKPROF = [sys.executable, "-m", "rankprof"]


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    folder = tmp_path_factory.mktemp("live")
    env = {**ON_CPU, "RANKPROF": 1, "RANKPROF_DIR": "runs", "RANKPROF_PROMETHEUS": "metrics"}
    process = start([*torchrun_command(4), JOBS / "steered.py"], folder, env)
    try:
        await_status(folder / "runs", "running", process)
        until(lambda: report(folder / "runs")["phases"].get("train", {}).get("iterations", 0) > 40)
        yield folder, process
    finally:
        (folder / "stop").touch()
        process.wait(120)


def until(condition, timeout_s=60):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.2)
    return result


def capture_ranks_1_and_3(folder):
    job = run([*RANKPROF, "capture", folder / "runs", "--ranks", "1,3", "--iterations", "2"])
    paths = sorted(map(Path, job.stdout.splitlines()))
    assert paths == sorted((folder / "runs/rankprof-latest").resolve().glob("captures/*"))
    assert [path.name[:10] for path in paths] == ["rank-00001", "rank-00003"]
    for path in paths:
        assert traced_names(path).count("Optimizer.step#SGD.step") == 2


@pytest.mark.skipif(not shutil.which("promtool"), reason="needs Prometheus's promtool")
def test_the_prometheus_files_pass_promtool(live):
    paths = until(lambda: len(found := sorted((live[0] / "metrics").glob("*.prom"))) == 4 and found)
    text = paths[3].read_text()
    subprocess.run(["promtool", "check", "metrics"], input=text, text=True, check=True)
    (forward,) = (line for line in text.splitlines() if 'rank="3",phase="train",part="forward"' in line)
    assert float(forward.split()[-1]) >= 0.02
    assert "rankprof_waiting_seconds{" in text


def test_the_prometheus_file_says_nothing_that_a_kill_would_make_false(live):
    text = until(lambda: "".join(path.read_text() for path in (live[0] / "metrics").glob("*-00000.prom")))
    (updated,) = (line for line in text.splitlines() if line.startswith("rankprof_updated_timestamp_seconds{"))
    assert (float(updated.split()[-1]), "rankprof_running" in text) == (pytest.approx(time.time(), abs=60), False)


@timing
def test_following_a_job_reads_only_what_is_new(live):
    def bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    follower = Follower(keep=10)
    before = sum(record.bytes_read for record in find_runs([live[0] / "runs"], follower=follower).runs[0].records)
    time.sleep(0.6)
    start_bytes = bytes_read()
    (job,) = find_runs([live[0] / "runs"], follower=follower).runs
    grown = sum(record.bytes_read for record in job.records) - before
    assert 0 < grown <= bytes_read() - start_bytes < grown + 4000 < before
    assert len(job.records[0].phases["train"]) == 10


@pytest.mark.skipif(not shutil.which("tmux"), reason="needs tmux")
@timing
def test_top_names_a_rank_that_turns_slow(live, tmp_path):
    def tmux(*arguments):
        return subprocess.check_output(["tmux", "-S", tmp_path / "tmux", *arguments], text=True)

    def screen():
        return tmux("capture-pane", "-p")

    tmux("new-session", "-d", "-x", "130", "-y", "24", "sh")
    try:
        tmux("send-keys", f"{' '.join(RANKPROF)} top {live[0] / 'runs'}; echo status $?", "Enter")
        assert "Rank 2" not in until(lambda: "peak MiB" in screen() and screen())
        (live[0] / "slow").touch()
        shown = until(lambda: screen().startswith("Rank 2 is slow in backward") and screen())
        assert f"> 2  {os.uname().nodename[:12]}" in shown
        tmux("send-keys", "q")
        assert "peak MiB" not in until(lambda: "status 0" in screen() and screen())
    finally:
        print(screen())
        tmux("kill-server")


@timing
@slow
def test_a_capture_traces_the_chosen_ranks_is_left_out_of_the_timings_and_changes_no_loss(live, capsys):
    folder, process = live
    capture_ranks_1_and_3(folder)
    (folder / "runs/rankprof-latest/capture-request").write_text("__import__('os').mkdir('ran')")
    time.sleep(3)
    (folder / "stop").touch()
    job = finish(process, folder)
    assert job.stderr.count("which is not a list of numbers") == 4
    assert not (folder / "ran").exists()
    recorded = rankprof.load(folder / "runs")
    captured = [row["iteration"] for row in rows(recorded, "iterations", rank=0, captured=True)]
    assert 4 <= len(captured) <= 6
    assert report(folder / "runs")["phases"]["train"]["iterations"] == len(job.facts[0]["losses"]) - 2 - len(captured)
    count = captured[-1] + 3
    bare = torchrun(4, "steered.py", env={**ON_CPU, "ITERATIONS": count})
    assert [facts["losses"][:count] for facts in job.facts.values()] == [
        facts["losses"] for facts in bare.facts.values()
    ]
    assert "rankprof_running{" in (text := (folder / "metrics/rankprof-00000.prom").read_text()) and '"0"} 0\n' in text
    assert main(["top", str(folder / "runs")]) == 0
    assert capsys.readouterr().out.count("finished") == 5
    assert main(["capture", str(folder / "runs")]) == 2
    assert "is finished, and only a running job can be captured" in capsys.readouterr().err
