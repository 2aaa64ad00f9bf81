"""Loaders that fetch ahead or on another thread, and batches whose rows are no samples."""

import queue
import threading

import pytest
import torch
from cpu_loops import Sleepy, X, counts, one_ahead, sgd, update
from harness import rows
from torch import nn
from torch.utils.data import DataLoader, SubsetRandomSampler

import rankprof


@pytest.mark.parametrize("trains_from_a_loader", [True, False])
def test_the_last_batch_of_an_evaluation_that_fetches_ahead_is_evaluated(trains_from_a_loader):
    model, held_out = Sleepy(), DataLoader([X] * 3, batch_size=None)  # it stays in train mode, as a loss's wrapper may
    training = DataLoader([X] * 4, batch_size=None) if trains_from_a_loader else [X] * 4
    with rankprof.profile("runs") as run:
        optimizer = sgd(model)
        for _ in range(3):
            for batch in training:
                update(optimizer, model(batch))
            with torch.no_grad():
                for batch in one_ahead(held_out):
                    model(batch)
    assert counts(run) == {"train": 12, "eval": 9}
    assert not any(run.table("iterations")["forward_no_grad_ms"])


def test_a_training_batch_that_was_fetched_ahead_does_not_join_the_forwards_of_an_evaluation():
    model = Sleepy()
    with rankprof.profile("runs") as run:
        optimizer = sgd(model)
        for number, batch in enumerate(one_ahead(DataLoader([X] * 12, batch_size=None))):
            update(optimizer, model.train()(batch))
            with torch.no_grad():
                for _ in range(3 * (number % 4 == 1)):
                    model.eval()(X)
    assert counts(run) == {"train": 12, "eval": 9}


def test_samplers_may_split_one_dataset_and_its_evaluation_may_leave_gradients_on():
    model, data = Sleepy(), torch.ones(24, 2)
    training, held_out = (DataLoader(data, 4, sampler=SubsetRandomSampler(each)) for each in (range(16), range(16, 24)))
    with rankprof.profile("runs") as run:
        optimizer = sgd(model)
        for _ in range(3):
            for batch in training:
                update(optimizer, model.train()(batch))
            for batch in held_out:
                model.eval()(batch)
    assert counts(run) == {"train": 12, "eval": 6}
    assert set(run.table("iterations")["samples"]) == {4}


def test_a_teacher_on_the_first_batch_of_a_new_dataset_leaves_its_samples_to_be_counted():
    model, teacher = Sleepy(), Sleepy().eval()
    with rankprof.profile("runs") as run:
        optimizer = sgd(model)
        for loader in [DataLoader(torch.ones(16, 2), 4) for _ in range(3)]:
            for batch in loader:
                with torch.no_grad():
                    target = teacher(batch)
                update(optimizer, model(batch) - target)
    assert (counts(run), run.table("iterations")["samples"]) == ({"train": 12}, [4] * 12)


class InBackground(DataLoader):
    def __iter__(self):
        batches, ready = super().__iter__(), queue.SimpleQueue()
        threading.Thread(target=lambda: list(map(ready.put, batches))).start()
        return (ready.get() for _ in range(len(self)))


def test_the_wait_for_batches_from_another_thread_is_unknown():
    model, loader = Sleepy(), InBackground([X] * 4, batch_size=None)
    with rankprof.profile("runs") as run:
        optimizer = sgd(model)
        for _ in range(3):
            for batch in loader:
                update(optimizer, model(batch))
    assert run.table("iterations")["data_ms"] == [None] * 12


class Graphs:
    def __init__(self, graphs):
        self.nodes = torch.cat(graphs)

    def __call__(self):
        return self.nodes


@pytest.mark.parametrize(
    ("collate", "length", "samples"),
    [
        (torch.stack, 6, [4, 4, 4, 2]),
        (torch.stack, 4, [4, 4, 4, 2]),
        (nn.utils.rnn.pad_sequence, 6, [None] * 4),  # the sequence comes first
        (torch.cat, 6, [None] * 4),
        (Graphs, 6, [None] * 4),
    ],
)
def test_rows_count_as_samples_only_if_they_fit_the_size_of_the_loaders_batches(collate, length, samples):
    model = Sleepy()
    with rankprof.profile("runs") as run:
        optimizer = sgd(model)
        for batch in DataLoader([torch.ones(length, 2)] * 14, batch_size=4, collate_fn=collate):
            update(optimizer, model(batch() if callable(batch) else batch))
    assert run.table("iterations")["samples"] == samples


@pytest.mark.parametrize("ahead", [False, True])
@pytest.mark.parametrize("endless", [False, True])
def test_an_evaluation_between_the_first_fetch_and_its_training_does_not_make_its_data_training_data(ahead, endless):
    model, loader = Sleepy(), DataLoader([X] * 9, batch_size=None)
    held_out = DataLoader([X] * (20 if endless else 2), batch_size=None)
    with rankprof.profile("runs") as run:
        optimizer, stream = sgd(model), iter(held_out)
        for number, batch in enumerate(one_ahead(loader) if ahead else loader):
            if number % 4 == 0:
                with torch.no_grad():
                    for each in (next(stream) for _ in range(2)) if endless else held_out:
                        model.eval()(each)
            update(optimizer, model.train()(batch))
    assert counts(run) == {"train": 9, "eval": 4}
    assert {(row["samples"], row["forward_no_grad_ms"]) for row in rows(run, "iterations", warmup=False)} == {(4, 0)}


@pytest.mark.parametrize("in_halves", [False, True])
def test_a_batch_of_tokens_that_is_run_twice_has_its_samples_once(in_halves):
    class Embeds(torch.nn.Embedding):
        def forward(self, input_ids):
            return super().forward(input_ids).sum()

    model = Embeds(4, 4)
    optimizer = sgd(model)
    with rankprof.profile() as run:
        for batch in torch.utils.data.DataLoader(torch.ones(20, 6, dtype=torch.long), batch_size=4):
            for given in batch.split(2) if in_halves else (batch, batch):
                model(given).backward()
            optimizer.step()
    assert run.table("iterations")["samples"] == [4] * 5
