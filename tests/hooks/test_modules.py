import copy
import dataclasses
import gc
import inspect
import pickle
import types
import warnings
import weakref

import pytest
import torch
from harness import ON_CPU, median, planted, python, rows, timing
from planted import KIND, Block
from torch import nn

import rankprof

on_cpu_machines = pytest.mark.skipif(KIND != "cpu", reason="plants its delays on the CPU")


@dataclasses.dataclass
class Output:
    label: str
    value: torch.Tensor


class Wrapping(nn.Module):
    def __init__(self, wrap):
        super().__init__()
        self.block, self.wrap = Block(0, 20), wrap

    def forward(self, x):
        return self.wrap(self.block(x))


def train(model, loss_of, depth=0, shape=(4, 16)):
    with rankprof.profile("runs", module_depth=depth):
        rankprof.watch(model, "m")
        for _ in rankprof.iterate(range(7)):
            loss_of(model(torch.ones(shape))).sum().backward()
    return rankprof.load("runs")


@on_cpu_machines
@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda x: {"a": [None, (x,)]}, lambda out: out["a"][1][0]),
        (lambda x: Output("y", x), lambda out: out.value),
        (lambda x: types.SimpleNamespace(logits=x), lambda out: out.logits),
        (lambda x: x, lambda out: out.relu_()),
        (lambda x: x.view(-1), lambda out: out.mul_(2)),
    ],
    ids=["dict", "dataclass", "object", "changed in place", "a view changed in place"],
)
@timing
def test_backward_is_timed_whatever_the_output(wrap, unwrap):
    assert median(train(Wrapping(wrap), unwrap), "modules", "backward_ms") == planted(20)


@on_cpu_machines
@timing
def test_modules_that_work_in_place_keep_their_gradients_and_their_own_times():
    model = nn.Sequential(Block(0, 20), nn.ReLU(inplace=True), nn.Identity(), nn.Flatten(), Block(0, 10))
    bare = copy.deepcopy(model)
    run = train(model, lambda out: out, depth=1, shape=(4, 1, 16))
    for _ in range(7):
        bare(torch.ones(4, 1, 16)).sum().backward()
    assert all(torch.equal(ours.grad, theirs.grad) for ours, theirs in zip(model.parameters(), bare.parameters()))
    found = [median(run, "modules", "backward_ms", module=f"m.{number}") for number in (0, 1, 3, 4)]
    assert found == [planted(20), planted(0), planted(0), planted(10)]


@on_cpu_machines
@timing
def test_modules_that_share_an_input_or_run_twice_get_their_own_times():
    class Branches(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem, self.heads = Block(0, 15), nn.ModuleList([Block(15, 10), Block(0, 30)])

        def forward(self, x):
            x = self.stem(x)
            return self.heads[0](x) + self.heads[1](x) + self.heads[0](x)

    run = train(Branches(), lambda out: out, depth=1)
    names = "m", "m.stem", "m.heads.0", "m.heads.1"
    assert [median(run, "modules", "backward_ms", module=name) for name in names] == list(
        map(planted, (65, 15, 20, 30))
    )
    assert [median(run, "modules", column, module="m.heads.0") for column in ("calls", "forward_ms")] == [
        2,
        planted(30),
    ]


def test_a_module_with_no_backward_has_none_and_not_zero():
    with rankprof.profile("runs"), rankprof.iteration(), torch.no_grad():
        rankprof.watch(nn.Linear(2, 2))(torch.ones(2))
    assert rankprof.load("runs").table("modules")["backward_ms"] == [None]


def test_a_watched_model_saves_copies_and_pickles_without_rankprof():
    model = nn.ModuleDict({"rnn": nn.LSTM(2, 2), "linear": nn.Linear(2, 2)})
    nn.utils.parametrizations.orthogonal(scaled := nn.Linear(2, 2))
    with rankprof.profile("runs", module_depth=2):
        for watched in (model, scaled):
            rankprof.watch(watched)
        with rankprof.iteration():
            torch.save(model, "model.pt")
            pickled = pickle.dumps(model)
            for twin in (copy.deepcopy(model["rnn"]), copy.deepcopy(scaled), scaled._replicate_for_data_parallel()):
                assert "rankprof" not in repr(vars(twin))
    assert b"rankprof" not in pickled
    python(
        """
        import sys, torch
        sys.modules["rankprof"] = None
        torch.load("model.pt", weights_only=False)["rnn"](torch.ones(1, 2))
        """,
        env=ON_CPU,
    )


def test_inner_modules_add_no_frame_to_the_stack():
    class Depth(nn.Linear):
        def forward(self, x):
            depths.append(len(inspect.stack(0)))
            return x

    def rise():
        for _ in range(2):  # in the first call, one layer is looked at for its dtype
            model(torch.ones(1))
        return depths.pop() - depths.pop()

    model, depths = nn.Sequential(Depth(1, 1), nn.Sequential(nn.Sequential(Depth(1, 1)))), []
    without = rise()
    with rankprof.profile():
        assert rise() == without


def test_a_deleted_model_is_freed_at_once():
    gc.disable()
    try:
        with rankprof.profile(module_depth=1), rankprof.iteration():
            model = rankprof.watch(nn.Sequential(nn.Linear(2, 2)))
            model(torch.ones(2)).sum().backward()
            weight = weakref.ref(model[0].weight)
            del model
            assert weight() is None
    finally:
        gc.enable()


def test_a_fused_path_stays_on_and_the_modules_that_it_skips_are_listed(capsys):
    layer, x = nn.TransformerEncoderLayer(16, 2, batch_first=True).eval(), torch.randn(2, 5, 16)

    def infer():
        with torch.no_grad(), torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as operators:
            result = layer(x)
        return result, sorted(event.name for event in operators.events())

    expected, kernels = infer()
    with rankprof.profile("runs", module_depth=3), rankprof.iteration():
        rankprof.watch(layer, "layer")
        result, watched_kernels = infer()
    assert "aten::_transformer_encoder_layer_fwd" in kernels
    assert watched_kernels == kernels
    assert torch.equal(result, expected)
    assert rankprof.load("runs").table("modules")["module"] == ["layer"]
    assert "ran in fused or compiled code: layer.self_attn, " in capsys.readouterr().err


class Spanned(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(2, 2)

    def forward(self, x):
        if not hasattr(torch.compiler, "is_compiling"):  # this Dynamo cannot trace a context manager
            return self.linear(x).sin()
        with rankprof.span("inside"):
            return self.linear(x).sin()


@pytest.mark.parametrize("how", ["watch the wrapper", "watch the model", "compile in place"])
def test_a_compiled_model_keeps_one_whole_graph_and_is_timed(how):
    graphs, model = [], Spanned()
    options = {"fullgraph": True, "backend": lambda graph, inputs: graphs.append(graph) or graph}
    torch.compiler.reset()
    with rankprof.profile("runs", module_depth=1), warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*(hook|Dynamo|graph).*")
        if how == "watch the wrapper":
            model = rankprof.watch(torch.compile(model, **options))
        elif how == "watch the model":
            model = torch.compile(rankprof.watch(model), **options)
        else:
            rankprof.watch(model).compile(**options)
        for _ in rankprof.iterate(range(40)):
            model(torch.ones(2)).sum().backward()
    assert len(graphs) == 1
    timed = rows(rankprof.load("runs"), "modules", module="Spanned", iteration=5)
    assert [(row["calls"], row["backward_ms"] > 0) for row in timed] == [(1, True)]
