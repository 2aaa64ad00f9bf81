"""Faults that are planted in a real job come first in its report. `scripts/bench_faults.py` plants many more."""

import re
import shutil

import campaign
import pytest
from harness import DEVICES, KIND, SIMULATED, rows, run, slow, slow_but_on_cuda, timing
from trace_format import Trace

import rankprof

pytestmark = slow_but_on_cuda

HEALTHY = [
    {"name": "pipeline", "layout": "pipeline"},
    {"name": "zigzag", "layout": "ring", "fault": "causal", "cured": True},
]
FAULTS = [
    {"name": "backward", "fault": "backward", "rank": 2},
    {"name": "barrier", "fault": "forward", "rank": 1, "barrier": True},
    {"name": "host", "fault": "host", "rank": 3},
    {"name": "item", "fault": "forward", "rank": 1, "reads_back": True},
    {"name": "stage", "layout": "pipeline", "fault": "stage", "rank": 1},
    {"name": "causal", "layout": "ring", "fault": "causal"},
    {"name": "link", "layout": "lone ring", "fault": "link", "rank": 2, "direction": -1, "size": 0.5},
    {"name": "gc", "fault": "gc", "since": 2},
    {"name": "oom", "fault": "oom", "rank": 1, "since": 8},
]
DISTURBED = {"name": "disturbed", "layout": "hybrid", "fault": "forward", "rank": 0, "disturbed": 2, "iterations": 14}
BY_NAME = {case["name"]: case for case in FAULTS}
# Each fault with the case that lacks it. Their work is longer, since a busy host delays two runs by different amounts.
CURED = {"backward": "ddp", "stage": "pipeline", "causal": "zigzag"}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    if KIND != "cpu" and DEVICES < campaign.RANKS:
        pytest.skip("needs 4 devices")
    cases = [{"iterations": 11, **case} for case in ({"name": "ddp"}, *HEALTHY, DISTURBED, *FAULTS)]
    for case in cases:
        case["time_scale"] = 3 if case["name"] in (*CURED, *CURED.values()) else 1
    return run(
        campaign.command(cases),
        tmp_path_factory.mktemp("blame"),
        {**campaign.slow_link(BY_NAME["link"]), "DEVSIM_HOT": 2},
        check=False,
    )


@pytest.mark.parametrize("name", BY_NAME)
@timing
def test_the_first_finding_is_the_planted_fault(job, name):
    if name == "link" and KIND != "cpu" and not SIMULATED:
        pytest.skip("a real link cannot be slowed")
    assert campaign.first_finding(campaign.report(job.folder / name), BY_NAME[name]) == campaign.expected(BY_NAME[name])


@pytest.mark.parametrize("name", ["ddp", "pipeline", "zigzag"])
@timing
def test_a_healthy_run_blames_no_one_and_its_replay_takes_as_long(job, name):
    report = campaign.report(job.folder / name)
    assert campaign.kinds_found(report) == []
    assert report["replay"]["replayed_ms"] == pytest.approx(
        report["replay"]["measured_ms"], rel=0.02 if SIMULATED else 0.1
    )


@pytest.mark.parametrize(("name", "cured"), CURED.items())
@timing
def test_the_predicted_gain_is_that_of_removing_the_fault(job, name, cured):
    faulty, healthy = (campaign.report(job.folder / each) for each in (name, cured))
    real = faulty["phases"]["train"]["iteration_ms"]["median"] / healthy["phases"]["train"]["iteration_ms"]["median"]
    assert faulty["findings"][0]["slowdown"] == pytest.approx(real, rel=0.05 if SIMULATED else 0.15)


@pytest.mark.parametrize(("name", "missing"), [("backward", 2), ("stage", 1), ("stage", 3)])
@timing
def test_without_the_record_that_could_tell_nobody_is_blamed(job, name, missing):
    shutil.copytree(job.folder / name / "rankprof-latest", "run", ignore=shutil.ignore_patterns(f"*{missing}.jsonl"))
    assert campaign.report("run")["verdict"].startswith(
        f"Cannot tell who is to blame. There is no record of rank {missing}"
    )


@timing
def test_a_stage_is_not_blamed_for_one_slow_rank_and_another_that_is_often_disturbed(job):
    report = campaign.report(job.folder / "disturbed")
    assert "slow_stage" not in campaign.kinds_found(report) and not report["verdict"].startswith("Nothing is to blame")


@timing
def test_idle_ranks_of_a_causal_ring_are_no_slow_link(job):
    assert campaign.kinds_found(campaign.report(job.folder / "causal")) == ["ring_imbalance"]


@timing
def test_a_slow_rank_is_held_up_by_its_host_or_by_its_device(job):
    held = [
        campaign.report(job.folder / name)["findings"][0].get("held_up_by") for name in ("host", "backward", "item")
    ]
    assert held[:2] == ([None, None] if KIND == "cpu" else ["host", "device"])
    assert held[2] != "host"


@timing
def test_a_slow_rank_is_shown_with_its_hosts_load_and_its_devices_condition(job):
    finding = campaign.report(job.folder / "backward")["findings"][0]
    assert any(re.match(r"Its host uses \d+% of its CPU.* A peer's uses \d+% of", line) for line in finding["evidence"])
    if SIMULATED and KIND == "cuda":
        assert {
            "Its device runs at 1100 MHz, 91 C and 650 W. A peer's runs at 1980 MHz, 60 C and 650 W.",
            "Its device is throttled by heat and its board's limit.",
        } <= set(finding["evidence"])
        assert "cooling" in finding["advice"]


@pytest.mark.parametrize("name", ["causal", "stage"])
@timing
def test_the_timeline_is_valid_and_its_arrows_join_sends_to_receives(job, name):
    trace = Trace(job.folder / name)
    each_iteration = {"causal": 4 * 10, "stage": 3 * 16}[name]
    # A slow host gives fewer iterations detail. The ranks may not be aligned in the warm-up.
    timed = [row["iteration"] for row in rows(rankprof.load(job.folder / name), "iterations") if row["work_ms"]]
    on_all_ranks = sum(timed.count(number) == campaign.RANKS for number in set(timed) - {0, 1})
    assert 3 * each_iteration <= on_all_ranks * each_iteration <= len(trace.arrows) <= len(set(timed)) * each_iteration
    for sent, received in trace.arrows:
        assert (sent["name"], received["name"]) == (f"send to {received['pid'] - 1}", f"recv from {sent['pid'] - 1}")


@timing
def test_the_summary_names_the_rank_that_waited_least_and_the_command(job):
    assert "  Rank 2 waited least: " in job.stderr
    assert f"for the verdict, run: rankprof report {(job.folder / 'backward/rankprof-latest').resolve()}" in job.stderr


@timing
def test_a_job_that_ran_out_of_memory_leads_with_that(job):
    report = campaign.report(job.folder / "oom")
    assert (report["status"], report["findings"][0]["waiting_ranks"]) == ("out_of_memory", [0, 2, 3])
    assert report["verdict"].startswith("Rank 1 ran out of memory in train iteration 8 (forward, Model > block)")


@slow
@timing
def test_stages_that_are_slow_in_turn_are_each_blamed_for_their_own_iterations():
    if KIND == "cpu" or DEVICES < campaign.RANKS:
        pytest.skip("needs 4 devices")
    case = {"layout": "pipeline", "fault": "stage", "iterations": 100}
    turns = {"apart": [(1, 0, 41), (2, 60, 99)], "at once": [(1, 0, 39), (2, 40, 99)]}
    job = run(campaign.command([{**case, "name": name, "turns": each} for name, each in turns.items()]))
    now, earlier = campaign.report(job.folder / "apart")["findings"][:2]
    assert (now["stage"], now["iteration"], earlier["stage"]) == (2, 60, 1)
    assert "in iterations 2 to 41." in earlier["problem"]
    (earlier,) = (each for each in campaign.report(job.folder / "at once")["findings"] if each["stage"] == 1)
    assert int(re.search(r"at least in iterations 2 to (\d+)", earlier["problem"])[1]) <= 39


@slow
@timing
def test_a_stage_that_is_slow_in_every_other_iteration_has_its_mean_cost():
    if KIND == "cpu" or DEVICES < campaign.RANKS:
        pytest.skip("needs 4 devices")
    case = {"layout": "pipeline", "fault": "stage", "rank": 2, "every": 2, "iterations": 42}
    job = run(campaign.command([{**case, "name": "slow"}, {**case, "name": "cured", "cured": True}]))
    found = campaign.report(job.folder / "slow")["findings"][0]
    assert (found["kind"], found["stage"]) == ("slow_stage", 2)
    assert found["slowdown"] == pytest.approx(job.facts[0]["slow"] / job.facts[0]["cured"], rel=0.05)


@slow
@timing
def test_a_stage_or_a_link_that_turns_slow_late_is_named_with_that_iteration():
    """Only the CPU's links can be slowed in the middle of a run."""
    fault, layout, ranks = ("link", "ring", [2, 3]) if KIND == "cpu" else ("stage", "pipeline", [2])
    if KIND != "cpu" and DEVICES < campaign.RANKS:
        pytest.skip("needs 4 devices")
    case = {"name": "late", "layout": layout, "fault": fault, "rank": 2, "since": 50, "iterations": 70}
    found = campaign.report(run(campaign.command([case])).folder / "late")["findings"][0]
    assert (found["kind"], found["ranks"], found["iteration"]) == (f"slow_{fault}", ranks, pytest.approx(50, abs=1))
