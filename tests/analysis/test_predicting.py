"""The arithmetic of predictions, their fit, and what is chosen by them."""

import random

import numpy as np
import pytest
from predicting import LABELS, MODEL, cases, constants, measured, memory_of

from rankprof.analysis.predicting import memory, posterior, timing
from rankprof.analysis.predicting.budget import next_pick
from rankprof.analysis.predicting.hugging_face import shape_in
from rankprof.analysis.predicting.job import PRECISIONS, Refusal
from rankprof.analysis.predicting.measurement import Measurement, choice_named
from rankprof.analysis.predicting.predictor import Predictor

LLAMA_3_8B = {
    **{"model_type": "llama", "num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 14336},
    **{"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256},
}
MIXTRAL = {**LLAMA_3_8B, "model_type": "mixtral", "vocab_size": 32000, "num_local_experts": 8, "num_experts_per_tok": 2}
EXPERTS = {"experts": 8, "experts_per_token": 2}
CHOICES = [choice_named(label, None) for label in LABELS]


def peaks(label, seed=None, **model):
    return memory_of(label, **model).peak_bytes(constants(memory.PRIORS, seed)).ravel()


def state(label, **model):
    """Of one rank of each stage."""
    return [float(each.sum()) for each in memory_of(label, **model).state(constants(memory.PRIORS))]


def times(label, values, **model):
    return timing.Timing(cases(label, **model)).times(constants(timing.PRIORS, **values))


def random_case(seed):
    chance = random.Random(seed)
    dp, tp, pp, cp = (chance.choice([1, 2, 4]) for _ in range(4))
    model = {key: chance.random() < 0.5 for key in ("flash_attention", "sequence_parallel", "gated_mlp", "dropout")}
    model.update(precision=chance.choice(list(PRECISIONS)), **EXPERTS if chance.random() < 0.3 else {})
    return f"dp{dp}-tp{tp}-pp{pp}-cp{cp}", model


@pytest.mark.parametrize("config, published", [(LLAMA_3_8B, 8.03e9), (MIXTRAL, 46.7e9)])
def test_a_config_gives_the_published_number_of_parameters(config, published):
    weights_bytes, _, _ = state("dp1-noRC", **{"head_size": 128, **shape_in(config)})
    assert weights_bytes / 2 == pytest.approx(published, rel=1e-3)


@pytest.mark.parametrize(
    "sharding, divisors", [("none", (1, 1, 1)), ("zero1", (1, 1, 8)), ("zero2", (1, 8, 8)), ("fsdp", (8, 8, 8))]
)
def test_each_stage_of_zero_shards_one_more_kind_of_state_over_dp_and_cp(sharding, divisors):
    whole = state("dp1-noRC")
    assert np.divide(whole, whole[0]) * 2 == pytest.approx([2, 4, 12])
    assert np.divide(whole, state("dp4-cp2-noRC", sharding=sharding)) == pytest.approx(divisors)


@pytest.mark.parametrize("label", ["dp2-tp2-ep2-pp2-noRC", "dp1-ep8-noRC", "dp2-ep2-cp2-pp4-noRC"])
def test_the_ranks_together_hold_the_optimizers_state_once(label):
    choice = choice_named(label, None)
    together = state(label, **EXPERTS)[2] * choice.ranks() / choice.ranks(("pp",))
    assert together == pytest.approx(state("dp1-noRC", **EXPERTS)[2], rel=1e-3)


def test_tied_embeddings_save_a_table_only_without_a_pipeline():
    saved = [state(label)[0] - state(label, tied_embeddings=True)[0] for label in ("dp1-noRC", "dp1-pp2-noRC")]
    assert saved == pytest.approx([2 * 32000 * 2048, 0], abs=1000)


def test_a_plain_gpt_layer_saves_what_the_paper_on_sequence_parallelism_counts():
    """Korthikanti and others, 2022: 34 bytes for each token and channel; 10 + 24 / tp without sequence parallelism."""
    gpt = {"kv_heads": 16, "gated_mlp": False, "dropout": True}
    for splits, expected in ((True, 34 / 4), (False, 10 + 24 / 4)):
        saved = sum(cases("dp1-tp4-noRC", sequence_parallel=splits, **gpt).saved_bytes())
        assert saved.item() == expected * 4096 * 2048


@pytest.mark.parametrize(
    "model, outer",
    [({"precision": "half"}, 16), ({"precision": "autocast"}, 26), ({"precision": "autocast", "sharding": "fsdp"}, 16)],
)
def test_a_llama_layer_of_plain_operators_saves_more_than_a_fused_one(model, outer):
    """Two norms keep their input in 4 bytes and its normalized copy. Autocast copies the input of five projections."""
    saved = sum(cases("dp1-noRC", fused_kernels=False, **model).saved_bytes())
    assert saved.item() / 4096 == outer * 2048 + 2 * (2 * 2048 + 2 * 1024 + 4 * 8192)


def test_rotary_tables_are_saved_in_each_layer_and_are_not_split_by_tp():
    def saved(label):
        model = memory_of(label, sequence=32768)
        fused, plain = (model.peak_bytes(constants(memory.PRIORS, saved_rotary=each)).item() for each in (0, 1))
        return plain - fused

    tables_bytes = 16 * 4 * 2 * 32768 * 128
    assert [*map(saved, ("dp1-noRC", "dp1-tp4-noRC", "dp1-cp2-noRC"))] == pytest.approx(
        [tables_bytes, tables_bytes, tables_bytes / 2], rel=1e-4
    )


@pytest.mark.parametrize("seed", range(30))
def test_memory_and_time_move_the_right_way_in_any_layout(seed):
    sizes, model = random_case(seed)
    label = f"{sizes}-noRC"
    usual = peaks(label, seed, **model)
    assert (peaks(f"{sizes}-mb2-noRC", seed, **model) >= usual).all()
    assert (peaks(label, seed, **model, kv_heads=4) < usual).all()
    assert (peaks(label, seed, **model, sharding="none") >= usual).all()
    assert (peaks(f"{sizes}-RC", seed, **model) <= usual).all()
    assert (np.diff(usual[1:-1]) < 0).all()
    parts = memory_of(label, **model).parts_bytes(constants(memory.PRIORS, seed))[0]
    assert parts.sum(1) == pytest.approx(usual, rel=1e-5)
    plain, recomputing = (times(f"{sizes}-{ending}", {"seed": seed}, **model) for ending in ("noRC", "RC"))
    assert 1 < recomputing.whole.item() / plain.whole.item() < 1.7
    assert min(part.item() for part in plain.parts) >= 0
    assert (plain.parts[2].item() > 0) == ("pp1" not in sizes)


def test_on_an_ideal_machine_time_is_the_flops_and_the_bubble():
    free = dict.fromkeys(["flops_per_memory_byte", "latency_s", "kernel_s", "launch_s", "other_s"], 0)
    ideal = {**free, "attention": 1e-9, "flops_per_link_byte": 1e-9, "s_per_flop": 1e-14}
    parameters = 16 * (2 * 2048 * (2048 + 1024) + 3 * 2048 * 8192)
    whole_s = 6 * parameters * 32 * 4096 * 1e-14
    for label, expected_s in {
        "dp1-noRC": whole_s,
        "dp2-tp2-cp2-RC": whole_s / 8 * 4 / 3,
        "dp2-pp4-noRC": whole_s / 8 * (16 + 3) / 16,
        "dp2-pp4-mb4-noRC": whole_s / 8 * (4 + 3) / 4,
    }.items():
        assert times(label, ideal, vocabulary=1).whole.item() == pytest.approx(expected_s, rel=1e-4), label


def test_a_slow_host_makes_time_follow_the_launches_and_not_the_work():
    one, two = (times(f"dp1-mb{size}-noRC", {"launch_s": 1}) for size in (1, 2))
    assert one.whole.item() / two.whole.item() == pytest.approx(2, rel=0.01)
    assert one.parts[3].item() > 0.99 * one.whole.item()


def test_the_draws_follow_a_posterior_that_is_known_exactly():
    """Two standard normal numbers whose sum is seen to be 2, within 0.01."""
    drawn = posterior.draw(
        dict.fromkeys("ab", lambda normal: normal), lambda k: -((k["a"] + k["b"] - 2).ravel() ** 2) / 2e-4
    )
    assert (drawn["a"].mean(), drawn["a"].std()) == pytest.approx((1, 0.5**0.5), abs=0.12)
    assert (drawn["a"] + drawn["b"]).std() == pytest.approx(0.01, rel=0.2)


@pytest.mark.parametrize("seed", range(3))
def test_six_configs_give_the_rest_of_a_machine_that_follows_the_model(seed):
    truths = {label: measured(label, seed) for label in LABELS}
    known = random.Random(seed).sample(LABELS, 6)
    layouts = Predictor(MODEL, [truths[label] for label in known], None).predict(CHOICES).layouts
    assert {each.config for each in layouts if each.time_is_measured and each.memory_is_measured} == set(known)
    unknown = [(each, truths[each.config]) for each in layouts if each.config not in known]
    sizes = np.array(
        [(*each.stages_bytes[at], size) for each, true in unknown for at, size in true.peaks_bytes.items()]
    )
    durations = np.array([(*each.iteration_ns, true.iteration_ns) for each, true in unknown])
    for (value, least, most, true), bound in ((sizes.T, 0.02), (durations.T, 0.08)):
        assert abs(value / true - 1).mean() < bound
        assert ((least <= true) & (true <= most)).mean() >= 0.8


def test_a_device_that_copies_its_logits_is_expected_to_copy_its_gradients_too():
    """Only the first stage of a pipeline with recomputation shows the second, and none is measured here."""

    def first_stage_bytes(bytes_per_logit):
        machine = constants(memory.PRIORS, bytes_per_logit=bytes_per_logit)
        peaks = {label: memory_of(label, **model).peak_bytes(machine).item() for label in LABELS if "pp1" in label}
        known = [Measurement(choice_named(label, None), label, {0: size}) for label, size in peaks.items()]
        predicted = Predictor({**MODEL, **model}, known, None).predict([choice_named("dp2-tp1-pp4-cp1-RC", None)])
        return predicted.layouts[0].stages_bytes[0][0]

    model = {"vocabulary": 150_000}
    assert first_stage_bytes(10) - first_stage_bytes(6) > 150_000 * 2048


def test_every_stage_of_a_deep_pipeline_has_the_peak_of_its_micro_batches_in_flight():
    predictor = Predictor({**MODEL, "global_batch": 5}, [], None)
    (layout,) = predictor.predict([choice_named("dp1-pp8-noRC", None)]).layouts
    steps = -np.diff([peak for peak, _, _ in layout.stages_bytes[1:-1]])
    assert steps / steps[-1] == pytest.approx([0, 0, 1, 1, 1], abs=1e-6)


def test_a_budget_starts_safely_skips_what_cannot_fit_and_finds_the_best():
    truths = {choice: measured(choice.label, 5) for choice in CHOICES}
    highest = {choice: max(each.peaks_bytes.values()) for choice, each in truths.items()}
    limit_bytes, tried = 0.8 * highest[min(truths, key=lambda each: truths[each].iteration_ns)], []
    for left in (4, 3, 2, 1):
        pick = next_pick(Predictor(MODEL, [truths[each] for each in tried], limit_bytes), CHOICES, tried, left)
        tried += [pick.choice] if pick else []
    assert tried[0].label.endswith("-RC")
    assert all(highest[each] <= limit_bytes for each in tried)
    best_ns = min(each.iteration_ns for choice, each in truths.items() if highest[choice] <= limit_bytes)
    assert min(truths[each].iteration_ns for each in tried) <= 1.03 * best_ns


def test_no_layout_fits_whose_peak_is_over_what_a_run_needed_when_it_ran_out():
    """The device has room by its size, so the allocator's free memory must have been in pieces."""
    known = [measured(label) for label in LABELS[1::4]]
    needed_bytes = 0.6 * peaks(LABELS[0]).item()
    failed = Measurement(CHOICES[0], "", ran_out=True, needed_bytes={0: needed_bytes}, capacity_bytes=80 << 30)
    layouts = Predictor(MODEL, [*known, failed], None).predict(CHOICES[1:]).layouts
    assert {each.fits for each in layouts} == {True, False}
    assert all(each.fits == (each.peak_bytes.value <= needed_bytes) for each in layouts)


def test_measurements_in_another_unit_are_refused():
    wrong = [measured(label) for label in LABELS[:3]]
    for each in wrong:
        each.peaks_bytes = {stage: size / 1024 for stage, size in each.peaks_bytes.items()}
    with pytest.raises(Refusal, match="cannot explain the memory of dp"):
        Predictor(MODEL, wrong, None)
