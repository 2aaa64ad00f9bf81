import campaign
from harness import needs_accelerator, python, slow_on_ascend, torchrun


@needs_accelerator
@slow_on_ascend
def test_on_request_running_out_of_memory_names_the_lines_that_hold_it():
    torchrun(1, "mishaps.py", "runs_out_of_memory", 0, env={"RANKPROF": 1, "RANKPROF_MEMORY_HISTORY": 1}, check=False)
    finding, (file, line) = campaign.report("rankprof-runs")["findings"][0], campaign.culprit("runs_out_of_memory")
    assert (finding["kind"], finding["location"]) == ("out_of_memory", {"file": file, "line": line, "function": "keep"})
    assert f"It holds 192.0 MiB that was allocated at mishaps.py:{line} in keep." in finding["evidence"]


@needs_accelerator
def test_a_job_that_runs_out_of_memory_before_it_runs_the_model_is_not_told_to_shrink_its_batch():
    source = """
        import planted, torch
        torch.empty(1 << 46, device=planted.start())
    """
    python(source, env={"RANKPROF": 1}, check=False)
    (finding,) = campaign.report("rankprof-runs")["findings"]
    assert "ran out of memory before it ran the model" in finding["problem"] and "batch" not in finding["advice"]
