"""Inference with no markers, and generation inside training."""

import asyncio
import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from cpu_loops import Sleepy, X, counts, sgd, update
from harness import median, planted, rows, timing
from outputs import report_json
from tiny_gpt import Gpt
from torch import nn
from torch.utils.data import DataLoader

import rankprof
from rankprof.hooks.timing.sampling import Sampler

PROMPTS = torch.ones(3, 7, dtype=torch.long)


@timing
def test_a_call_of_generate_is_one_iteration_with_prefill_and_decode_apart():
    model = Gpt(prompt_ms=30, token_ms=10)
    with rankprof.profile() as run:
        for _ in range(5):
            model.generate(PROMPTS, 5)
            time.sleep(0.02)
    assert counts(run) == {"inference": 5}
    times_ms = [median(run, "iterations", f"{part}_ms") for part in ("time", "prefill", "decode")]
    assert times_ms == [planted(75), planted(31), planted(44)]
    names = "tokens", "generated_tokens", "prompt_tokens", "steps", "samples", "flops"
    assert {tuple(map(row.get, names)) for row in rows(run, "iterations")} == {(15, 15, 21, 5, 3, None)}
    phase = report_json(run.folder)["phases"]["inference"]
    assert (phase["time_to_first_token_ms"], phase["ms_per_step"]) == (planted(31), planted(11))
    assert phase["tokens_per_s"] == pytest.approx(15e3 / phase["step_time_ms"], rel=1e-3)


@timing
def test_the_first_token_of_a_call_comes_after_its_encoder_and_is_not_that_of_a_second_answer():
    class Captioner(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder, self.text = Sleepy(40), Gpt(prompt_ms=20, token_ms=10)

        @torch.no_grad()
        def describe(self):
            self.encoder(X)
            return [self.text.generate(PROMPTS, 3) for _ in range(2)]

    model = Captioner()
    with rankprof.profile() as run:
        for _ in range(5):
            model.describe()
    phase = report_json(run.folder)["phases"]["inference"]
    assert (phase["time_to_first_token_ms"], phase["ms_per_step"]) == (planted(61), planted(13))
    assert [median(run, "iterations", column) for column in ("tokens", "steps", "samples")] == [18, 6, 6]


@timing
def test_in_a_loop_of_the_scripts_own_all_the_time_between_tokens_is_generation():
    model = Sleepy()
    with rankprof.profile() as run:
        optimizer = sgd(model)
        for _ in range(6):
            with torch.no_grad():
                answer = model(X)
                for _ in range(9):
                    time.sleep(0.01)  # as for sampling a token
                    answer = model(answer)
            update(optimizer, model(X))
    assert [median(run, "iterations", name) for name in ("steps", "generation_ms", "other_ms")] == [
        10,
        planted(92),
        planted(0),
    ]


def test_between_samples_every_token_is_counted_and_a_failure_in_a_late_one_is_seen(monkeypatch):
    monkeypatch.setattr(Sampler, "wants", lambda sampler, number: number < 2)
    model, lengths = Gpt(), [3, 3, 3, 3, 9, 1, 2, 12]
    with rankprof.profile() as run:
        for length in lengths:
            model.generate(PROMPTS, length)
        calls = itertools.count()
        failing = model.head.register_forward_hook(lambda *_: {}["missing"] if next(calls) == 6 else None)
        with pytest.raises(KeyError):
            model.generate(PROMPTS, 10)
        failing.remove()
        model.generate(PROMPTS, 5)
    expected = [*((length, True) for length in lengths), (7, False), (5, True)]
    assert [(row["steps"], row["finished"]) for row in rows(run, "iterations")] == expected


@timing
def test_a_method_that_runs_pieces_of_a_model_is_one_iteration():
    class Autoencoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = Sleepy(5), Sleepy(20)

        @torch.inference_mode()
        def decode(self, x):
            result = self.second(self.first(x))
            time.sleep(0.01)
            return result

    model = Autoencoder()
    with rankprof.profile() as run:
        for _ in range(5):
            model.decode(X)
    assert counts(run) == {"inference": 5}
    assert [median(run, "iterations", column) for column in ("time_ms", "decode_ms")] == [planted(35), planted(25)]


@pytest.mark.parametrize("in_turn", [True, False])
@timing
def test_calls_of_a_larger_model_are_no_pause_and_no_drift_and_keep_their_own_first_token(in_turn):
    small, large = Sleepy(3), Gpt(prompt_ms=30, token_ms=10)
    with rankprof.profile() as run, torch.no_grad():
        for number in range(48):
            is_large = number % 4 == 3 if in_turn else number >= 32
            large.generate(PROMPTS, 5) if is_large else small(X)
    found = report_json(run.folder)
    phase = found["phases"]["inference"]
    assert (found["findings"], phase["steps"]) == ([], 5)
    assert [phase["time_to_first_token_ms"], phase["ms_per_step"]] == [planted(30), planted(10)]
    assert any("calls several models" in each for each in found["notes"])


@pytest.mark.parametrize(("rows_then", "kinds"), [(40, []), (4, ["spike"])])
@timing
def test_a_long_call_is_a_spike_only_if_it_was_given_no_more_than_the_rest(rows_then, kinds):
    model = Sleepy()
    with rankprof.profile() as run, torch.no_grad():
        for index in range(24):
            model.ms = 150 if index % 8 == 5 else 10
            model(torch.ones(rows_then if index % 8 == 5 else 4, 2))
    assert [each["kind"] for each in report_json(run.folder)["findings"]] == kinds


def test_a_method_that_loops_over_a_loader_is_no_single_call():
    class Scorer(nn.Linear):
        @torch.no_grad()
        def score_all(self):
            return [self(batch) for batch in torch.utils.data.DataLoader(torch.ones(12, 2), batch_size=2)]

    with rankprof.profile() as run:
        Scorer(2, 2).score_all()
    assert counts(run) == {"inference": 6}


def test_calls_on_new_threads_and_calls_that_fail_are_recorded():
    model = Gpt()
    with rankprof.profile() as run:
        for _ in range(3):
            (thread := threading.Thread(target=model.generate, args=(PROMPTS, 3))).start()
            thread.join()
        with pytest.raises(IndexError) as kept:
            model.generate(PROMPTS * 1000, 3)
        model.generate(PROMPTS, 3)
    assert kept.value and [row["finished"] for row in rows(run, "iterations")] == [True] * 3 + [False, True]


@pytest.mark.parametrize("shared", [True, False])
@timing
def test_calls_that_overlap_are_whole_or_left_out_and_give_no_throughput(shared):
    """As in a server with a thread for each request. The second begins later, and goes on after the first has ended."""
    first = Gpt(prompt_ms=5, token_ms=5)
    second = first if shared else Gpt(prompt_ms=5, token_ms=5)
    with rankprof.profile() as run:
        second.generate(PROMPTS, 20)
        for _ in range(4):
            (thread := threading.Timer(0.03, second.generate, args=(PROMPTS, 30))).start()
            first.generate(PROMPTS, 20)
            thread.join()
        assert "iteration_ms" in rankprof.metrics() and "tokens_per_s" not in rankprof.metrics()
    assert [(row["steps"], row["tokens"]) for row in rows(run, "iterations")] == [(20, 60)] * 5
    report = report_json(run.folder)
    assert report["phases"]["inference"]["tokens_per_s"] is None and "between calls" not in report["verdict"]
    assert any("several threads called models at once" in note for note in report["notes"])


@pytest.mark.parametrize("shared", [True, False])
def test_a_thread_that_generates_from_the_start_does_not_change_the_training_iterations(shared):
    """The two threads race for the first iteration, so the job runs several times."""

    def generate_until(model, done):
        while not done.is_set():
            model.generate(PROMPTS, 10)

    for _ in range(8):
        model, done = Gpt(prompt_ms=5, token_ms=2), threading.Event()
        actor, optimizer = model if shared else Gpt(prompt_ms=5, token_ms=2), sgd(model)
        with rankprof.profile() as run:
            (thread := threading.Thread(target=generate_until, args=(actor, done))).start()
            for _ in range(6):
                model(PROMPTS, PROMPTS).backward()
                optimizer.step()
            done.set()
            thread.join()
        assert [(row["phase"], row["finished"]) for row in rows(run, "iterations")] == [("train", True)] * 6
        assert [row["tokens"] for row in rows(run, "iterations", warmup=False)] == [21] * 4


class Streaming(Gpt):
    @torch.no_grad()
    def generate(self, idx, count):
        for _ in range(count):
            yield (idx := self(idx)[:, -1:].argmax(-1))


class Asynchronous(Gpt):
    async def generate(self, idx, count):
        for _ in range(count):
            with torch.no_grad():
                idx = self(idx)[:, -1:].argmax(-1)
            await asyncio.sleep(0)


def test_a_generator_that_runs_alone_is_one_call():
    model = Streaming()
    with rankprof.profile() as run:
        for _ in range(3):
            list(model.generate(PROMPTS, 6))
    assert [(row["steps"], row["tokens"]) for row in rows(run, "iterations")] == [(6, 18)] * 3


@pytest.mark.parametrize("way", ["generators", "coroutines", "threads"])
def test_calls_that_take_turns_or_change_their_thread_have_an_iteration_for_each_forward(way):
    model = Asynchronous() if way == "coroutines" else Streaming()

    async def together(calls):
        await asyncio.gather(*calls)

    with rankprof.profile() as run, ThreadPoolExecutor(1) as even, ThreadPoolExecutor(1) as odd:
        for _ in range(3):
            calls = [model.generate(PROMPTS, 6) for _ in range(2)]
            if way == "generators":
                list(zip(*calls))
            elif way == "coroutines":
                asyncio.run(together(calls))
            else:
                for call, thread in itertools.product(calls, [even, odd] * 3):
                    thread.submit(next, call).result()
    # The first forward was taken for the start of a whole call.
    assert [(row["finished"], row["steps"]) for row in rows(run, "iterations")] == [(True, None)] * 35


@pytest.mark.parametrize("marks", [False, True])
def test_calls_before_training_or_before_a_marked_iteration_are_taken_back(marks):
    model = Sleepy()
    optimizer = sgd(model)
    with rankprof.profile() as run:
        with torch.no_grad():
            for _ in range(4):
                model(torch.ones(9, 2))
        for _ in rankprof.iterate(range(3), "mine") if marks else range(3):
            model(X).sum().backward()
            optimizer.step()
    assert counts(run) == {"mine" if marks else "train": 3}
    assert run.workload["batch"] == {"x": [4, 2]}


def written_out(model):
    answer = PROMPTS
    with torch.no_grad():
        for _ in range(6):
            answer = model(answer)[:, -1:].argmax(-1)


@pytest.mark.parametrize("generate", [lambda model: model.generate(PROMPTS, 6), written_out])
@timing
def test_in_training_generation_and_scoring_are_parts_and_their_tokens_are_not_trained(generate):
    policy, reference = Gpt(prompt_ms=10, token_ms=10), Gpt(prompt_ms=20).requires_grad_(False)
    optimizer = sgd(policy)
    with rankprof.profile() as run:
        for _ in range(6):
            generate(policy)
            with torch.no_grad():
                for _ in range(3):  # micro-batches, which are no generation
                    reference(PROMPTS)
            policy(PROMPTS[:2], PROMPTS[:2]).backward()
            optimizer.step()
    assert counts(run) == {"train": 6}
    times_ms = [median(run, "iterations", f"{part}_ms") for part in ("generation", "forward_no_grad", "forward")]
    assert times_ms == [planted(66), planted(63), planted(11)]
    assert [median(run, "iterations", column) for column in ("tokens", "generated_tokens", "steps")] == [14, 18, 6]


@pytest.mark.parametrize(("every", "evaluations"), [(1, 0), (20, 2)])
def test_generation_in_eval_mode_is_a_rollout_only_if_it_comes_as_often_as_one(every, evaluations):
    model = Gpt()
    optimizer = sgd(model)
    with rankprof.profile() as run:
        for index in range(41):
            if index % every == 0:
                model.eval().generate(PROMPTS, 3)
            model.train()(PROMPTS, PROMPTS).backward()
            optimizer.step()
    assert counts(run).get("eval", 0) == evaluations
    assert sum(row["generation_ms"] > 0 for row in rows(run, "iterations")) == 40 * (every == 1)


@pytest.mark.parametrize("trains_from_a_buffer", [False, True])
def test_generation_on_held_out_prompts_is_evaluation_however_often_the_job_rolls_out(trains_from_a_buffer):
    model = Gpt()
    optimizer = sgd(model)
    training, held_out, buffer = (DataLoader([PROMPTS] * count, batch_size=None) for count in (12, 2, 1))
    with rankprof.profile() as run:
        for index, prompts in enumerate(training):
            model.eval().generate(prompts, 3)
            for batch in buffer if trains_from_a_buffer else [prompts]:
                model.train()(batch, batch).backward()
                optimizer.step()
            for batch in held_out if index % 4 == 3 else ():
                model.eval().generate(batch, 5)
    assert counts(run) == {"train": 12, "eval": 6}
    assert {row["steps"] for row in rows(run, "iterations", phase="train", warmup=False)} == {3}


@pytest.mark.parametrize("by_a_copy", [False, True])
def test_a_sample_that_is_generated_after_each_epoch_is_an_evaluation(by_a_copy):
    model, training = Gpt(), DataLoader([PROMPTS] * 3, batch_size=None)
    sampled = Gpt() if by_a_copy else model
    optimizer = sgd(model)
    with rankprof.profile() as run:
        for _ in range(3):
            for batch in training:
                model.train()(batch, batch).backward()
                optimizer.step()
            sampled.eval().generate(PROMPTS, 5)
    assert counts(run) == {"train": 9, "eval": 3}
    assert not any(run.table("iterations")["generation_ms"])


def test_a_note_says_how_to_give_tokens_that_are_not_known():
    class TakesText(Gpt):
        def forward(self, text):
            return super().forward(torch.tensor([list(text)]) % 50).sum()

    model = TakesText()
    optimizer = sgd(model)
    with rankprof.profile() as run:
        for _ in range(4):
            model(b"some text").backward()
            optimizer.step()
    assert "Tokens are not known for train. Call rankprof.count(tokens=...)" in " ".join(
        report_json(run.folder)["notes"]
    )


@pytest.mark.filterwarnings("ignore")  # PyTorch has deprecated both
@pytest.mark.parametrize(
    "packed", [lambda model: torch.jit.freeze(torch.jit.script(model)), torch.ao.quantization.quantize_dynamic]
)
def test_a_model_whose_weights_are_no_parameters_is_recorded(packed):
    model = packed(nn.Sequential(nn.Linear(2, 2)).eval())
    with rankprof.profile() as run:
        for _ in range(5):
            model(X)
    assert counts(run) == {"inference": 5}
    assert run.table("iterations")["flops"] == [None] * 5


@pytest.mark.parametrize(("slices", "samples"), [(1, 4), (4, None)])
def test_a_slice_of_a_batch_is_not_taken_for_its_samples(slices, samples):
    class Vae(nn.Module):
        def __init__(self):
            super().__init__()
            self.decoder = Sleepy()

        def decode(self, x):
            return torch.cat([self.decoder(each) for each in x.chunk(slices)])

    model = Vae()
    with rankprof.profile() as run, torch.no_grad():
        for _ in range(5):
            model.decode(X)
    assert run.table("iterations")["samples"] == [samples] * 5
