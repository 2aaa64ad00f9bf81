"""The same causes are found inside real frameworks, on simulated CUDA."""

import pytest
from campaign import report
from harness import JOBS, run_in, torchrun_command


def launch(job, *faults):
    """Returns each fault's iteration time by the job's own clock."""
    command = ["python", *torchrun_command(2)[1:], JOBS / "frameworks" / job, *faults]
    return run_in("frameworks-cuda", command, "cuda").facts[0]


def check(times_ms, fault, cured, kind, function):
    finding = report(fault)["findings"][0]
    assert (finding["kind"], finding.get("location", {}).get("function")) == (kind, function)
    assert finding["slowdown"] == pytest.approx(times_ms[fault] / times_ms[cured], rel=0.1)


def test_three_slowdowns_are_found_in_the_hugging_face_trainer():
    times_ms = launch("hf_slowdowns.py", "healthy", "slow_callback", "slow_collator", "reads_back")
    assert report("healthy")["findings"] == []
    check(times_ms, "slow_callback", "healthy", "host_bound", "on_log")
    check(times_ms, "slow_collator", "healthy", "data_loading", "collate")
    check(times_ms, "reads_back", "healthy", "device_sync", "check")


def test_four_slowdowns_are_found_in_megatron():
    faults = "slow_data", "slow_logging", "collects", "few_microbatches", "many_microbatches"
    times_ms = launch("megatron_slowdowns.py", "healthy", *faults)
    assert report("healthy")["findings"] == []
    check(times_ms, "slow_data", "healthy", "data_loading", "read_shard")
    check(times_ms, "slow_logging", "healthy", "host_bound", "log_metrics")
    check(times_ms, "collects", "healthy", "spike", "train")
    check(times_ms, "few_microbatches", "many_microbatches", "pipeline_bubble", None)


def test_a_skewed_router_in_megatron_is_no_slow_device():
    times_ms = launch("megatron_slowdowns.py", "even_router", "skewed_router")
    check(times_ms, "skewed_router", "even_router", "expert_imbalance", None)
    skewed = report("skewed_router")
    assert [(each["ranks"], each["layer"]) for each in skewed["findings"]] == [([1], "GPTModel.decoder.layers.1.mlp")]
    assert [layer["received"] for layer in skewed["experts"]] == [{"0": 64, "1": 64}, {"0": 16, "1": 112}]
    assert report("even_router")["findings"] == []
