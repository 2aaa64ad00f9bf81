"""Loaders that fetch ahead or on another thread, and batches whose rows are no samples."""

import queue
import threading

import pytest
import torch
from cpu_loops import Sleepy, X, counts, sgd, update
from torch import nn
from torch.utils.data import DataLoader

import rankprof


def one_ahead(loader):
    """As Accelerate's loader does."""
    batches = iter(loader)
    current = next(batches)
    for following in batches:
        yield current
        current = following
    yield current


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
    ("collate", "samples"),
    [
        (torch.stack, [4, 4, 4, 2]),
        (nn.utils.rnn.pad_sequence, [None] * 4),  # the sequence comes first
        (torch.cat, [None] * 4),
        (Graphs, [None] * 4),
    ],
)
def test_rows_count_as_samples_only_if_they_fit_the_size_of_the_loaders_batches(collate, samples):
    model = Sleepy()
    with rankprof.profile("runs") as run:
        optimizer = sgd(model)
        for batch in DataLoader([torch.ones(6, 2)] * 14, batch_size=4, collate_fn=collate):
            update(optimizer, model(batch() if callable(batch) else batch))
    assert run.table("iterations")["samples"] == samples
