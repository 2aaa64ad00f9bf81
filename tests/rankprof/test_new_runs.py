"""A process that trains more than once, a notebook, and the status that a script exits with."""

import time

import pytest
import torch
from harness import csv_values, median, planted, python, slow, timing
from torch import nn

import rankprof
from rankprof.cli import main

ON = {"RANKPROF": 1}
TRAIN = """
import time, torch
def train(ms, iterations=6):
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(iterations):
        loss = model(torch.ones(1, 2)).sum()
        time.sleep(ms / 1e3)
        loss.backward()
        optimizer.step()
"""


def runs_in(root):
    folders = {path.parent.resolve() for path in root.glob("*/rank-00000.jsonl")}
    return sorted(map(rankprof.load, folders), key=lambda run: run.records[0].header.wall_ns)


def test_later_runs_stay_beside_the_first_when_the_job_changes_directory(tmp_path):
    python(f"{TRAIN}\nimport os\nfor name in 'ab': os.mkdir(name); os.chdir(name); train(0)", env=ON)
    assert len(runs_in(tmp_path / "rankprof-runs")) == 2


@timing
@pytest.mark.parametrize("loop", [range, lambda count: rankprof.iterate(range(count))], ids=["detected", "marked"])
@pytest.mark.parametrize("built_first", [False, True])
def test_a_new_model_and_optimizer_begin_a_new_run(loop, built_first):
    def build():
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
        return model, torch.optim.SGD(model.parameters(), lr=0.1)

    with rankprof.profile("runs") as results:
        pairs = [build(), build()] if built_first else iter(build, None)
        for ms, (model, optimizer) in zip((40, 80), pairs):
            for _ in loop(6):
                loss = model(torch.ones(1, 2)).sum()
                time.sleep(ms / 1e3)
                loss.backward()
                optimizer.step()
            time.sleep(0.3)
        with pytest.raises(ValueError, match="only after its block"):
            results.table("iterations")
    assert [median(run, "iterations", "time_ms") for run in results.runs] == [planted(40, "cpu"), planted(80, "cpu")]
    for run in results.runs:
        table = run.table("iterations")
        assert (run.status, table["iteration"], max(table["time_ms"]) < 250) == ("finished", list(range(6)), True)
        assert set(run.table("modules")["module"]) == {"Sequential"}
    assert (results.id, results.folder.name) == (results.runs[1].id,) * 2


def test_a_new_optimizer_alone_or_a_model_that_joins_in_does_not_begin_a_new_run():
    with rankprof.profile("runs") as results:
        model, critic = nn.Linear(2, 2), nn.Linear(2, 2)
        of_critic = torch.optim.SGD(critic.parameters(), lr=0.1)
        for number in range(20):
            if number % 5 == 0:
                optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            output = model(torch.ones(2))
            (critic(output) if number > 12 else output).sum().backward()
            optimizer.step()
            if number > 12:
                of_critic.step()
    assert [len(run.table("iterations")["iteration"]) for run in results.runs] == [20]


def test_a_profile_that_is_off_says_that_it_has_no_results(monkeypatch):
    monkeypatch.setenv("RANKPROF", "0")
    with rankprof.profile("runs") as results:
        pass
    with pytest.raises(ValueError, match="recorded nothing"):
        results.table("iterations")


@timing
def test_in_a_notebook_a_run_ends_with_its_cell(tmp_path):
    pytest.importorskip("IPython")
    job = python(
        f"""
        import sys, rankprof
        from IPython.core.interactiveshell import InteractiveShell
        shell = InteractiveShell.instance()
        for cell in ({TRAIN!r}, "train(40)", "1 + 1", "train(80); 1 / 0"):
            shell.run_cell(cell)
            print("cell ended", file=sys.stderr)
        """,
        env={**ON, "IPYTHONDIR": tmp_path / "ipython"},
    )
    assert ["ms per iteration" in text for text in job.stderr.split("cell ended")] == [False, True, False, True, False]
    runs = runs_in(tmp_path / "rankprof-runs")
    assert [(run.status, median(run, "iterations", "time_ms")) for run in runs] == [
        ("finished", planted(40, "cpu")),
        ("crashed", planted(80, "cpu")),
    ]


@pytest.mark.parametrize(
    ("ending", "code", "status"),
    [
        ("raise SystemExit(1)", 1, "crashed"),
        pytest.param("raise SystemExit(143)", 143, "stopped", marks=slow),
        pytest.param("raise SystemExit", 0, "finished", marks=slow),
    ],
)
def test_a_bare_system_exit_gives_the_run_its_status(ending, code, status, capsys):
    job = python(f"{TRAIN}train(0)\n{ending}\n", env=ON, check=False)
    run = rankprof.load("rankprof-runs")
    assert (job.status, run.status, run.workload["script"]) == (code, status, "job.py")
    assert job.said[0].endswith("ended by SystemExit")
    assert len(csv_values("rankprof-runs", "step_time_summary.csv")) == 1
    main(["report", "rankprof-runs"])
    assert ("Nothing is to blame" in capsys.readouterr().out) <= (status != "crashed")
