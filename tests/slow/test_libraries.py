"""Libraries with optimizers or loops of their own, unmodified, under `RANKPROF=1`."""

import pytest
from cpu_loops import counts
from harness import JOBS, rows, run_in

import rankprof


@pytest.mark.parametrize("job", ["keras_fit", "fastai_fit", "train_and_evaluate"])
def test_each_update_is_an_iteration_and_the_weights_are_the_same(job):
    command = ["python", JOBS / "frameworks/libraries.py", job]
    off, on = (run_in("libraries", command, env=switch) for switch in ({}, {"RANKPROF": 1}))
    assert on.facts == off.facts
    run = rankprof.load("rankprof-runs")
    assert counts(run) == on.facts[0]["counts"]
    if job != "train_and_evaluate":  # Adam keeps two moments
        (peak,) = rows(run, "peaks")
        assert peak["optimizer_bytes"] >= 2 * 17 * 4
    trained = rows(run, "iterations", phase="train", warmup=False)
    assert len(trained) == 6 and all(row["optimizer_ms"] for row in trained)
    assert all(bool(row["forward_no_grad_ms"]) == (job == "train_and_evaluate") for row in trained)
