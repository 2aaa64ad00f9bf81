"""On Ascend, a thread of torch-npu's launches the kernels that the job has queued. It can be the one that is slow."""

import campaign
import pytest
from harness import median, needs_ascend, needs_simulator, timing, torchrun

import rankprof

pytestmark = [needs_ascend, needs_simulator, timing]

WAYS = "restarted", "reading", "running_ahead"  # the simulator counts on the stream that has done most work


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("launching")
    others = "keeping_its_lead", "many_collectives"
    return torchrun(1, "launching.py", *WAYS, *others, folder=folder, env={"SLOW_RANKS": "0"})


def test_reading_events_does_not_wait_for_the_task_queue(job):
    *launched, in_all = job.facts[0]["keeping_its_lead"]
    per_iteration = (in_all - launched[1]) / (len(launched) - 2)
    assert in_all - launched[-1] > 4 * per_iteration


@pytest.mark.parametrize("way", WAYS)
def test_the_idle_time_is_found_and_put_down_to_that_thread(job, way):
    report = campaign.report(job.folder / way)
    train = report["phases"]["train"]
    (finding,) = (each for each in report["findings"] if each["kind"] not in ("drift", "spike"))  # of a busy machine
    usual_ms = median(rankprof.load(job.folder / way), "iterations", "time_ms")
    paused_share = max(0, 1 - usual_ms / train["step_time_ms"])  # no sample is taken while the machine pauses
    idle_share = train["account_ms"]["idle"] / train["step_time_ms"]
    assert idle_share == pytest.approx(job.facts[0][way], abs=0.05 + paused_share)
    assert (finding["kind"], finding["cause"], finding.get("location")) == ("host_bound", "launching", None)


def test_a_short_run_is_mostly_timed_without_the_detail_that_would_slow_that_thread(job):
    detailed = rankprof.load(job.folder / "many_collectives").records[0].detailed["train"]
    assert sum(2 <= number < 32 for number in detailed) <= 10


def test_a_rank_whose_launching_thread_is_slow_is_no_slow_device():
    job = torchrun(2, "launching.py", "reading", env={"SLOW_RANKS": "1"})
    finding = campaign.report(job.folder / "reading")["findings"][0]
    assert (finding["kind"], finding["ranks"], finding["held_up_by"]) == ("slow_rank", [1], "host")
    assert "launching thread" in finding["advice"]
