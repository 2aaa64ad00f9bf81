"""Generation's times, blame in inference, and FLOPs, on this machine's device."""

import pytest
from campaign import report
from harness import KIND, exported, median, planted, python, rows, slow_but_on_cuda, timing, torchrun
from tiny_gpt import flops_in_training

import rankprof
from rankprof.hooks.flops.operators import Operators

pytestmark = slow_but_on_cuda


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return torchrun(
        2, "serving.py", "slow", "longer", "ring", "training", folder=tmp_path_factory.mktemp("serving")
    ).folder


@timing
def test_prefill_and_decode_have_their_planted_times(folder):
    run = rankprof.load(folder / "slow")
    prefill_ms, decode_ms = (median(run, "iterations", f"{part}_ms", rank=0) for part in ("prefill", "decode"))
    # The prompt's launches come after its planted work, and so do not all hide behind it.
    assert (prefill_ms, decode_ms) == (pytest.approx(41, abs=3), planted(122 if KIND == "cpu" else 120.5))


@timing
def test_a_rank_that_is_slow_for_each_token_is_blamed_and_one_with_longer_answers_is_not(folder):
    assert [(each["kind"], each["ranks"], each["part"]) for each in report(folder / "slow")["findings"]] == [
        ("slow_rank", [1], "decode")
    ]
    assert report(folder / "longer")["findings"] == []


@timing
def test_a_ring_in_inference_has_its_steps_in_the_exported_file(folder):
    assert "rank_1_fwd_wait_time_step_000" in exported(folder / "ring")["ring_attention_profile.json"]
    assert median(rankprof.load(folder / "ring"), "ring_steps", "total_ms", phase="inference", step=0) == planted(20)


@pytest.mark.skipif(not Operators(print).can_hook, reason="this PyTorch cannot show its operators")
def test_flops_are_the_same_on_every_device(folder):
    found = {row["flops"] for row in rows(rankprof.load(folder / "training"), "iterations")}
    assert found == {flops_in_training(2, 8)}


def test_a_peak_in_a_call_before_training_is_in_no_iteration():
    source = """
        import planted, torch
        device = planted.start()
        model = torch.nn.Linear(256, 256).to(device)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        with torch.no_grad():
            model(torch.ones(100_000, 256, device=device))
        for _ in range(4):
            model(torch.ones(4, 256, device=device)).sum().backward()
            optimizer.step()
    """
    python(source, env={"RANKPROF": 1})
    run = rankprof.load("rankprof-runs")
    assert (run.phases, run.records[0].snapshot("peak").phase) == (["train"], None)
