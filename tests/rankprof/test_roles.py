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
from rankprof.schema import PARTS, End, Fact, Heartbeat, Incident, Iteration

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


def write_turns(workers_ms):
    """In each turn of 100 ms, the workers' calls begin at once, and the trainer works for the last 20 ms."""

    def write(name, role, lines):
        write_rank("runs", [Fact("role", role), *lines], run_id=name, wall_ns=10**18)

    ms, parts_ns = 10**6, tuple(20 * 10**6 * (part == "forward") for part in PARTS)
    turns = [(number, number * 100 * ms) for number in range(20)]
    for place, lengths_ms in enumerate(workers_ms):
        lengths_ns = [lengths_ms[number % len(lengths_ms)] * ms for number, _ in turns]
        write(f"worker{place}", "actor", [Iteration("inference", *turn, ns, ns) for turn, ns in zip(turns, lengths_ns)])
    write("trainer", "trainer", [Iteration("train", *turn, 100 * ms, 100 * ms, parts_ns=parts_ns) for turn in turns])


@pytest.mark.parametrize(
    ("workers_ms", "bounding", "words"),
    [
        ([[5]], None, "none is running for 75% of the time"),
        ([[30]], None, "none is running for 50% of the time"),
        ([[75], *[[1]] * 4], "actor", "rank 0 of run worker0, is busy for 75%"),
        ([[75 * (place == turn) + 1 for turn in range(5)] for place in range(5)], "actor", "is busy for 16%"),
    ],
    ids=["slow environments", "slow tools", "one slow worker", "another is slow each time"],
)
def test_the_role_that_bounds_a_job_is_the_one_that_the_trainer_waits_for(workers_ms, bounding, words):
    write_turns(workers_ms)
    found = report_json("runs")
    assert found["bounding_role"] == bounding and words in found["verdict"]


def test_a_worker_that_was_started_again_counts_as_one_process():
    ms, parts_ns = 10**6, tuple(20 * 10**6 * (part == "forward") for part in PARTS)
    calls = [Iteration("inference", at, at * 100 * ms, 75 * ms, 75 * ms) for at in range(20)]
    lines = [Fact("role", "actor"), *calls]
    died = Incident(2000 * ms, "exception", "RuntimeError: engine"), End(2000 * ms, "crashed", 1)
    write_rank("runs", [*lines, *died], run_id="died", status=None)
    write_rank("runs", lines, run_id="again", wall_ns=10**18 + 2100 * ms)
    turns = [Iteration("train", at, at * 100 * ms, 100 * ms, 100 * ms, parts_ns=parts_ns) for at in range(41)]
    write_rank("runs", [Fact("role", "trainer"), *turns], run_id="trainer")
    found = report_json("runs")
    actor = found["roles"][0]
    assert (actor["processes"], actor["busy"]) == (1, pytest.approx(0.75 * 39 / 40, abs=0.005))
    assert found["bounding_role"] == "actor"
    assert "Role actor failed in run died, and was started again" in found["verdict"]


@pytest.mark.parametrize("host_ms", [100, 1], ids=["in step", "a host runs ahead"])
def test_ranks_that_only_run_a_model_beside_the_trainers_are_a_role_and_no_evaluation(host_ms):
    ms, parts_ns = 10**6, tuple(20 * 10**6 * (part == "forward") for part in PARTS)
    for rank, (phase, ns) in enumerate([("train", 100 * ms), ("inference", 75 * ms)]):
        every_ns = (host_ms if rank else 100) * ms
        lines = [Iteration(phase, at, at * every_ns, min(ns, every_ns), ns, parts_ns=parts_ns) for at in range(20)]
        write_rank("runs", lines, rank=rank, world_size=2)
    found = report_json("runs")
    assert [(each["role"], each["busy"]) for each in found["roles"]] == [
        ("inference", pytest.approx(0.77, abs=0.03)),
        ("training", 0.2),
    ]
    assert (found["bounding_role"], found["shares"]["evaluation"]) == ("inference", 0)


@timing
def test_a_trainer_is_idle_while_its_forward_waits_for_another_role():
    job = """
        import multiprocessing, os, torch, planted

        def score(pipe):
            os.environ["RANKPROF_ROLE"] = "reward"
            model = planted.Block(80, 0)
            while pipe.recv():
                pipe.send(model(torch.ones(4, 16)).numel())

        if __name__ == "__main__":
            own, theirs = multiprocessing.Pipe()
            multiprocessing.get_context("spawn").Process(target=score, args=(theirs,)).start()
            model = planted.Block(10, 10)
            model.register_forward_hook(lambda *_: own.send(True) or own.recv() and None)
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            for _ in range(20):
                model(torch.ones(4, 16)).sum().backward()
                optimizer.step()
            own.send(False)
        """
    python(job, env={**ON, "RANKPROF_ROLE": "trainer"})
    found = report_json("rankprof-runs")
    assert found["bounding_role"] == "reward"
    assert [each["busy"] for each in found["roles"]] == pytest.approx([0.78, 0.21], abs=0.07)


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
