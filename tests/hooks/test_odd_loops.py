"""Loops that differ a little from the usual one: several optimizers, threads, generation, copies and deep nesting."""

import contextlib
import copy
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
from campaign import report
from cpu_loops import Sleepy, X, counts, one_ahead, sgd, update
from harness import planted, rows, timing
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import rankprof


def least_ms(run, phase):
    """A busy host wakes late from most sleeps."""
    return min(row["time_ms"] for row in rows(run, "iterations", phase=phase, warmup=False))


@timing
@pytest.mark.parametrize("loader", [False, True])
@pytest.mark.parametrize("built_inside", [False, True])
@pytest.mark.parametrize("generator_every", [1, 3])
def test_a_gan_has_one_iteration_for_each_batch(loader, built_inside, generator_every):
    generator, critic = Sleepy(4), Sleepy(3)
    optimizers = None if built_inside else (sgd(generator), sgd(critic))
    with rankprof.profile("runs") as run:
        of_generator, of_critic = optimizers or (sgd(generator), sgd(critic))
        for number, real in enumerate(DataLoader([X] * 12, batch_size=None) if loader else [X] * 12):
            with torch.no_grad():
                fake = generator(X)
            update(of_critic, critic(real) - critic(fake))
            if number % generator_every == 0:
                update(of_generator, critic(generator(X)))
    assert counts(run) == {"train": 12}
    for with_generator, ms in ((True, 17), (False, 10))[:generator_every]:
        times = [
            row["forward_ms"] + row["forward_no_grad_ms"]
            for row in rows(run, "iterations", warmup=False)
            if (row["iteration"] % generator_every == 0) == with_generator
        ]
        assert ms <= min(times) < ms + 5
    assert set(run.table("iterations")["samples"][1:]) == {4 if loader else None}


def test_two_models_that_train_on_each_batch_share_its_iteration_and_an_unused_optimizer_changes_nothing():
    first, second = Sleepy(), Sleepy()
    optimizers = sgd(first), sgd(second)
    with rankprof.profile("runs") as run:
        for _ in range(6):
            for model, optimizer in zip((first, second), optimizers):
                update(optimizer, model(X))
    assert counts(run) == {"train": 6}
    with rankprof.profile("runs") as run:
        _unused = sgd(second)
        for number in range(6):
            rankprof.count(tokens=number + 1)
            update(optimizers[0], first(X))
    assert run.table("iterations")["tokens"] == [1, 2, 3, 4, 5, 6]


@timing
@pytest.mark.parametrize("marked", [False, True])
def test_iterations_on_another_thread_take_no_time_out_of_training(marked):
    model, judge, done = Sleepy(30), Sleepy(12), threading.Event()

    def evaluate():
        while not done.is_set():
            with rankprof.iteration("eval"), rankprof.span("score"), torch.no_grad():
                rankprof.count(tokens=7)
                judge(X)

    with rankprof.profile("runs") as run:
        optimizer, thread = sgd(model), threading.Thread(target=evaluate)
        try:
            for number in rankprof.iterate(range(8)) if marked else range(8):
                update(optimizer, model(X))
                if number == 0:
                    thread.start()
        finally:
            done.set()
        thread.join()
    assert counts(run)["train"] == 8
    assert [least_ms(run, phase) for phase in ("train", "eval")] == [
        planted(30, "cpu"),
        planted(12, "cpu"),
    ]
    assert {(row["phase"], row["tokens"]) for row in rows(run, "iterations")} == {("train", None), ("eval", 7)}


def test_threads_that_share_a_phase_lose_no_iteration():
    def serve():
        for _ in rankprof.iterate(range(50), "decode"):
            time.sleep(0.0005)

    with rankprof.profile("runs") as run, rankprof.iteration():
        threads = [threading.Thread(target=serve) for _ in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert [row["iteration"] for row in rows(run, "iterations", phase="decode", finished=True)] == list(range(200))


@pytest.mark.parametrize("where", ["top", "middle"])
def test_an_exception_is_put_in_its_own_iteration(where, capsys):
    from rankprof.cli import main

    model = Sleepy()
    with pytest.raises(ValueError, match="planted"), rankprof.profile("runs"):
        optimizer = sgd(model)
        for number in range(10):
            if (number, where) == (7, "top"):
                raise ValueError("planted")
            loss = model(X)
            if (number, where) == (7, "middle"):
                raise ValueError("planted")
            update(optimizer, loss)
    main(["report", "runs"])
    assert "in train iteration 7" in capsys.readouterr().out


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = Sleepy(30), Sleepy(15)

    def forward(self, x, encoded=None):
        return self.decoder(self.encoder(x) if encoded is None else encoded)

    @torch.no_grad()
    def generate(self, x):
        encoded = self.encoder(x)
        for _ in range(5):
            self(x, encoded)

    def encode(self, x):
        return self.encoder(x)

    def fit(self, evaluate):
        optimizer = sgd(self)
        for _ in range(6):
            update(optimizer, self.train()(X))
            with torch.no_grad():
                evaluate(self.eval())


HELD_OUT = DataLoader([X] * 3, batch_size=None)


@timing
@pytest.mark.parametrize(
    ("evaluate", "ms"),
    [
        (lambda model: [model.generate(X) for _ in range(3)], 105),
        (lambda model: [model.encode(X) for _ in range(3)], 30),
        (lambda model: [model.decoder(model.encoder(X)) for _ in range(3)], 45),
        (lambda model: [(model.generate(batch), model(batch)) for batch in HELD_OUT], 150),
        (lambda model: [(model.generate(batch), model(batch)) for batch in one_ahead(HELD_OUT)], 150),
        (lambda model: [model(batch) for batch in list(HELD_OUT)], 45),
    ],
    ids=["generate", "encode", "submodules", "loader", "prefetching loader", "listed loader"],
)
def test_each_batch_of_an_evaluation_is_one_iteration_and_no_part_of_training(evaluate, ms):
    with rankprof.profile("runs") as run:
        Translator().fit(evaluate)
    assert counts(run) == {"train": 6, "eval": 18}
    assert [least_ms(run, phase) for phase in ("train", "eval")] == [
        planted(45, "cpu"),
        planted(ms, "cpu"),
    ]


def test_an_evaluation_that_follows_the_end_of_an_epoch_keeps_its_first_batch_whole():
    model = Translator()
    with rankprof.profile("runs") as run:
        optimizer = sgd(model)
        for batch in DataLoader([X] * 3, batch_size=None):
            update(optimizer, model(batch))
        with torch.no_grad():
            for batch in one_ahead(HELD_OUT):
                model.eval().generate(batch)
                model(batch)
    assert counts(run) == {"train": 3, "eval": 3}


@pytest.mark.parametrize("backward", [False, True], ids=["evaluates", "goes on to train in eval mode"])
def test_an_evaluation_that_leaves_gradients_on_is_no_training(backward):
    model, training = Sleepy(), DataLoader([X] * 5, batch_size=None)
    with rankprof.profile("runs") as run:
        optimizer = sgd(model)
        for _ in range(2):
            for batch in training:
                model.eval()(batch)  # as an adversarial attack does
                update(optimizer, model.train()(batch))
            for batch in HELD_OUT:
                output = model.eval()(batch)
                if backward:
                    update(optimizer, output)
    assert counts(run) == ({"train": 16} if backward else {"train": 10, "eval": 6})
    assert set(run.table("iterations")["samples"]) == {4}
    if backward:
        # The first forward on the new data is over before its backward shows what it was for.
        first, second = rows(run, "iterations")[5:7]
        assert first["forward_ms"] > second["forward_ms"] / 2 and first["data_ms"] > 0
        assert first["flops"] in (None, second["flops"])
        assert list(run.records[0].phases) == ["train"]


def test_an_evaluation_may_take_gradients_of_its_inputs():
    model, training = Sleepy(), DataLoader([X] * 5, batch_size=None)
    with rankprof.profile("runs") as run:
        optimizer = sgd(model)
        for _ in range(2):
            for batch in training:
                update(optimizer, model.train()(batch))
            for batch in HELD_OUT:
                attacked = batch.clone().requires_grad_()
                (gradient,) = torch.autograd.grad(model.eval()(attacked).sum(), attacked)
                with torch.no_grad():
                    model(attacked + gradient)
    assert (counts(run), set(run.table("iterations")["samples"])) == ({"train": 10, "eval": 6}, {4})
    assert all(row["backward_ms"] > 0 for row in rows(run, "iterations"))


def test_labelling_a_training_batch_in_eval_mode_is_no_evaluation():
    model, labelled, unlabelled = Sleepy(), *(DataLoader([X] * 8, batch_size=None) for _ in range(2))
    with rankprof.profile("runs") as run:
        optimizer = sgd(model)
        for first, second in zip(labelled, unlabelled):
            with torch.no_grad():
                labels = model.eval()(second)
            update(optimizer, model.train()(first) + model(second) * labels)
        with torch.no_grad():
            for batch in HELD_OUT:
                model.eval()(batch)
    assert counts(run) == {"train": 8, "eval": 3}
    assert all(row["forward_no_grad_ms"] > 0 for row in rows(run, "iterations", phase="train")[1:])
    assert {row["samples"] for row in rows(run, "iterations", phase="train")} == {None}  # 4 or 8


def test_a_teacher_that_runs_first_on_each_epochs_new_dataset_is_no_evaluation():
    teacher, student = Sleepy().eval(), Sleepy()
    with rankprof.profile("runs") as run:
        optimizer = sgd(student)
        for loader in [DataLoader([X] * 3, batch_size=None) for _ in range(3)]:
            for batch in loader:
                with torch.no_grad():
                    target = teacher(batch)
                update(optimizer, student(batch) - target)
    assert counts(run) == {"train": 9}


def test_an_evaluation_of_one_batch_may_come_between_a_fetch_and_its_training():
    model = Sleepy()
    with rankprof.profile("runs") as run:
        optimizer = sgd(model)
        for number, batch in enumerate(DataLoader([X] * 12, batch_size=None)):
            if number % 3 == 2:
                with torch.no_grad():
                    model.eval()(next(iter(HELD_OUT)))
            update(optimizer, model.train()(batch))
    assert counts(run) == {"train": 12, "eval": 4}


def test_several_updates_of_a_critic_and_one_of_its_generator_on_a_batch_are_one_iteration():
    generator, critic = Sleepy(), Sleepy()
    with rankprof.profile("runs") as run:
        generating, criticising = sgd(generator), sgd(critic)
        for batch in DataLoader([X] * 3, batch_size=None):
            for _ in range(5):
                with torch.no_grad():
                    fake = generator(batch)
                update(criticising, critic(fake))
            update(generating, critic(generator(batch)))
    assert (len(run.runs), counts(run)) == (1, {"train": 3})


@pytest.mark.parametrize("evaluates", [False, True])
def test_an_evaluations_loader_does_not_join_the_iterations_of_a_gan_that_has_none(evaluates):
    generator, critic = Sleepy(), Sleepy()
    with rankprof.profile("runs") as run:
        generating, criticising = sgd(generator), sgd(critic)
        for number in range(24):
            update(criticising, critic(generator.train()(X).detach()))
            if number % 4 == 0:
                update(generating, critic(generator(X)))
            with torch.no_grad():
                for batch in HELD_OUT if evaluates and number % 8 == 4 else ():
                    generator.eval()(batch)
    assert counts(run) == {"train": 24, **({"eval": 9} if evaluates else {})}


@pytest.mark.parametrize("views", [1, 2])
def test_a_model_that_labels_its_batches_can_still_be_evaluated_on_them(views):
    model, loader = Sleepy(), DataLoader([X] * 4, batch_size=None)
    with rankprof.profile("runs") as run:
        optimizer = sgd(model)
        for _ in range(2):
            for batch in loader:
                with torch.no_grad():
                    labels = sum(model.eval()(batch) for _ in range(views))
                update(optimizer, model.train()(batch) * labels)
            with torch.no_grad():
                for batch in loader:
                    model.eval()(batch)
    assert counts(run) == {"train": 8, "eval": 8}


def test_samples_are_unknown_where_one_backward_follows_batches_of_several_sizes():
    model = Sleepy()
    with rankprof.profile("runs") as run:
        optimizer = sgd(model)
        for acting_rows in (4, 4, 1, 1, 4):
            model(torch.ones(acting_rows, 2))
            update(optimizer, model(X))
    assert run.table("iterations")["samples"] == [4, 4, None, None, 4]


@pytest.mark.parametrize(("profiled", "is_left_on"), [(range(40), True), (range(7, 10), False), (range(20), False)])
def test_torchs_profiler_is_a_debugging_switch_if_it_stays_on_for_much_of_the_run(profiled, is_left_on):
    model = Sleepy()
    with rankprof.profile("runs"), contextlib.ExitStack() as stack:
        optimizer = sgd(model)
        for number in range(40 if is_left_on else 100):
            if number == profiled.start:
                stack.enter_context(torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]))
            if number == profiled.stop:
                stack.close()
            update(optimizer, model(X))
    assert ("torch.profiler" in [each.get("switch") for each in report("runs")["findings"]]) == is_left_on


def test_data_time_is_unknown_unless_a_fetch_was_seen(capsys):
    model = Sleepy()
    for source, known in ((range(4), False), ([X] * 4, True), (None, False)):
        with rankprof.profile("runs") as run:
            optimizer = sgd(model)
            for _ in range(4) if source is None else rankprof.iterate(source):
                update(optimizer, model(X))
                latest = rankprof.metrics()
        assert {ms is not None for ms in run.table("iterations")["data_ms"]} == {known}
        assert ("data_ms" in latest, "forward_ms" in latest) == (known, True)


@pytest.mark.parametrize("keep", [False, True])
def test_a_copy_of_the_model_in_each_iteration_adds_a_bounded_amount_to_the_record(keep):
    def size(iterations):
        model, kept = Sleepy(), []
        with rankprof.profile("runs") as run:
            optimizer = sgd(model)
            for _ in range(iterations):
                twin = copy.deepcopy(model)
                kept += [twin] * keep
                update(optimizer, model(X) + twin(X))
        assert counts(run) == {"train": iterations}
        return Path(run.folder, "rank-00000.jsonl").stat().st_size

    assert size(600) < 2 * size(300)  # growth with the square would give four times


def test_an_evaluation_does_not_stand_for_training_that_was_not_seen():
    model, held_out = Sleepy(), DataLoader([X] * 8, batch_size=None)
    with rankprof.profile("runs") as run:
        for _ in range(4):
            model(X).sum().backward()
            model.weight.data -= 0.01 * model.weight.grad
        with torch.no_grad():
            for batch in held_out:
                model(batch)
    found = report("runs")
    assert len(rows(run, "iterations", phase="eval")) == 8
    assert "training is not recorded. No optimizer stepped." in found["verdict"]
    assert not any("No optimizer stepped" in note for note in found["notes"])


def test_the_calls_that_nested_spans_take_grow_in_step_with_their_depth():
    def calls(depth):
        count, spans = [0], [rankprof.span("level") for _ in range(depth)]
        with rankprof.profile("runs", markers=True) as run, rankprof.iteration():
            sys.setprofile(lambda *_: count.__setitem__(0, count[0] + 1))
            for each in spans:
                each.__enter__()
            for each in reversed(spans):
                each.__exit__(None, None, None)
            sys.setprofile(None)
        assert None not in run.table("spans")["host_ms"]
        return count[0]

    assert calls(800) < 4.5 * calls(200)
    assert calls(3200) < 4.5 * calls(800)


def test_a_crash_is_not_put_where_an_earlier_error_was_caught():
    """Python gives the second error the id of the first."""
    with pytest.raises(ValueError, match="fatal"), rankprof.profile("runs"), rankprof.iteration():
        with contextlib.suppress(ValueError), rankprof.span("retry"):
            raise ValueError("harmless")
        with rankprof.span("loss"):
            raise ValueError("fatal")
    assert report("runs")["findings"][0]["spans"] == ["loss"]


@pytest.mark.parametrize("anew", [False, True])
@pytest.mark.parametrize(("every", "evaluated"), [(4, {"eval": 6}), (1, {})])
def test_a_copy_that_runs_now_and_then_is_evaluated_and_one_that_always_runs_is_a_teacher(every, evaluated, anew):
    model = Sleepy()
    average = copy.deepcopy(model).eval()
    with rankprof.profile("runs") as run:
        optimizer = sgd(model)
        for number in range(1, 13):
            update(optimizer, model(X))
            if number % every == 0:
                average = copy.deepcopy(model).eval() if anew else average
                with torch.no_grad():
                    average(X), average(X)
    assert counts(run) == {"train": 12, **evaluated}


@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_a_forward_inside_a_reentrant_checkpoint_trains_unless_it_is_in_eval_mode():
    model = Sleepy(5)
    with rankprof.profile("runs") as run:
        optimizer = sgd(model)
        for batch in DataLoader([X] * 6, batch_size=None):
            update(optimizer, checkpoint(model, batch.clone().requires_grad_(), use_reentrant=True))
        with torch.no_grad():
            checkpoint(model.eval(), X, use_reentrant=True)
    assert counts(run) == {"train": 6, "eval": 1}
    for row in rows(run, "iterations", phase="train"):
        assert (row["forward_ms"] >= 5, row["forward_no_grad_ms"], row["samples"]) == (True, 0, 4)


@pytest.mark.parametrize("compiles", [False, True])
@timing
def test_a_module_whose_call_bypasses_torchs_has_its_forward(compiles):
    class Direct(nn.Linear):
        def __call__(self, x):
            return self.forward(x)

    class Slow(Direct):
        def forward(self, x):
            time.sleep(0.02)
            return super().forward(x)

    model, own_call = Slow(4, 4), vars(Direct)["__call__"]
    optimizer = sgd(model)
    head = Direct(4, 4)
    if compiles:
        head = torch.compile(lambda x, layer=head: layer(x), backend="eager", fullgraph=True)
    with rankprof.profile() as run:
        for _ in range(6):
            head(model(torch.ones(2, 4))).sum().backward()
            optimizer.step()
    assert min(row["forward_ms"] for row in rows(run, "iterations", warmup=False)) == planted(20, "cpu")
    assert vars(Direct)["__call__"] is own_call
