"""Samples, tokens and padding are read from the model's inputs, with no synchronisation. The record says what ran."""

import types

import planted
import pytest
import torch
from harness import KIND, needs_cuda, rows, slow, torchrun
from torch import nn
from torch.utils.data import DataLoader

import rankprof


class Text(nn.Module):
    def __init__(self, encoder_decoder):
        super().__init__()
        self.config, self.linear = types.SimpleNamespace(is_encoder_decoder=encoder_decoder), nn.Linear(2, 2)

    def forward(self, input_ids=None, attention_mask=None, labels=None, input_features=None):
        return self.linear(torch.ones(2, device=KIND)).sum()


def batch(number, names):
    mask, labels = torch.ones(3, 16, dtype=torch.int64), torch.ones(3, 48, dtype=torch.int64)
    mask[0, number + 1 :], labels[1, 8:] = 0, -100
    every = {"input_ids": mask + 1, "attention_mask": mask, "labels": labels, "input_features": torch.ones(3, 8, 20)}
    return {name: every[name] for name in names}


def trained(model, batches):
    with rankprof.profile("runs") as run:
        optimizer = torch.optim.SGD(model.to(KIND).parameters(), lr=0.1)
        for each in batches:
            inputs = {name: value.to(KIND) for name, value in each.items()}
            syncs = planted.counter("host_syncs")
            model(**inputs).backward()
            optimizer.step()
            assert planted.counter("host_syncs") == syncs
    table = rows(run, "iterations")
    return run, [[row[name] for name in ("samples", "tokens", "decoder_tokens", "real_tokens")] for row in table]


@pytest.mark.parametrize(
    ("encoder_decoder", "names", "expected"),
    [
        (False, ("input_ids", "attention_mask", "labels"), lambda number: [3, 48, None, 33 + number]),
        (False, ("input_ids",), lambda number: [3, 48, None, None]),
        (True, ("input_ids", "attention_mask", "labels"), lambda number: [3, 192, 144, 33 + number + 104]),
        (True, ("input_features", "labels"), lambda number: [3, 144, 144, 104]),
        (False, ("input_features",), lambda number: [3, None, None, None]),
    ],
    ids=["decoder only", "no mask", "encoder and decoder", "speech", "no tokens"],
)
def test_the_inputs_are_counted(encoder_decoder, names, expected):
    loader = DataLoader([batch(number, names) for number in range(4)], batch_size=None)
    run, counts = trained(Text(encoder_decoder), loader)
    # The first batch is fetched before any device is known to be in use.
    assert counts[1:] == [expected(number) for number in range(1, 4)]
    assert (run.workload["model"], run.workload["parameters"]) == ("Text", 6)
    assert run.workload["batch"] == {name: list(value.shape) for name, value in batch(0, names).items()}


def test_padding_is_unknown_where_a_batch_on_the_device_cannot_be_tied_to_one_on_the_cpu():
    def two_ahead(loader):
        waiting = []
        for each in loader:
            waiting.append(each)
            if len(waiting) == 3:
                yield waiting.pop(0)

    loader = DataLoader([batch(number, ("input_ids", "attention_mask")) for number in range(6)], batch_size=None)
    _, counts = trained(Text(False), two_ahead(loader))
    assert [each[3] for each in counts] == ([33, 34, 35, 36] if KIND == "cpu" else [None] * 4)


@slow
@needs_cuda
def test_a_shard_under_fsdp1_is_not_given_as_the_models_size():
    source = """
        import planted, torch
        from torch.distributed.fsdp import FullyShardedDataParallel
        device = planted.start()
        model = FullyShardedDataParallel(torch.nn.Linear(8, 8).to(device))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(3):
            model(torch.ones(4, 8, device=device)).sum().backward()
            optimizer.step()
        planted.finish()
    """
    torchrun(2, source, env={"RANKPROF": 1})
    assert [rankprof.load("rankprof-runs").workload[key] for key in ("model", "parameters")] == ["Linear", None]
