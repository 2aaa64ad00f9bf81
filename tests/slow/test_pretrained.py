"""Pretrained models under `RANKPROF=1`, checked against a stopwatch and a count. They are downloaded on first use."""

import statistics

import pytest
from harness import JOBS, median, rows, run_in

import rankprof


def recorded(name):
    job = run_in("frameworks", ["python", JOBS / "frameworks/pretrained.py", name], env={"RANKPROF": 1})
    print(job.stderr[-1500:], job.facts)
    return rankprof.load("rankprof-runs"), job.facts[0]


def counts(run):
    names = "samples", "tokens", "decoder_tokens", "real_tokens"
    (found,) = {tuple(row[name] for name in names) for row in rows(run, "iterations", phase="train")}
    return found


def assert_has_activations(run):
    (peak,) = rows(run, "peaks")
    assert peak["activation_bytes"] > 50 << 20
    return peak


def test_a_trainer_that_generates_has_one_evaluation_iteration_for_each_batch():
    run, facts = recorded("seq2seq")
    times_ms = [row["time_ms"] for row in rows(run, "iterations", phase="eval")]
    assert (len(times_ms), sum(times_ms)) == (6, pytest.approx(facts["eval_ms"], rel=0.05))
    assert {row["tokens"] for row in rows(run, "iterations", phase="eval")} == {2 * (64 + 8)}  # eight are generated
    assert counts(run) == (2, 2 * 64, 2 * 48, 2 * 52)
    assert run.workload["model"] == "T5ForConditionalGeneration"


def test_generating_under_peft_is_evaluation():
    run, facts = recorded("lora")
    # The first call's stopwatch also holds our one search for copies of the weights, which is in no iteration's time.
    times_ms = [row["time_ms"] for row in rows(run, "iterations", phase="eval")]
    assert times_ms[1:] == pytest.approx(facts["eval_ms"][1:], rel=0.1)
    assert facts["eval_ms"][0] / 2 < times_ms[0] < facts["eval_ms"][0]
    assert median(run, "iterations", "time_ms", phase="train") == pytest.approx(
        statistics.median(facts["train_ms"][2:]), rel=0.1
    )


def test_a_speech_model_counts_its_decoders_tokens_and_has_activations():
    run, facts = recorded("whisper")
    assert (counts(run), run.workload["parameters"]) == ((1, 24, 24, 24), facts["parameters"])
    assert_has_activations(run)


def test_a_moving_average_of_the_model_counts_as_parameters():
    run, facts = recorded("resnet")
    assert counts(run) == (4, None, None, None)
    assert assert_has_activations(run)["parameter_bytes"] == pytest.approx(2 * 4 * facts["parameters"], rel=0.01)
