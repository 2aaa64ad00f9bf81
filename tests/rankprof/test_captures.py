"""`RANKPROF_CAPTURE` and `metrics()`, in one process on the CPU."""

import shutil
import subprocess
import time
from pathlib import Path

import pytest
import torch
from harness import ON_CPU, planted, python, slow, timing, traced_names

import rankprof

CPU = [torch.profiler.ProfilerActivity.CPU]


def traced_spans():
    (path,) = Path("runs/rankprof-latest/captures").iterdir()
    return [name for name in traced_names(path) if name.startswith("pass ")]


def loop(count, also=lambda number: None):
    for number in rankprof.iterate(range(count)):
        with torch.profiler.record_function(f"pass {number}"):
            torch.ones(2).sum()
        also(number)


@pytest.mark.parametrize("text", ["4-6", " 4 \u2013 6\r"])
def test_the_variable_captures_its_iterations_and_they_are_not_timed(text, monkeypatch):
    monkeypatch.setenv("RANKPROF_CAPTURE", text)
    with rankprof.profile("runs"):
        list(rankprof.iterate(range(2), "eval"))
        loop(10)
    assert traced_spans() == ["pass 4", "pass 5", "pass 6"]
    timings = Path("runs/rankprof-latest/timings_pp1_world1_summary.txt").read_text()
    assert [line.split()[0] for line in timings.splitlines() if line.startswith("  iter_")] == [
        "iter_0",
        "iter_6",
        "iter_7",
    ]


@pytest.mark.parametrize(
    ("text", "allowed"), [("12-10", "a rising range"), ("3:5", "10-12"), ("0-5000", "at most 1000")]
)
def test_a_bad_range_gets_one_warning(text, allowed, monkeypatch, capsys):
    monkeypatch.setenv("RANKPROF_CAPTURE", text)
    with rankprof.profile("runs"):
        loop(14)
    assert capsys.readouterr().err.count(allowed) == 1
    assert not Path("runs/rankprof-latest/captures").exists()


def test_the_first_iterations_of_an_unmarked_script_can_be_captured():
    source = """
        import torch
        model = torch.nn.Linear(2, 2)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(6):
            model(torch.ones(2)).sum().backward()
            optimizer.step()
    """
    python(source, env={**ON_CPU, "RANKPROF": 1, "RANKPROF_CAPTURE": "0-2"})
    (path,) = Path("rankprof-runs/latest/captures").iterdir()
    assert traced_names(path).count("Optimizer.step#SGD.step") == 3


@pytest.mark.filterwarnings("ignore:.*clears events")
@pytest.mark.parametrize(
    ("wait", "warmup", "said"), [(0, 1, "is profiling itself"), (2, 4, "is profiling itself"), (5, 1, "ends early")]
)
def test_a_capture_stands_back_from_the_jobs_own_profiler(wait, warmup, said, monkeypatch, capsys):
    monkeypatch.setenv("RANKPROF_CAPTURE", "4-7")
    schedule = torch.profiler.schedule(wait=wait, warmup=warmup, active=9 - wait - warmup, repeat=1)
    with torch.profiler.profile(activities=CPU, schedule=schedule) as own, rankprof.profile("runs"):
        loop(9, lambda _: own.step())
    assert [each.name for each in own.events() if each.name.startswith("pass ")] == [
        f"pass {n}" for n in range(wait + warmup, 9)
    ]
    assert said in capsys.readouterr().err


def test_a_job_that_ends_during_a_capture_keeps_its_exit_status_and_leaves_the_trace():
    source = """
        import sys, torch
        model = torch.nn.Linear(2, 2)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for number in range(5):
            model(torch.ones(2)).sum().backward()
            with torch.profiler.record_function(f"pass {number}"):
                optimizer.step()
        sys.exit(7)
    """
    job = python(source, env={**ON_CPU, "RANKPROF": 1, "RANKPROF_DIR": "runs", "RANKPROF_CAPTURE": "3-50"}, check=False)
    assert (job.status, traced_spans(), rankprof.load("runs").status) == (7, ["pass 3", "pass 4"], "crashed")


@timing
def test_metrics_are_the_latest_finished_iterations_in_the_open_phase():
    assert rankprof.metrics() == {}
    with rankprof.profile("runs"):
        seen = []
        for _ in rankprof.iterate(range(3)):
            seen.append(rankprof.metrics())
            time.sleep(0.04)
            rankprof.count(tokens=400)
            list(rankprof.iterate(range(5), "eval"))
        seen.append(rankprof.metrics())
    assert [each.get("iteration") for each in seen[:3]] == [None, 0, 1]
    assert seen[2]["iteration_ms"] == planted(40, "cpu")
    assert seen[2]["tokens_per_s"] == pytest.approx(400e3 / seen[2]["iteration_ms"])
    assert {type(value) for value in seen[3].values()} == {int, float}
    assert "flops_per_s" not in seen[2]


@pytest.mark.skipif(not shutil.which("promtool"), reason="needs Prometheus's promtool")
@timing
def test_a_hostile_phase_stays_a_label(monkeypatch):
    monkeypatch.setenv("RANKPROF_PROMETHEUS", "metrics")
    with rankprof.profile("runs"):
        for _ in rankprof.iterate(range(2), '"} 1\nx{a="\\ \udc80名'):
            rankprof.count(tokens=1, flops=1e12)
    (path,) = Path("metrics").iterdir()
    subprocess.run(["promtool", "check", "metrics"], input=path.read_bytes(), check=True)
    assert all(line.startswith(("# ", "rankprof_")) for line in path.read_text().splitlines())
    assert r'phase="\"} 1\nx{a=' in path.read_text()


@timing
def test_a_metrics_folder_that_cannot_be_written_gets_one_warning(monkeypatch, capsys):
    Path("file").touch()
    monkeypatch.setenv("RANKPROF_PROMETHEUS", "file/metrics")
    with rankprof.profile("runs"):
        loop(3)
    assert capsys.readouterr().err.count("cannot write metrics in") == 1
    assert rankprof.load("runs").status == "finished"


@slow
def test_on_the_cpu_a_captures_own_memory_is_not_in_the_peak():
    source = """
        import torch
        model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(300)))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(10):
            model(torch.ones(8)).sum().backward()
            optimizer.step()
    """
    peaks = []
    for number, capture in enumerate((None, "3-6", "0-2")):
        job = python(source, folder=str(number), env={"RANKPROF": 1, "RANKPROF_CAPTURE": capture})
        peaks += rankprof.load(job.folder / "rankprof-runs").table("ranks")["peak_bytes"]
    assert peaks == [peaks[0], pytest.approx(peaks[0], rel=0.02), None]
    assert "hides the job's own peak memory" in job.stderr
