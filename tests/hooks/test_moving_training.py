"""Training that moves between threads is followed. Threads that train at once are kept apart."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from cpu_loops import sgd
from harness import median, planted, rows, timing
from tiny_gpt import Gpt

import rankprof

TOKENS = torch.ones(2, 7, dtype=torch.long)


def update(model, optimizer, tokens=TOKENS):
    model(tokens, tokens).backward()
    optimizer.step()


@pytest.mark.parametrize("threads", [[0, 1] * 6, [0] + [1] * 11, [0] * 5 + [1, 2, 2, 0, 1, 0, 0]])
@timing
def test_updates_that_a_pool_runs_are_an_iteration_each(threads):
    model, pools = Gpt(prompt_ms=20), [ThreadPoolExecutor(1) for _ in range(3)]
    optimizer = sgd(model)
    with rankprof.profile() as run:
        for thread in threads:
            pools[thread].submit(update, model, optimizer).result()
    expected = [None if number == threads.index(1) else 14 for number in range(12)]
    assert [row["tokens"] for row in rows(run, "iterations")] == expected
    assert median(run, "iterations", "forward_ms") == planted(21)
    assert median(run, "iterations", "time_ms") < 30


def test_micro_batches_and_steps_may_each_come_on_another_thread():
    model, pools = Gpt(), [ThreadPoolExecutor(1) for _ in range(3)]
    optimizer = sgd(model)
    with rankprof.profile() as run:
        for number in range(9):
            for shift in range(2):
                pools[(number + shift) % 3].submit(lambda: model(TOKENS, TOKENS).backward()).result()
            pools[number % 3].submit(optimizer.step).result()
    assert [row["tokens"] for row in rows(run, "iterations", warmup=False)] == [28] * 7


def test_a_second_model_that_trains_meanwhile_on_another_thread_stays_out():
    model, other, done = Gpt(prompt_ms=5), Gpt(prompt_ms=1), threading.Event()
    optimizers = sgd(model), sgd(other)

    def train_the_other():
        while not done.is_set():
            update(other, optimizers[1], TOKENS.repeat(2, 1))

    with rankprof.profile() as run:
        update(model, optimizers[0])
        (thread := threading.Thread(target=train_the_other)).start()
        for _ in range(19):
            update(model, optimizers[0])
        done.set()
        thread.join()
    assert [row["tokens"] for row in rows(run, "iterations")] == [14] * 20


def test_no_gradient_is_read_while_another_thread_trains():
    """In PyTorch, that is a race which can crash the process."""
    readers = []

    class Watched(torch.nn.Parameter):
        @property
        def grad(self):
            readers.append(threading.current_thread())
            return super().grad

    model, other = Gpt(), Gpt()
    other.head.bias = Watched(other.head.bias.detach())
    optimizer = sgd(model)
    with rankprof.profile(), ThreadPoolExecutor(1) as pool:
        with torch.no_grad():
            other(TOKENS)
        update(model, optimizer)
        assert readers
        pool.submit(lambda: other(TOKENS, TOKENS).backward()).result()
        readers.clear()
        for _ in range(4):
            update(model, optimizer)
        assert not readers
