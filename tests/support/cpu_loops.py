"""What the tests of detected iterations share: a model with a planted forward time, and a count of iterations."""

import time

import torch
from harness import rows
from torch import nn

X = torch.ones(4, 2)


class Sleepy(nn.Linear):
    def __init__(self, ms=0):
        super().__init__(2, 2)
        self.ms = ms

    def forward(self, x):
        time.sleep(self.ms / 1e3)
        return super().forward(x)


def sgd(*modules, kind=torch.optim.SGD):
    return kind([parameter for module in modules for parameter in module.parameters()], lr=0.01)


def update(optimizer, loss):
    loss.sum().backward()
    optimizer.step()
    optimizer.zero_grad()


def one_ahead(loader):
    """As Accelerate's loader does."""
    batches = iter(loader)
    current = next(batches)
    for following in batches:
        yield current
        current = following
    yield current


def counts(run):
    phases = [row["phase"] for row in rows(run, "iterations", finished=True)]
    assert len(phases) == len(run.table("iterations")["phase"])
    return {phase: phases.count(phase) for phase in phases}
