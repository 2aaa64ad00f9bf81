"""However a job communicates, its account is what the simulator counted, though detail slows its host."""

import statistics

import campaign
import pytest
from harness import KIND, needs_simulator, slow, slow_but_on_cuda, timing, torchrun

pytestmark = [needs_simulator, slow_but_on_cuda, timing]

# With a quicker link, the Ascend job's hosts would set its pace even without detail.
DEVICE = {"DEVSIM_TFLOPS": 1, "DEVSIM_LINK_GB_PER_S": 3, "DEVSIM_LINK_LATENCY_US": 75 if KIND == "cuda" else 150}
SLOW_WAYS = "all_at_once", "on_a_side_stream", "from_hooks", "tensor_parallel", "all_to_all"


@pytest.mark.parametrize("way", ["tiny_ones", *(pytest.param(each, marks=slow) for each in SLOW_WAYS)])
def test_the_computing_and_idle_shares_are_within_five_points(way):
    job = torchrun(2, "account.py", way, env=DEVICE)
    report = campaign.report(job.folder / way)
    train = report["phases"]["train"]
    counted_ms = [statistics.fmean(each) for each in zip(*(job.facts[rank][way] for rank in range(2)))]
    reported_ms = [train["account_ms"][state] for state in ("computing", "idle")]
    assert reported_ms == pytest.approx(counted_ms, abs=0.05 * train["step_time_ms"])
    assert {"spike", "uneven_work"}.isdisjoint(campaign.kinds_found(report))
