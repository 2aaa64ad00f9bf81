"""Inference, post-training and Ray, unmodified, under `RANKPROF=1`. The pretrained model is downloaded on first use."""

import json
import statistics
from pathlib import Path

import pytest
from cpu_loops import counts
from harness import JOBS, environment, exported, finish, median, rows, run_in, script, start, torchrun_command
from outputs import as_json, printed, report_json
from tiny_gpt import flops_in_training

import rankprof

LOCAL = {"RAY_USAGE_STATS_ENABLED": 0, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": 0}


def on_and_off(name, ranks=1):
    """Returns the run, its report and what rank 0 told."""
    launch = ["python", *(torchrun_command(ranks)[1:] if ranks > 1 else ()), JOBS / "frameworks/whole_jobs.py", name]
    off, on = (run_in("frameworks", launch, env={**LOCAL, **switch}) for switch in ({}, {"RANKPROF": 1}))
    assert [each["results"] for each in on.facts.values()] == [each["results"] for each in off.facts.values()]
    print(printed("report", "rankprof-runs"), on.facts)
    return rankprof.load("rankprof-runs"), report_json("rankprof-runs"), on.facts[0]


def assert_times_match(run, facts):
    times_ms = [row["time_ms"] for row in rows(run, "iterations", rank=0, phase="inference")]
    assert (len(times_ms), times_ms[2:]) == (6, pytest.approx(facts["times_ms"][2:], rel=0.03, abs=4))


def test_each_sample_from_a_pipeline_during_training_is_an_evaluation():
    run, _, _ = on_and_off("diffusion_training")
    assert counts(run) == {"train": 8, "eval": 6}
    assert not any(run.table("iterations")["forward_no_grad_ms"])
    assert {row["samples"] for row in rows(run, "iterations", phase="eval")} == {None}


def test_generate_with_beams():
    run, found, facts = on_and_off("generate")
    assert_times_match(run, facts)
    assert [median(run, "iterations", column) for column in ("tokens", "steps")] == [24, 12]
    assert {(row["tokens"], row["samples"]) for row in rows(run, "iterations")} == {(24, 2)}  # the first call too
    phase = found["phases"]["inference"]
    assert phase["time_to_first_token_ms"] + 11 * phase["ms_per_step"] == pytest.approx(phase["step_time_ms"], rel=0.01)
    assert phase["tokens_per_s"] == pytest.approx(24e3 / statistics.mean(facts["times_ms"][2:]), rel=0.03)


@pytest.mark.parametrize(("name", "tokens"), [("transcribe", 8), ("assisted", 12), ("guided_in_chunks", 5)])
def test_the_first_token_comes_after_all_the_forwards_that_it_takes(name, tokens):
    run, found, facts = on_and_off(name)
    assert_times_match(run, facts)
    assert [median(run, "iterations", column) for column in ("tokens", "samples")] == [tokens, 1]
    first_ms = statistics.mean(facts["first_ms"][2:])
    assert found["phases"]["inference"]["time_to_first_token_ms"] == pytest.approx(first_ms, rel=0.05, abs=5)


def test_continuous_batching_is_one_iteration_for_each_call_and_its_waiting_is_no_fault():
    run, found, facts = on_and_off("continuous_batching")
    assert_times_match(run, facts)
    columns = "tokens", "prompt_tokens", "samples", "steps"
    assert {tuple(map(row.get, columns)) for row in rows(run, "iterations")} == {(14, 9, 2, 7)}
    assert [(each["kind"], each["cause"]) for each in found["findings"]] == [("spike", "gc")]  # it asks for that
    assert found["phases"]["inference"]["time_to_first_token_ms"] is None


def test_a_diffusers_pipeline_on_two_ranks():
    run, found, facts = on_and_off("pipeline", ranks=2)
    assert_times_match(run, facts)
    phase = found["phases"]["inference"]
    assert (phase["steps"], run.workload["model"], phase["flops_per_s"] > 0) == (4, "UNet2DConditionModel", True)
    assert phase["parts_ms"]["denoising"] > phase["parts_ms"]["decode"] > phase["parts_ms"]["forward"] == 0


def test_a_vaes_decode_on_two_ranks():
    run, _, facts = on_and_off("decode", ranks=2)
    assert_times_match(run, facts)
    assert {"peak_memory.csv", "timings_pp1_world2_summary.txt"} <= exported("rankprof-runs").keys()
    assert median(run, "iterations", "decode_ms") > 0.95 * median(run, "iterations", "time_ms")


def test_sft_with_lora_and_its_final_save():
    run, found, facts = on_and_off("sft")
    assert len(rows(run, "iterations")) == len(rows(run, "iterations", phase="train")) == 6
    assert sum(row["real_tokens"] for row in rows(run, "iterations")) == facts["tokens"]
    assert found["shares"]["checkpointing"] * found["wall_s"] * 1e3 == pytest.approx(facts["save_ms"], rel=0.1, abs=3)
    assert found["phases"]["train"]["flops_per_s"] > 0


@pytest.mark.parametrize("name", ["grpo", "grpo_with_continuous_batching"])
def test_grpo_has_the_stopwatchs_share_of_generation(name):
    run, found, facts = on_and_off(name)
    phase = found["phases"]["train"]
    assert (list(found["phases"]), phase["iterations"]) == (["train"], 4)
    # Continuous batching collects garbage as it ends.
    generating_ms = phase["parts_ms"]["generation"] + phase["parts_ms"]["gc"] * (name != "grpo")
    assert generating_ms / phase["step_time_ms"] == pytest.approx(facts["generation_share"], abs=0.03)
    assert phase["parts_ms"]["forward_no_grad"] > 0
    # The four answers are trained on once, with their prompts.
    assert all(row["tokens"] <= 4 * (16 + 12) for row in rows(run, "iterations"))


def test_a_compiled_nanogpt_with_its_own_batches_and_accumulation():
    run, _, _ = on_and_off("nanogpt")
    assert [(row["tokens"], row["flops"]) for row in rows(run, "iterations", phase="train")] == [
        (3 * 4 * 32, pytest.approx(3 * flops_in_training(4, 32)))
    ] * 8
    assert run.phases == ["train", "eval"]


def test_a_ray_job_with_two_roles():
    _, found, facts = on_and_off("roles")
    turn_ms = statistics.mean(facts["times_ms"][2:])
    assert [(each["role"], each["processes"], each["busy"]) for each in found["roles"]] == [
        ("Rollout", 2, pytest.approx(310 / turn_ms, abs=0.04)),
        ("Trainer", 1, pytest.approx(104 / turn_ms, abs=0.04)),
    ]
    assert (found["bounding_role"], found["findings"]) == ("Rollout", [])
    printed("timeline", "rankprof-runs", "-o", "all.json")
    assert len({each["pid"] for each in json.loads(Path("all.json").read_text())["traceEvents"]}) == 3


def test_a_ray_train_job_that_fails_and_resumes():
    # Ray polls its workers for their checkpoints, and may miss one that comes just before a failure.
    env = {**LOCAL, "RANKPROF": 1, "RANKPROF_DIR": Path("runs").resolve(), "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": 0.3}
    run_in("frameworks", ["python", JOBS / "frameworks/ray_train.py"], env=env)
    print(printed("goodput", "runs"))
    first, second = as_json("goodput", "runs")["attempts"]
    assert (first["status"], second["status"], second["iterations"]) == ("crashed", "finished", 60)
    assert "Rank 1" in first["ended_by"] and "a bad batch" in first["ended_by"]
    assert first["shares"]["lost_work"] / first["shares"]["training"] == pytest.approx(50 / 20, rel=0.2)


def test_a_job_that_resumes_from_older_weights_through_safetensors_loses_all_the_work_since():
    source = """
        import sys, time, torch
        from safetensors.torch import load_file, save_file
        model, is_first = torch.nn.Linear(4, 4), sys.argv[1] == "1"
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        if not is_first:
            model.load_state_dict(load_file("10"))
        for number in range(1 if is_first else 11, 21):
            model(torch.ones(4)).sum().backward()
            time.sleep(0.1)
            optimizer.step()
            if number % 5 == 0:
                save_file(model.state_dict(), str(number))
        sys.exit(is_first)
    """
    for is_first in (1, 0):
        command = [environment("frameworks") / "python", script(source), is_first]
        finish(start(command, ".", {"RANKPROF": 1}), ".", check=not is_first)
    found = as_json("goodput", "rankprof-runs")
    assert found["shares"]["lost_work"] / found["shares"]["training"] == pytest.approx(0.5, abs=0.1)
    assert not found["is_upper_bound"]


def test_flops_are_within_three_percent_of_torchs_counter():
    counts = run_in("frameworks", ["python", JOBS / "frameworks/flop_models.py"]).facts[0]
    found = {name: rankprof.load(name).table("iterations")["flops"] for name in counts}
    print({name: max(abs(ours / theirs - 1) for ours, theirs in zip(found[name], counts[name])) for name in counts})
    assert len(found) == 5 and found == {name: pytest.approx(each, rel=0.03) for name, each in counts.items()}
