"""Finding iterations, on the CPU. A `profile()` with no other call detects as `RANKPROF=1` does."""

import copy
import queue
import threading
import time

import pytest
import torch
import torch.utils.checkpoint
from cpu_loops import Sleepy, X, counts, sgd
from harness import median, planted, rows, timing
from torch import nn
from torch.utils.data import DataLoader

import rankprof


class Batches(torch.utils.data.Dataset):
    def __init__(self, count, ms):
        self.count, self.ms = count, ms

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        time.sleep(self.ms / 1e3)
        return X


class SlowSgd(torch.optim.SGD):
    def step(self, closure=None):
        loss = super().step(closure)
        time.sleep(0.01)
        return loss


def profiled(train, **options):
    with rankprof.profile("runs", **options):
        train()
    return rankprof.load("runs")


def accumulation(model):
    optimizer = sgd(model)
    for number in range(1, 16):
        model(X).sum().backward()
        if number % 3 == 0:
            optimizer.step()


def two_optimizers(model):
    optimizers = sgd(model), sgd(model)
    for _ in range(5):
        loss = model(X).sum()
        for optimizer in optimizers:
            torch.autograd.grad(loss, model.bias, retain_graph=True)
            optimizer.step()


def skipped_steps(model):
    if not hasattr(torch.amp, "GradScaler"):
        pytest.skip("this PyTorch scales only on CUDA")
    optimizer, scaler = sgd(model), torch.amp.GradScaler("cpu")
    for number in range(5):
        optimizer.zero_grad()
        scaler.scale(model(X).sum() * (float("inf") if number % 2 else 1)).backward()
        scaler.step(optimizer)
        scaler.update()


def step_in_backward(model):
    for parameter in model.parameters():
        optimizer = torch.optim.SGD([parameter], lr=0.01)
        parameter.register_post_accumulate_grad_hook(lambda _, optimizer=optimizer: optimizer.step())
    for _ in range(5):
        model(X).sum().backward()


def closure(model):
    def evaluate():
        optimizer.zero_grad()
        loss = model(X).square().sum()
        loss.backward()
        return loss

    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3)
    for _ in range(5):
        optimizer.step(evaluate)


def a_step_that_raises(model):
    optimizer = sgd(model)
    for number in range(5):
        model(X).sum().backward()
        if number == 1:
            with pytest.raises(ZeroDivisionError):
                optimizer.step(lambda: 1 / 0)
        optimizer.step()


def a_teacher(model):
    optimizer, teacher = sgd(model), copy.deepcopy(model).eval()
    for batch in DataLoader(Batches(5, 0), batch_size=None):
        with torch.no_grad():
            target = teacher(batch) + model(batch)
        nn.MSELoss()(model(batch), target).backward()
        optimizer.step()


def a_compiled_function(model):
    graphs, optimizer = [], sgd(model)
    torch.compiler.reset()
    loss_of = torch.compile(lambda x: model(x).sum(), fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    for _ in range(5):
        loss_of(X).backward()
        optimizer.step()
    assert len(graphs) == 1


def a_compiled_model(model):
    graphs, model = [], nn.Sequential(model)
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    optimizer = sgd(model)
    for _ in range(5):
        compiled(X).sum().backward()
        optimizer.step()
    assert len(graphs) == 1


def odd_modules(model):
    """Lazy, scripted, unhashable, and with attributes that hide `nn.Module`'s methods."""

    class Odd(nn.Sequential):
        __hash__ = None
        buffers = modules = parameters = named_children = ()

    optimizer = sgd(model)
    odd = Odd(nn.LazyLinear(2), torch.jit.script(nn.Linear(2, 2)), model)
    for _ in range(5):
        odd(X).sum().backward()
        optimizer.step()


LOOPS = (
    odd_modules,
    accumulation,
    two_optimizers,
    skipped_steps,
    step_in_backward,
    closure,
    a_step_that_raises,
    a_teacher,
)


@pytest.mark.parametrize("barrier", [False, True])
@pytest.mark.parametrize("loop", [*LOOPS, a_compiled_function, a_compiled_model])
def test_there_is_one_iteration_for_each_update(loop, barrier):
    run = profiled(lambda: loop(nn.Linear(2, 2)), barrier=barrier)
    assert counts(run) == {"train": 5}
    assert run.table("iterations")["gated"] == [False] + [barrier] * 4
    if loop is not a_compiled_function:  # whose model only some versions let us see
        assert run.meta["compile"] == (loop is a_compiled_model)


@timing
def test_both_optimizers_and_a_span_round_them_are_in_their_own_iteration():
    def train():
        model = Sleepy(15)
        optimizers = sgd(model, kind=SlowSgd), sgd(model, kind=SlowSgd)
        for _ in range(7):
            with rankprof.span("forward"):
                loss = model(X).sum()
            loss.backward()
            with rankprof.span("update"):
                for optimizer in optimizers:
                    optimizer.step()

    run = profiled(train)
    assert min(run.table("iterations")["optimizer_ms"]) >= 20
    assert [median(run, "spans", "time_ms", name=name) for name in ("forward", "update")] == [
        planted(15, "cpu"),
        planted(20, "cpu"),
    ]
    assert [row["iteration"] for row in rows(run, "spans", name="update")] == list(range(7))


@timing
def test_only_the_training_loops_own_wait_is_data_loading():
    def train():
        model, ready = Sleepy(25), queue.Queue()
        optimizer, validation = sgd(model), DataLoader(Batches(2, 30), batch_size=None)
        prefetch = threading.Thread(target=lambda: [ready.put(x) for x in DataLoader(Batches(7, 10), batch_size=None)])
        prefetch.start()
        average = copy.deepcopy(model)
        for _ in range(7):
            model(ready.get()).sum().backward()
            optimizer.step()
            with torch.no_grad():
                for batch in validation:
                    average(batch)
        prefetch.join()

    run = profiled(train, warmup=1)
    assert counts(run) == {"train": 7, "eval": 14}
    assert {row["data_ms"] for row in rows(run, "iterations", phase="train")} == {None}
    assert median(run, "iterations", "time_ms", phase="train") == planted(25, "cpu")
    assert median(run, "iterations", "data_ms", phase="eval") == planted(30, "cpu")


@timing
def test_evaluation_with_no_loader_gives_back_the_time_that_follows_it():
    def train():
        model = Sleepy(10)
        optimizer = sgd(model)
        for _ in range(7):
            time.sleep(0.06)
            model.train()(X).sum().backward()
            optimizer.step()
            with torch.no_grad():
                for _ in range(2):
                    model.eval()(X)

    run = profiled(train)
    assert counts(run) == {"train": 7, "eval": 14}
    assert [median(run, "iterations", "time_ms", phase=phase) for phase in ("train", "eval")] == [
        planted(70, "cpu"),
        planted(10, "cpu"),
    ]


@timing
def test_marked_iterations_win_over_detection_and_get_their_parts():
    def train():
        model = Sleepy(15)
        optimizer = sgd(model)
        for number, batch in enumerate(rankprof.iterate(DataLoader(Batches(9, 15), batch_size=None))):
            for _ in range(2):
                model(batch).sum().backward()
                optimizer.step()
            if number == 6:
                break
        accumulation(model)

    run = profiled(train)
    assert counts(run) == {"train": 7}
    assert [median(run, "iterations", name) for name in ("data_ms", "forward_ms")] == [
        planted(15, "cpu"),
        planted(30, "cpu"),
    ]


def test_marking_only_evaluation_leaves_training_to_detection():
    def train():
        model = Sleepy()
        optimizer = sgd(model)
        for _ in range(4):
            model(X).sum().backward()
            optimizer.step()
            with rankprof.iteration("score"):
                model(X)

    assert counts(profiled(train)) == {"train": 4, "score": 4}


@pytest.mark.parametrize("when", ["before", "after"])
def test_counts_go_to_their_own_iteration_and_give_throughput(when, capsys):
    def train():
        model = Sleepy(2)
        optimizer = sgd(model)
        for number in range(5):
            if when == "before":
                rankprof.count(tokens=100 + number, flops=3e14)
            model(X).sum().backward()
            optimizer.step()
            if when == "after":
                rankprof.count(tokens=100 + number)
                rankprof.count(flops=3e14)

    run = profiled(train)
    table = run.table("iterations")
    assert (table["tokens"], table["flops"]) == ([100, 101, 102, 103, 104], [3e14] * 5)
    seconds = sum(table["time_ms"][2:]) / 1e3
    assert run.throughput["train"] == pytest.approx({"tokens_per_s": 309 / seconds, "flops_per_s": 9e14 / seconds})
    assert "tokens/s, " in capsys.readouterr().err


@pytest.mark.parametrize(("argument", "tokens"), [("input_ids", 2 * 12), ("users", None)])
def test_tokens_are_filled_in_only_where_that_is_certain(argument, tokens):
    class Embedder(nn.Sequential):
        def forward(self, input_ids=None, users=None):
            return super().forward(users if input_ids is None else input_ids)

    def train():
        model = Embedder(nn.Embedding(2, 2), nn.Linear(2, 2))
        optimizer = sgd(model)
        for _ in range(3):
            for _ in range(2):
                with torch.autocast("cpu", torch.bfloat16):
                    model(**{argument: torch.ones(3, 4, dtype=torch.int64)}).sum().backward()
            optimizer.step()

    run = profiled(train)
    assert (run.table("iterations")["tokens"], run.meta["dtype"]) == ([tokens] * 3, "bf16")


def test_a_source_and_a_target_are_both_counted_though_they_share_an_embedding_or_a_start():
    class Translator(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding = nn.Embedding(4, 2)

        def forward(self, source, target):
            return self.embedding(source).sum() + self.embedding(target).sum()

    class Separate(Translator):
        def __init__(self):
            super().__init__()
            self.other = nn.Embedding(4, 2)

        def forward(self, source, target):
            return self.embedding(source).sum() + self.other(target).sum()

    text = torch.ones(4, 10, dtype=torch.long)
    for model in (Separate(), Translator()):
        with rankprof.profile("runs") as run:
            optimizer = sgd(model)
            for _ in range(3):
                model(text, text[:, :6]).backward()
                optimizer.step()
        assert run.table("iterations")["tokens"][1:] == [64] * 2


def test_a_peak_in_backward_counts_the_gradients_of_its_nearer_end():
    def train():
        model = nn.Sequential(*(nn.Linear(3000, 3000, bias=False) for _ in range(3)))
        model(torch.ones(1, 3000)).sum().backward()
        sgd(model).step()

    with open("/proc/self/clear_refs", "w") as references:
        references.write("5")  # forgets the peak of earlier tests
    (peak,) = rows(profiled(train), "peaks")
    assert peak["gradient_bytes"] == peak["parameter_bytes"] == 3 * 3000 * 3000 * 4


@pytest.mark.parametrize(
    ("owner", "name", "lost"),
    [
        (torch.distributed.ProcessGroup, "send", "some transfers"),
        (nn.parallel.DistributedDataParallel, "_post_forward", "DDP's reductions"),
        (torch.utils.checkpoint, "_CheckpointFrame", "recomputation"),
    ],
)
def test_if_torch_has_moved_what_we_wrap_there_is_one_warning_and_the_rest_is_recorded(
    owner, name, lost, monkeypatch, capsys
):
    monkeypatch.delattr(owner, name)
    assert counts(profiled(lambda: accumulation(nn.Linear(2, 2)))) == {"train": 5}
    (warning,) = [line for line in capsys.readouterr().err.splitlines() if "not recording" in line]
    assert lost in warning
