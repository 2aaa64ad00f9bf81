"""Processes that only run a model, under `RANKPROF=1`: servers, launchers, and roles beside a trainer."""

import json
import sys
import time
from pathlib import Path

import pytest
from harness import ON_CPU, exported, finish, python, rows, script, slow, start, timing
from outputs import printed, report_json
from records import write_rank

import rankprof
from rankprof.schema import Heartbeat, Iteration

ON = {**ON_CPU, "RANKPROF": 1}
TAKING_TURNS = """
    import os, time, torch, planted
    from pathlib import Path

    def wait_for(name):
        while not Path(name).exists():
            time.sleep(0.002)

    trains = os.environ["RANKPROF_ROLE"] == "trainer"
    model = planted.Block(10, 20) if trains else planted.Block(90, 0)
    optimizer = trains and torch.optim.SGD(model.parameters(), lr=0.1)
    for turn in range(12):
        wait_for(f"rollout-{turn}" if trains else f"update-{turn}")
        result = model(torch.ones(4, 16))
        if trains:
            result.sum().backward()
            optimizer.step()
        Path(f"update-{turn + 1}" if trains else f"rollout-{turn}").touch()
"""


@timing
def test_an_inference_job_that_waits_for_its_loader_is_told_so():
    job = python(
        """
        import time, torch, planted

        def collate(rows):
            time.sleep(0.02)
            return torch.ones(4, 16)

        model = planted.Block(30, 0)
        for batch in torch.utils.data.DataLoader(range(15), collate_fn=collate):
            model(batch)
        """,
        env=ON,
    )
    (found,) = report_json("rankprof-runs")["findings"]
    assert (found["kind"], found["slowdown"]) == ("data_loading", pytest.approx(50 / 30, rel=0.1))
    assert (
        "DataLoader" in (job.folder / found["location"]["file"]).read_text().splitlines()[found["location"]["line"] - 1]
    )


@timing
def test_roles_that_take_turns_form_one_job():
    job = script(TAKING_TURNS)
    Path("update-0").touch()
    for process in [start([sys.executable, job], ".", {**ON, "RANKPROF_ROLE": role}) for role in ("actor", "trainer")]:
        finish(process, ".")
    found = report_json("rankprof-runs")
    assert [(each["role"], each["busy"]) for each in found["roles"]] == [
        ("actor", pytest.approx(0.73, abs=0.04)),
        ("trainer", pytest.approx(0.25, abs=0.04)),
    ]
    assert (found["bounding_role"], found["findings"], list(found["phases"])) == ("actor", [], ["train"])
    assert found["verdict"].startswith("Role actor is the bottleneck")
    printed("timeline", "rankprof-runs", "-o", "both.json")
    events = json.loads(Path("both.json").read_text())["traceEvents"]
    assert [each["args"]["name"].split(" (")[0] for each in events if each["name"] == "process_name"] == [
        "rank 0 of trainer",
        "rank 0 of actor",
    ]
    (rollout,), (turn,) = (
        [each for each in events if each["name"] == f"{phase} 5"] for phase in ("inference", "train")
    )
    assert 0 < rollout["ts"] - turn["ts"] < 20_000  # it begins once the last update is over


@slow
def test_a_script_that_leaves_gradients_on_is_inference_and_its_loaders_workers_write_nothing():
    job = python(
        """
        import torch

        class Features(torch.utils.data.Dataset):
            def __len__(self):
                return 6

            def __getitem__(self, index):
                return model(torch.ones(2)).detach()

        model = torch.nn.Linear(2, 2)
        model(torch.ones(2)), model(torch.ones(2))
        for batch in torch.utils.data.DataLoader(Features(), num_workers=1):
            model(batch)
        """,
        env=ON,
    )
    assert job.said == ["rankprof: world1, 1 rank on cpu, finished"]
    assert len(rows(rankprof.load("rankprof-runs"), "iterations", phase="inference")) == 8
    assert "  iter_5\t" in exported("rankprof-runs")["timings_pp1_world1_summary.txt"]


@slow
def test_a_launcher_that_tries_its_model_writes_nothing():
    python(
        """
        import torch

        def train(rank):
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            for _ in range(4):
                model(torch.ones(2)).sum().backward()
                optimizer.step()

        model = torch.nn.Linear(2, 2)
        with torch.no_grad():
            for _ in range(5):
                model(torch.ones(2))
        torch.multiprocessing.start_processes(train, start_method="fork")
        """,
        env=ON,
    )
    assert [row["phase"] for row in rows(rankprof.load("rankprof-runs"), "iterations")] == ["train"] * 4
    assert len(list(Path("rankprof-runs").glob("2*"))) == 1


@pytest.mark.parametrize(("phase", "status"), [(None, "running"), ("inference", "hung")])
def test_a_server_that_rests_between_calls_has_not_hung(phase, status):
    calls = [Iteration("inference", number, 0, 10**7, 10**7) for number in range(5)]
    resting = Heartbeat(60 * 10**9, 60 * 10**9, [], phase, phase and 5)
    write_rank("runs", [*calls, resting], status=None, wall_ns=time.time_ns() - 60 * 10**9)
    assert rankprof.load("runs").status == status
