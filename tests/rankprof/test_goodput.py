"""`rankprof goodput` and `list`, and what `report` says of a job's wall time and earlier attempts."""

import collections
import json
import os
import random
import shutil
from pathlib import Path

import pytest
import torch
from cpu_loops import Sleepy, X, sgd
from harness import ON_CPU, python, slow, timing, torchrun
from outputs import as_json, printed, report_json
from records import write_rank

import rankprof
from rankprof.cli import main
from rankprof.schema import CRASHED, FINISHED, PARTS, End, Fact, Heartbeat, Incident, Iteration, Save

S = 10**9


def goodput(folder="runs"):
    return as_json("goodput", folder)


def seconds(found):
    return {name: round(share * found["wall_s"], 3) for name, share in found["shares"].items() if share > 1e-9}


def attempt(
    name, start_s, iterations, saves=(), status=CRASHED, loaded_s=None, idle_s=0, of_weights=(), facts=(), **header
):
    """It starts up for 10 s. Each iteration takes 1 s, and a save after one takes 2 s more."""
    lines, at_ns = [Fact("process_start_ns", -10 * S), *(Fact(*each) for each in dict(facts).items())], 0
    lines += [] if loaded_s is None else [Fact("loaded_files_ns", [10**18 + loaded_s * S])]
    for number in range(iterations):
        ns = (3 if number in saves else 1) * S
        lines += [Save(at_ns, 2 * S, True, number not in of_weights)] * (number in saves)
        lines += [Iteration("train", number, at_ns, ns, ns)]
        at_ns += ns
    if iterations in saves:
        lines.append(Save(at_ns, 2 * S, True, iterations not in of_weights))
        at_ns += 2 * S
    at_ns += idle_s * S
    lines += [Heartbeat(at_ns, idle_s * S, []), Incident(at_ns, "exception", "ValueError: no")] * (status == CRASHED)
    header = {"wall_ns": 10**18 + (start_s + 10) * S, "script": "train.py", **header}
    write_rank("runs", [*lines, End(at_ns, status, 1)], run_id=name, status=None, **header)


def test_work_after_the_last_checkpoint_is_lost_and_a_hang_is_told_apart():
    attempt("first", 0, 50, saves=(20, 40), idle_s=30, host="node7")
    attempt("second", 100, 30, saves=(20,), host="node7")
    attempt("third", 150, 40, status=FINISHED)
    found = goodput()
    assert seconds(found) == {
        **{"training": 100, "lost_work": 20, "startup": 30, "checkpointing": 6, "hanging": 30},
        "between_attempts": 14,
    }
    assert [each["status"] for each in found["attempts"]] == ["crashed", "crashed", "finished"]
    assert "ValueError: no" in found["attempts"][0]["ended_by"]
    assert found["recurring_hosts"] == {"node7": 2}
    assert found["best_checkpoint_interval_s"] == pytest.approx((2 * 2 * 60) ** 0.5, abs=1e-3)
    assert found["checkpoint_interval_s"] == pytest.approx(20)
    assert "They took 21% or more." in " ".join(printed("goodput", "runs").split())
    assert "Host node7 failed first in 2 attempts" in printed("goodput", "runs")
    assert "This job had 2 earlier attempts (crashed, crashed)" in printed("report", "runs")


@pytest.mark.parametrize(
    ("part", "error_s", "end_s", "after"),
    [
        ("forward", 0.5, 2, {"lost_work": 10.5, "other": 1.5}),
        ("checkpoint", 40, 41, {"lost_work": 10, "checkpointing": 40, "other": 1}),
        ("forward", 0.5, 41, {"lost_work": 10, "hanging": 41}),
    ],
    ids=["shutting down", "a save that is cut short", "no end for long"],
)
def test_the_time_after_a_failed_attempts_last_iteration_goes_to_what_it_did(part, error_s, end_s, after):
    lines = [Iteration("train", number, number * S, S, S) for number in range(10)]
    error_ns = round((10 + error_s) * S)
    lines += [Heartbeat(error_ns, 0, [], "train", 10, part), Incident(error_ns, "exception", "OSError: disk full")]
    write_rank("runs", [*lines, End((10 + end_s) * S, CRASHED, 1)], status=None)
    assert seconds(goodput()) == after


def test_a_hang_before_training_is_start_up_until_the_last_rank_waits():
    for rank, (idle_s, frame) in enumerate(
        [(50, "torch/distributed/rendezvous.py:1 in f"), (55, "train.py:9 in load")]
    ):
        lines = [Fact("starting", True), Heartbeat(60 * S, idle_s * S, [], stack=(frame,))]
        lines += [Incident(60 * S, "exception", "RuntimeError: Wait timeout"), End(60 * S, CRASHED, None)] * (rank == 0)
        write_rank("runs", lines, rank=rank, world_size=2, status=None, wall_ns=10**18)
    assert seconds(found := goodput()) == {"startup": 10, "hanging": 50}
    assert "rank 1 never reached the collective" in found["attempts"][0]["ended_by"]


@pytest.mark.parametrize(
    ("of_weights", "last_of_weights", "interval_s", "lost_s"),
    [((5, 25, 30, 45), (), 20, 10), ((5, 20, 25, 30, 40, 45), (), 5, 5), ((5, 20, 25, 30, 40, 45), (10,), 5, 5)],
    ids=["best models", "only its last save has the optimizer", "weights alone"],
)
def test_a_save_of_weights_alone_is_a_checkpoint_only_if_the_job_has_no_better(
    of_weights, last_of_weights, interval_s, lost_s
):
    attempt("first", 0, 50, saves=(5, 20, 25, 30, 40, 45), of_weights=of_weights)
    attempt("second", 100, 10, saves=(10,), of_weights=last_of_weights, status=FINISHED)
    found = goodput()
    assert (seconds(found)["lost_work"], seconds(found)["checkpointing"]) == (lost_s, 14)
    assert found["checkpoint_interval_s"] == pytest.approx(interval_s, rel=0.15)


def test_a_save_says_whether_it_holds_an_optimizers_state():
    model = Sleepy()
    with rankprof.profile("runs") as run:
        optimizer = sgd(model)
        weights, state = model.state_dict(), optimizer.state_dict()
        for value in (
            weights,
            {"model": weights, "optimizers": [state]},
            model,
            (model, optimizer),
            state,
            {"epoch": 1},
        ):
            model(X).sum().backward()
            optimizer.step()
            torch.save(obj=value, f="saved.pt")
    assert [each.has_optimizer for each in run.records[0].saves] == [False, True, False, True, True, False]


@pytest.mark.skipif(torch.__version__ < "2.3", reason="a distributed checkpoint needs a process group there")
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_says_whether_it_may_hold_an_optimizers_state():
    from torch.distributed import checkpoint

    class AppState:
        def state_dict(self):
            return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}

        def load_state_dict(self, state): ...

    model = Sleepy()
    with rankprof.profile("runs") as run:
        optimizer = sgd(model)
        states = model.state_dict(), {"model": model}, {"optimizer": optimizer.state_dict()}, {"app": AppState()}
        for number, state in enumerate(states):
            model(X).sum().backward()
            optimizer.step()
            checkpoint.save(state, checkpoint_id=f"saved{number}")
    assert [each.has_optimizer for each in run.records[0].saves] == [False, False, True, True]


def test_the_file_that_was_loaded_says_which_checkpoint_the_job_resumed_from():
    attempt("first", 0, 50, saves=(20, 40))
    attempt("second", 100, 30, saves=(20,))
    attempt("third", 200, 40, status=FINISHED, loaded_s=32)
    assert (seconds(goodput())["training"], seconds(goodput())["lost_work"]) == (60, 60)


@pytest.mark.parametrize(("loaded_s", "notes"), [(None, [True]), (52, [])])
def test_goodput_is_an_upper_bound_if_the_last_checkpoint_is_only_assumed(loaded_s, notes, capsys):
    attempt("first", 0, 50, saves=(20, 40))
    attempt("second", 100, 10, status=FINISHED, loaded_s=loaded_s)
    assert seconds(found := goodput())["lost_work"] == 10
    assert ["which checkpoint attempt 2 loaded" in each for each in found["notes"]] == notes
    assert main(["goodput", "runs", "--html", "page.html"]) == 0
    said = ["Goodput is at most" in text for text in (capsys.readouterr().out, Path("page.html").read_text())]
    assert [found["is_upper_bound"], *said] == [bool(notes)] * 3


@pytest.mark.parametrize(("has_optimizer", "lost_s"), [(False, 30), (True, 10)])
def test_weights_say_where_a_job_resumed_unless_it_also_restored_an_optimizer(has_optimizer, lost_s):
    attempt("first", 0, 50, saves=(20, 40))
    facts = {"mapped_files_ns": [10**18 + 32 * S], "restored_optimizer": has_optimizer}
    attempt("second", 100, 10, status=FINISHED, facts=facts)
    assert (seconds(goodput())["lost_work"], goodput()["is_upper_bound"]) == (lost_s, has_optimizer)


def test_work_is_kept_up_to_the_start_of_a_save_whose_file_is_written_later():
    attempt("first", 0, 50, saves=(20, 40))
    attempt("second", 100, 10, status=FINISHED, loaded_s=60)
    assert seconds(goodput())["lost_work"] == 10


@pytest.mark.parametrize("status", [CRASHED, FINISHED])
@pytest.mark.parametrize("saves", [(), (20, 40)])
def test_the_optimizers_count_says_where_the_job_resumed_though_the_file_is_a_copy(status, saves):
    attempt("first", 0, 50, saves, status, facts={"earlier_updates": 1000})
    attempt("second", 100, 10, status=FINISHED, loaded_s=105, facts={"restored_updates": 1020})
    assert (seconds(goodput())["training"], seconds(goodput())["lost_work"]) == (30, 30)


@pytest.mark.parametrize(("restored", "loaded_s"), [(1000, 105), (1100, 105), (1020, -5)])
def test_a_finished_run_is_no_attempt_of_one_that_loads_some_other_state(restored, loaded_s):
    attempt("first", 0, 50, (20, 40), FINISHED, facts={"earlier_updates": 1000})
    attempt("second", 100, 10, status=FINISHED, loaded_s=loaded_s, facts={"restored_updates": restored})
    assert len(goodput()["attempts"]) == 1


@pytest.mark.parametrize(
    ("restored", "training_s", "note"), [(True, 60, "is not known"), (False, 10, "counts as lost")]
)
def test_a_note_says_when_no_checkpoint_was_seen(restored, training_s, note):
    attempt("first", 0, 50)
    attempt("second", 100, 10, status=FINISHED, facts={"restored_optimizer": restored})
    assert seconds(goodput())["training"] == training_s
    assert [note in each for each in goodput()["notes"]] == [True]


@pytest.mark.parametrize(("loads", "lost_s"), [(1, 15), (3, 0)], ids=["a rollback", "states that take turns"])
def test_a_rollback_inside_a_run_loses_the_work_since_its_checkpoint(loads, lost_s):
    rollbacks = [[(41 + each) * S, 10**18 + 33 * S] for each in range(loads)]
    attempt("only", 0, 50, (10, 20, 30, 40), FINISHED, facts={"rollbacks": rollbacks})
    assert (seconds(goodput()).get("lost_work", 0), seconds(goodput())["training"]) == (lost_s, 50 - lost_s)


@pytest.mark.parametrize("waits_in", ["a save", "an evaluation"])
def test_a_host_that_runs_ahead_and_then_waits_for_its_device_is_training(waits_in):
    """An epoch is 30 iterations of 1 s, which the host queues in no time. What follows it takes 5 s."""
    ms, lines, parts_ns = 10**6, [], (0,) * len(PARTS)
    for number in range(60):
        at_ns = number // 30 * 35 * S + number % 30 * ms
        if number == 30:
            at_ns = 30 * ms
        own_ns = (6 if number == 30 and waits_in == "a save" else 1) * S
        lines.append(Iteration("train", number, at_ns, ms, own_ns, parts_ns=parts_ns))
    for epoch, at_ns in enumerate((31 * ms, 35 * S + 31 * ms)):
        ns = (epoch + 1) * 35 * S - at_ns
        evaluation = Iteration("eval", epoch, at_ns, ns, 5 * S, parts_ns=parts_ns)
        lines.append(Save(at_ns, ns, True) if waits_in == "a save" else evaluation)
    write_rank("runs", [*lines, End(70 * S, FINISHED, 1)], status=None)
    expected = {"training": 60, "checkpointing" if waits_in == "a save" else "evaluation": 10}
    assert {name: ns for name, ns in seconds(goodput()).items() if ns > 0.1} == pytest.approx(expected, abs=0.1)


TRAVELS = """
import io, pickle, shutil, sys, time, torch
model = torch.nn.Linear(4, 4)
optimizer, number, is_first = torch.optim.{}(model.parameters()), 0, sys.argv[1] == "1"
def save(state, name): {}
def load(name): return {}
def resume():
    optimizer.load_state_dict(load("10"))
    return 10
number = 0 if is_first else resume()
while number < 20:
    model(torch.ones(4)).sum().backward()
    time.sleep(0.03)
    optimizer.step()
    number += 1
    if number in (5, 10, {}):
        save(optimizer.state_dict(), str(number))
    if number == 20 and is_first and sys.argv[2] == "True":
        number, is_first = resume(), False
sys.exit(is_first)
"""
WITH_TORCH = "torch.save(state, name)"
IN_MEMORY = "torch.save(state, held := io.BytesIO()); open(name, 'wb').write(held.getvalue())"


@timing
@pytest.mark.parametrize(
    ("program", "rolls_back"),
    [
        (("Adam", "pickle.dump(state, open(name, 'wb'))", "pickle.load(open(name, 'rb'))", 15), False),
        (("Adam", WITH_TORCH, "torch.load(shutil.copy(name, 'copy'))", 15), False),
        (("Rprop", WITH_TORCH, "torch.load(name)", 15), True),
        (("Adam", IN_MEMORY, "torch.load(io.BytesIO(open(name, 'rb').read()))", 10), False),
    ],
    ids=["pickled", "copied", "rolled back", "uploaded"],
)
def test_however_a_checkpoint_travels_only_the_work_after_it_is_lost(program, rolls_back):
    for is_first in (1,) if rolls_back else (1, 0):
        env = {**ON_CPU, "RANKPROF": 1}
        python(TRAVELS.format(*program), is_first, rolls_back, env=env, check=rolls_back or not is_first)
    found = seconds(goodput("rankprof-runs"))
    assert found["lost_work"] / found["training"] == pytest.approx(0.5, abs=0.1)
    assert ("checkpointing" in found) == ("pickle" not in program[1])


RESUMES = """
import io, sys, time, torch
model = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
{}
for number in range(10):
    model(torch.ones(4)).sum().backward()
    time.sleep(0.02)
    optimizer.step()
    if number == 7:
        torch.save(optimizer.state_dict(), "state.pt")
sys.exit(int(sys.argv[1]))
"""


@pytest.mark.parametrize(
    ("loading", "began_again"),
    [
        ("torch.load('base.pt')", True),
        ("optimizer.step(); torch.load('state.pt')", False),
        ("torch.load(io.BytesIO(open('state.pt', 'rb').read()))", False),
    ],
)
def test_an_attempt_that_loads_no_checkpoint_loses_all_the_work_before_it(loading, began_again):
    torch.save({}, "base.pt")
    os.utime("base.pt", (0, 0))
    for status, line in ((1, ""), (0, loading)):
        python(RESUMES.format(line), status, env={**ON_CPU, "RANKPROF": 1}, check=not status)
    found = goodput("rankprof-runs")
    assert (found["attempts"][0]["shares"]["training"] == 0) == began_again
    assert any("Attempt 2 loaded none of the job's checkpoints" in note for note in found["notes"]) == began_again


def test_runs_of_other_jobs_are_left_out():
    attempt("finished before", 0, 10, status=FINISHED)
    attempt("other script", 50, 10, script="other.py")
    attempt("resumed from", 100, 10, saves=(9,), status=FINISHED)
    attempt("side by side", 195, 50)
    attempt("last", 200, 10, status=FINISHED, loaded_s=121)
    found = goodput()
    assert [each["run_id"] for each in found["attempts"]] == ["resumed from", "last"]
    assert found["notes"] == ["3 other runs in the folder did not train as part of this job."]
    listed = json.loads(printed("list", "runs", "--json"))["runs"]
    assert [(each["run_id"], each["status"], each["wall_s"]) for each in listed[:2]] == [
        ("finished before", "finished", 20),
        ("other script", "crashed", 20),
    ]


@pytest.mark.parametrize("seed", range(10))
def test_the_shares_of_any_attempts_sum_to_the_wall_time(seed):
    chance, start_s = random.Random(seed), 0
    for number in range(chance.randint(1, 4)):
        iterations, idle_s = chance.randint(0, 30), chance.choice((0, 1, 40))
        saves = chance.sample(range(iterations), iterations // 8)
        attempt(f"run{number}", start_s, iterations, saves, idle_s=idle_s)
        end_s = start_s + 10 + iterations + 2 * len(saves) + idle_s
        start_s = end_s + chance.randint(0, 20)
    found = goodput()
    assert (found["wall_s"], sum(found["shares"].values())) == (end_s, pytest.approx(1))
    assert min(found["shares"].values()) >= 0


@pytest.mark.parametrize("name", ["goodput", "list"])
def test_a_folder_without_runs_gets_the_cause(name, capsys):
    Path("empty/run").mkdir(parents=True)
    for path, cause in (("nowhere", "does not exist"), ("empty", "holds no")):
        assert main([name, path]) == 2 and cause in capsys.readouterr().err
    Path("empty/run/rank-00000.jsonl").write_text("text\n")
    assert main([name, "empty"]) == 2 and "is not a rankprof record" in capsys.readouterr().err


@timing
@slow
def test_a_job_that_is_killed_twice_has_the_shares_of_its_own_log():
    torchrun(2, "restarts.py", env={**ON_CPU, "RANKPROF": 1}, options=("--max-restarts", "2"))
    log = [line.split(maxsplit=1) for line in Path("log.txt").read_text().splitlines()]
    times_s = collections.Counter()
    for place, ((began_s, what), (ended_s, following)) in enumerate(zip(log, log[1:])):
        if what.startswith("iteration"):
            is_repeated = any(later == what for _, later in log[place + 1 :])
            what = "between_attempts" if following == "startup" else "lost_work" if is_repeated else "training"
        times_s[what] += float(ended_s) - float(began_s)
    shutil.copytree("rankprof-runs", "copied", copy_function=shutil.copy)
    for found in (goodput("rankprof-runs"), goodput("copied")):
        assert [each["status"] for each in found["attempts"]] == ["crashed", "crashed", "finished"]
        assert found["wall_s"] == pytest.approx(sum(times_s.values()), rel=0.02)
        planted = {name: times_s[name] / sum(times_s.values()) for name in found["shares"]}
        assert found["shares"] == pytest.approx(planted, abs=0.03)
    last = report_json("rankprof-runs")
    assert [each["status"] for each in last["earlier_attempts"]] == ["crashed", "crashed"]
    assert last["shares"]["checkpointing"] * last["wall_s"] == pytest.approx(0.6, abs=0.1)  # the second ends the run
