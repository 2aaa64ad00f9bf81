"""FLOPs with no call of `count`, against torch's own counter and against arithmetic."""

import random
import threading

import pytest
import torch
from cpu_loops import sgd
from harness import ON_CPU, python, rows, torchrun
from outputs import report_json
from tiny_gpt import VOCABULARY, Gpt, flops_in_training
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import rankprof
from rankprof.hooks.flops.operators import Operators
from rankprof.hooks.flops.scaling import Scaling
from rankprof.hooks.training.module_calls import ModuleInfo

pytestmark = pytest.mark.skipif(not Operators(print).can_hook, reason="this PyTorch cannot show its operators")


def trained(model, inputs, loss=torch.sum):
    optimizer = sgd(model)
    with rankprof.profile() as run:
        for each in inputs:
            loss(model(each)).backward()
            optimizer.step()
    return run


def counted_apart(model, batch):
    with FlopCounterMode(display=False) as counter:
        model(batch).sum().backward()
    return counter.get_total_flops()


def flops(run, column="flops"):
    return [row[column] for row in rows(run, "iterations", phase="train")]


def is_hooked():
    return torch._C._dispatch_has_kernel_for_dispatch_key("aten::mm", "BackendSelect")


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(8, 4), nn.ModuleList(nn.Linear(8, 8) for _ in range(4))

    def forward(self, x):
        weights, chosen = self.router(x).max(-1)
        return sum((each(x[chosen == at]) * weights[chosen == at, None]).sum() for at, each in enumerate(self.experts))


def partly_frozen():
    model = nn.Sequential(nn.Linear(8, 64), nn.Linear(64, 2), nn.Linear(2, 64), nn.Linear(64, 8))
    model[0].requires_grad_(False), model[3].requires_grad_(False)
    return model


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Sequential(nn.Conv2d(3, 8, 3, 2), nn.ConvTranspose2d(8, 4, 3, 2)), (2, 3, 17, 17)),
        (partly_frozen, (5, 8)),
        (Experts, (32, 8)),
    ],
)
def test_flops_are_those_of_torchs_counter(make, shape):
    model = make()
    batches = [torch.randn(shape) for _ in range(6)] + [torch.randn(shape)[:1]] * (make is not Experts)
    assert flops(trained(model, batches)) == pytest.approx([counted_apart(model, each) for each in batches], rel=1e-6)
    assert not is_hooked()


def test_lengths_that_vary_are_scaled_from_a_few_counts_and_tokens_are_what_the_embedding_looks_up():
    model, chance, hooked = Gpt(), random.Random(0), []
    optimizer, lengths = sgd(model), [[chance.randint(4, 120) for _ in range(3)] for _ in range(30)]
    with rankprof.profile() as run:
        for microbatches in lengths:
            for length in microbatches:
                text = torch.randint(VOCABULARY, (2, length + 1))
                model(text[:, :-1], text[:, 1:]).backward()
            hooked.append(is_hooked())
            optimizer.step()
    assert flops(run) == pytest.approx([sum(flops_in_training(2, n) for n in each) for each in lengths], rel=1e-5)
    assert flops(run, "tokens") == [2 * sum(each) for each in lengths]
    assert sum(hooked) <= 4


def test_a_model_that_is_wrapped_anew_in_each_iteration_is_not_counted_in_each():
    model, batch, hooked, kept = nn.Linear(8, 8), torch.ones(4, 8), [], []
    optimizer = sgd(model)
    with rankprof.profile() as run:
        for _ in range(40):
            nn.Sequential(model, nn.ReLU())(batch).sum().backward()
            hooked.append(is_hooked())
            optimizer.step()
            kept += [ModuleInfo() for _ in range(8)]  # so that no address is used again
    assert flops(run)[2:] == pytest.approx([counted_apart(model, batch)] * 38)
    assert sum(hooked) <= 6


class Attends(nn.Module):
    def __init__(self, recomputes):
        super().__init__()
        self.qkv, self.recomputes = nn.Linear(8, 24), recomputes

    def attend(self, x):
        return functional.scaled_dot_product_attention(*self.qkv(x).chunk(3, -1), is_causal=True)

    def forward(self, x):
        return checkpoint(self.attend, x, use_reentrant=True) if self.recomputes else self.attend(x)


@pytest.mark.parametrize("recomputes", [False, True])
def test_recomputation_counts_towards_hfu_and_not_mfu(recomputes, monkeypatch):
    monkeypatch.setenv("RANKPROF_PEAK_TFLOPS", "0.5")
    run = trained(Attends(recomputes), [torch.ones(2, 3, 40, 8, requires_grad=True)] * 5)
    scores, projection = 2 * 6 * 40 * 40 * 8, 2 * 240 * 8 * 24
    forward = projection + 2 * scores
    assert flops(run) == [3 * forward] * 5
    assert flops(run, "hardware_flops") == [3 * forward + scores + forward * recomputes] * 5
    phase = report_json(run.folder)["phases"]["train"]
    assert phase["mfu"] == pytest.approx(3 * forward / phase["step_time_ms"] * 1e3 / 0.5e12, rel=1e-3)
    assert phase["hfu"] / phase["mfu"] == pytest.approx(flops(run, "hardware_flops")[0] / (3 * forward))


def test_an_unknown_device_gets_flops_and_no_mfu_until_the_command_is_given_a_peak(monkeypatch):
    run = trained(nn.Linear(8, 8), [torch.ones(4, 8)] * 5)
    phase = report_json(run.folder)["phases"]["train"]
    assert (phase["flops_per_s"] > 0, phase["mfu"], phase["hfu"]) == (True, None, None)
    monkeypatch.setenv("RANKPROF_PEAK_TFLOPS", "2")
    assert report_json(run.folder)["phases"]["train"]["mfu"] == pytest.approx(phase["flops_per_s"] / 2e12)


def test_a_second_input_whose_size_varies_by_itself_is_scaled_too():
    model, lengths = nn.Bilinear(8, 8, 1), [3 + 7 * number % 11 for number in range(60)]
    model.forward = lambda image, text: (image @ model.weight[0]).sum() + (text @ model.weight[0]).sum()
    optimizer = sgd(model)
    with rankprof.profile() as run:
        for length in lengths:
            model(torch.ones(4, 8), torch.ones(length, 8)).backward()
            optimizer.step()
    assert flops(run) == pytest.approx([2 * 2 * (4 + length) * 64 for length in lengths])


def test_positions_that_a_model_adds_to_each_sequence_are_scaled_too():
    model, lengths = nn.Linear(8, 8), [3 + 7 * number % 23 for number in range(60)]
    model.register_forward_pre_hook(lambda _, given: torch.cat([torch.ones(2, 30, 8), *given], 1))
    found = flops(trained(model, [torch.ones(2, length, 8) for length in lengths]))
    assert found == pytest.approx([2 * 2 * 2 * (30 + length) * 64 for length in lengths])


def test_a_model_that_trains_only_now_and_then_comes_to_be_counted():
    always, sometimes = nn.Linear(8, 8), nn.Linear(8, 8)
    optimizer = sgd(always, sometimes)
    with rankprof.profile() as run:
        for number in range(40):
            loss = always(torch.ones(4, 8)).sum()
            (loss + sometimes(torch.ones(4, 8)).sum() if number % 5 == 4 else loss).backward()
            optimizer.step()
    assert flops(run)[5:] == pytest.approx([1024 * (1 + (number % 5 == 4)) for number in range(5, 40)])


def test_layers_that_are_unfrozen_in_stages_never_get_the_flops_of_before():
    widths = 8, 200, 4, 16, 8
    model, expected = nn.Sequential(*map(nn.Linear, widths, widths[1:])).requires_grad_(False), []
    for layer in reversed(model):
        layer.requires_grad_()
        expected += [counted_apart(model, torch.ones(5, 8))] * 40
    model.requires_grad_(False)

    def batches():
        for index in range(160):
            model[3 - index // 40].requires_grad_()
            yield torch.ones(5, 8)

    found = flops(trained(model, batches()))
    assert found.count(None) <= 3
    assert [each or right for each, right in zip(found, expected)] == pytest.approx(expected)


def test_a_compiled_model_is_counted_again_once_a_layer_is_unfrozen():
    """It needs a process that has compiled nothing before, or recomputation could be hidden."""
    source = """
        import torch
        model = torch.nn.Sequential(torch.nn.Linear(8, 8).requires_grad_(False), torch.nn.Linear(8, 8))
        optimizer, compiled = torch.optim.SGD(model.parameters(), lr=0.1), torch.compile(model, backend="aot_eager")
        for number in range(20):
            model[0].requires_grad_(number >= 10)
            compiled(torch.ones(4, 8)).sum().backward()
            optimizer.step()
    """
    python(source, env={**ON_CPU, "RANKPROF": 1})
    assert flops(rankprof.load("rankprof-runs"))[2:] == pytest.approx([3 * 512] * 8 + [None] + [5 * 512] * 9)


@pytest.mark.parametrize("first", [0, 4])
def test_a_gradient_penalty_that_comes_now_and_then_is_counted(first):
    model, batch = nn.Linear(8, 8), torch.ones(4, 8, requires_grad=True)
    optimizer = sgd(model)
    with rankprof.profile() as run:
        for number in range(40):
            loss = model(batch).sum()
            if number % 5 == first:
                loss = loss + torch.autograd.grad(loss, batch, create_graph=True)[0].square().sum()
            loss.backward()
            optimizer.step()
    assert flops(run)[5:] == pytest.approx([512 * (3 + 2 * (number % 5 == first)) for number in range(5, 40)])
    assert flops(run)[first] in (None, 512 * 5)


def test_the_first_iteration_of_an_encoder_and_a_decoder_has_the_tokens_of_both():
    class Translates(nn.Embedding):
        def forward(self, source, target):
            return self.inner(source).sum() + self.inner(target[:, :-1]).sum()

    model = Translates(4, 4)
    model.inner = nn.Embedding(4, 4)
    optimizer = sgd(model)
    with rankprof.profile() as run:
        for _ in range(3):
            model(torch.ones(2, 5, dtype=torch.long), torch.ones(2, 8, dtype=torch.long)).backward()
            optimizer.step()
    assert flops(run, "tokens") == [2 * (5 + 7)] * 3


def test_kernels_that_cannot_be_seen_leave_the_flops_out_with_the_cause():
    run = trained(nn.LSTM(4, 4), [torch.ones(3, 2, 4)] * 5, lambda result: result[0].sum())
    assert flops(run) == [None] * 5
    assert "FLOPs are left out for train, as rankprof cannot see into recurrent layers" in " ".join(
        report_json(run.folder)["notes"]
    )


TENSOR_PARALLEL = """
import sys, torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Linear(64, 64), torch.nn.Linear(64, int(sys.argv[1])))
parallelize_module(model, init_device_mesh("cpu", (2,)), {"0": ColwiseParallel(), "1": RowwiseParallel()})
optimizer = torch.optim.SGD(model.parameters(), 0.1, foreach=False)
for _ in range(6):
    model(torch.ones(8, 64, requires_grad=True)).sum().backward()
    optimizer.step()
"""


@pytest.mark.skipif(torch.__version__ < "2.3", reason="it has no such tensor parallelism")
@pytest.mark.parametrize("outputs", [1, 64])
def test_a_layer_that_tensor_parallelism_leaves_whole_is_not_counted_once_for_each_rank(outputs):
    torchrun(2, TENSOR_PARALLEL, outputs, env={**ON_CPU, "RANKPROF": 1})
    report = report_json("rankprof-runs")
    phase = report["phases"]["train"]
    if outputs == 1:
        counted = phase["flops_per_s"] * phase["step_time_ms"] / 1000
        assert counted == pytest.approx(6 * 8 * 64 * (64 + 64 + 1), rel=0.03)
    else:
        assert phase["flops_per_s"] is None
        assert "leaves a linear layer of 64 by 64 whole" in " ".join(report["notes"])


def test_work_that_the_inputs_do_not_explain_is_left_out():
    class Repeats(nn.Linear):
        def forward(self, x):
            return super().forward(x.repeat(chance.randint(1, 50), 1))

    chance = random.Random(1)
    found = report_json(trained(Repeats(4, 4), [torch.ones(2, 4)] * 60).folder)
    assert found["phases"]["train"]["flops_per_s"] is None
    assert "do not follow from the sizes" in " ".join(found["notes"])


def test_flops_that_are_right_only_on_average_are_in_the_rate_and_not_in_the_table():
    class Repeats(nn.Linear):
        def forward(self, x):
            repeats.append(chance.randint(96, 104))
            return super().forward(x.repeat(repeats[-1], 1))

    chance, repeats = random.Random(1), []
    run = trained(Repeats(4, 4), [torch.ones(2, 4)] * 60)
    given = [(each, 128 * count) for each, count in zip(flops(run), repeats) if each is not None]
    assert 4 < len(given) < 30 and all(each == true for each, true in given)
    phase = report_json(run.folder)["phases"]["train"]
    assert phase["flops_per_s"] * phase["step_time_ms"] / 1e3 == pytest.approx(128 * 100, rel=0.03)


def test_the_dispatcher_is_left_alone_while_another_thread_multiplies():
    def multiply():
        while not stop:
            torch.ones(50, 50) @ torch.ones(50, 50)

    stop, thread = False, threading.Thread(target=multiply)
    thread.start()
    try:
        assert flops(trained(nn.Linear(8, 8), [torch.ones(4, 8)] * 4)) == [None] * 4
    finally:
        stop = True
        thread.join()


@pytest.mark.parametrize("seed", range(20))
def test_scaling_is_exact_for_any_sum_of_a_linear_and_a_square_term(seed):
    chance, scaling = random.Random(seed), Scaling()
    linear, square = chance.uniform(1e6, 1e10), chance.uniform(0, 1e6)

    def iteration(length):
        return {"n": length, "n2": length**2}, (linear * length + square * length**2,) * 2

    lengths = chance.sample(range(16, 30000), 4)
    for length in lengths[:3]:
        assert scaling.predict(iteration(lengths[3])[0]) is None
        scaling.add(*iteration(length))
    assert scaling.predict(iteration(lengths[3])[0]) == pytest.approx(iteration(lengths[3])[1], rel=1e-6)
