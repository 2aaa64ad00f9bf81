"""The commonest failures name the rank, the cause and the line."""

import re
import sys

import campaign
import pytest
from harness import ON_CPU, finish, free_port, script, slow, start, timing, torchrun
from outputs import as_json

from rankprof.hooks.comms.dispatcher import can_hook_operators

ENV = {**ON_CPU, "RANKPROF": 1}


def report_of(fault, ranks, *arguments):
    torchrun(ranks, "mishaps.py", fault, 1, *arguments, env=ENV, check=False)
    return campaign.report("rankprof-runs")


@pytest.mark.parametrize(
    ("fault", "ranks", "words"),
    [
        ("uneven_batches", 3, "rank 1 ran out of data after 19 batches and went on to mishaps.py"),
        pytest.param(
            "never_starts",
            2,
            "rank 1 never reached the collective in which others wait, and is still at mishaps.py",
            marks=slow,
        ),
        pytest.param(
            "other_collective",
            2,
            r"called broadcast of 4 float32 values at .*\. Rank 0 called all_reduce .* in after\.",
            marks=slow,
        ),
        pytest.param(
            "other_size",
            2,
            r"all_reduce of 4,096 float32 values at .* all_reduce of 4 float32 values at .* in after\.",
            marks=slow,
        ),
        pytest.param(
            "workers_leak", 2, r"rank 1's DataLoader workers grew to .* by [789]\.\d MiB per iteration", marks=slow
        ),
        pytest.param("uneven_batches_in_one_group", 2, "after 19 batches", marks=slow),
        pytest.param("own_batches_end", 2, "rank 1 left the training loop after 19 iterations", marks=slow),
        ("gathers_alone_at_the_end", 3, r"rank 1 waited at mishaps.py.*ranks 0, 2 finished without it"),
        pytest.param("never_reduces", 3, "rank 1 never reached", marks=slow),
        pytest.param("other_size", 3, "4,096 float32", marks=slow),
        ("skips_a_batch", 2, r"3 float32 values at .*\. Rank 0 called all_reduce for DDP's gradients at .* in train\."),
        pytest.param("skips_a_batch", 3, "3 float32 values", marks=slow),
        pytest.param("logs_alone", 3, "of 1 float32 value at .* (DDP's gradients|another operation)", marks=slow),
        pytest.param("gathers_more", 3, "all_gather of 5 float32 values .* all_gather of 4 float32", marks=slow),
        pytest.param("other_root", 3, "rank 1 of the group as its root .* rank 0 of the group", marks=slow),
        pytest.param("other_dtype", 3, "4 float64 values .* 4 float32 values", marks=slow),
        pytest.param("peers_exit", 3, "rank 1 is stuck", marks=slow),
        pytest.param("peers_raise_anew", 3, "rank 1 is stuck", marks=slow),
        pytest.param("sets_no_key", 3, "rank 1 is stuck.*waited in the job's store", marks=slow),
        pytest.param("fails_before_its_barrier", 3, "handling an error of its own: KeyError: 'label'", marks=slow),
        pytest.param("cannot_save", 3, "Rank 1 crashed .* No space left on device", marks=slow),
    ],
)
@timing
def test_a_failure_names_the_rank_the_cause_and_the_line(fault, ranks, words):
    if fault in ("skips_a_batch", "logs_alone", "fails_before_its_barrier") and not can_hook_operators():
        pytest.skip("this PyTorch hides DDP's reductions")
    report, case = report_of(fault, ranks), {"fault": fault, "rank": 1}
    assert campaign.first_finding(report, case) == campaign.expected(case)
    assert re.search(words, " ".join([report["verdict"], *report["findings"][0]["evidence"]]))


@pytest.mark.parametrize("fault", ["uneven_batches", "never_starts", "other_size", "workers_leak"])
@slow
@timing
def test_without_the_fault_the_job_has_no_finding(fault):
    report = report_of(fault, 2, "--cured")
    assert (report["status"], report["findings"]) == ("finished", [])


@slow
def test_a_rank_that_is_only_late_leaves_one_run_and_nothing_else(tmp_path):
    report = report_of("starts_late", 2)
    assert (report["status"], report["phases"]["train"]["iterations"]) == ("finished", 18)
    assert sorted(path.name for path in (tmp_path / "rankprof-runs").iterdir()) == [report["run_id"], "latest"]


@slow
@timing
def test_a_workers_leak_is_found_before_it_kills_the_job():
    torchrun(1, "mishaps.py", "workers_leak", 5, env=ENV)
    finding = campaign.report("rankprof-runs")["findings"][0]
    assert (finding["kind"], finding["cause"]) == ("memory_growth", "host_memory")


CRASHES_EARLY = """
import os, sys, time, planted, torch, torch.distributed as dist
dist.init_process_group("gloo")
time.sleep(float(os.environ.get("START_UP_S", 0)))
def load(what):
    if what == sys.argv[1] and dist.get_rank() == 1:
        raise FileNotFoundError(what)
load("weights")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for _ in range(3):
    load("batch")
    model(torch.ones(4)).sum().backward()
    optimizer.step()
planted.finish()
"""


@pytest.mark.parametrize("what", ["weights", "batch"])
def test_a_rank_that_crashes_before_it_trains_is_named_and_is_one_attempt(what):
    torchrun(2, CRASHES_EARLY, what, env=ENV, check=False)
    finding = campaign.report("rankprof-runs")["findings"][0]
    assert (finding["kind"], finding["ranks"]) == ("crash", [1])
    assert finding["location"]["function"] == "load"
    torchrun(2, CRASHES_EARLY, "nothing", env=ENV)
    failed, finished = as_json("goodput", "rankprof-runs")["attempts"]
    assert f"FileNotFoundError: {what}" in failed["ended_by"]
    assert (failed["status"], finished["status"]) == ("crashed", "finished")


DIES_EARLY = """
import os, signal, sys, time, torch, torch.distributed as dist
from pathlib import Path
from rankprof.hooks.monitors import startup
dist.init_process_group("gloo")
def load():
    if sys.argv[1] == "memory":
        startup._MUCH_MEMORY_BYTES = 1
    while len(list(Path("rankprof-runs").glob("launch-*/*.sigterm"))) < 2:
        time.sleep(0.1)
    time.sleep(1.2)
    if dist.get_rank() == 1:
        os.kill(os.getppid() if sys.argv[2] == "SIGTERM" else os.getpid(), getattr(signal, sys.argv[2]))
    time.sleep(60)
if sys.argv[1] == "memory" or dist.get_rank() == 1:
    load()
dist.barrier()
"""


@timing
@pytest.mark.parametrize("why_recorded", ["memory", pytest.param("waiting", marks=slow)])
def test_a_rank_that_is_killed_before_it_trains_is_named_with_its_memory(why_recorded):
    torchrun(2, DIES_EARLY, why_recorded, "SIGKILL", env=ENV, check=False)
    (finding,) = campaign.report("rankprof-runs")["findings"]
    assert (finding["kind"], finding["ranks"], finding["stack"][-1].endswith("in load")) == ("crash", [1], True)
    assert re.search(r"Rank 1 was last seen to hold [\d.]+ MiB", " ".join(finding["evidence"]))


@slow
@timing
@pytest.mark.parametrize(("why_recorded", "found"), [("memory", []), ("waiting", [("late_start", [1])])])
def test_a_job_that_is_stopped_before_it_trains_has_not_crashed(why_recorded, found):
    torchrun(2, DIES_EARLY, why_recorded, "SIGTERM", env=ENV, check=False)
    report = campaign.report("rankprof-runs")
    assert (report["status"], [(each["cause"], each["ranks"]) for each in report["findings"]]) == ("stopped", found)


@slow
@timing
@pytest.mark.parametrize(("failing", "found"), [("raise KeyError('HF_TOKEN')", "crash"), ("os._exit(1)", "hang")])
def test_a_rank_that_fails_while_its_peers_wait_for_it_to_join_is_named(failing, found):
    source = f"""
        import os, time, torch.distributed as dist
        from pathlib import Path
        if os.environ["RANK"] == "1":
            while not list(Path("rankprof-runs").glob("launch-*/*.jsonl")):
                time.sleep(0.1)
            {failing}
        dist.init_process_group("gloo")
    """
    torchrun(2, source, env=ENV, check=False)
    (finding,) = campaign.report("rankprof-runs")["findings"]
    assert (finding["kind"], finding["ranks"]) == (found, [1])


@pytest.mark.parametrize("ends", [["weights", "nothing"], pytest.param(["weights", "batch", "nothing"], marks=slow)])
def test_launches_with_the_same_variables_each_keep_their_record_of_a_crash_before_training(ends):
    """Kubernetes gives a restarted job the same ones, as does torchrun across hosts."""
    env = {**ENV, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": 2, "START_UP_S": 1.2}
    job = script(CRASHES_EARLY)
    for what in ends:
        for process in [start([sys.executable, job, what], ".", {**env, "RANK": rank}) for rank in (0, 1)]:
            finish(process, ".", check=False)
    attempts = as_json("goodput", "rankprof-runs")["attempts"]
    assert [each["status"] for each in attempts] == [*["crashed"] * (len(ends) - 1), "finished"]
    for attempt, what in zip(attempts, ends[:-1]):
        assert f"FileNotFoundError: {what}" in attempt["ended_by"]
