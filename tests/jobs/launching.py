"""Ascend jobs in which torch-npu's launching thread sets the pace. Each argument names one, and its profile.

That thread is slow on the ranks in `SLOW_RANKS`.
"""

import os
import sys
import time

if os.environ["RANK"] in os.environ["SLOW_RANKS"].split():
    os.environ["DEVSIM_LAUNCH_US"] = "250"

import planted
import torch
import torch.distributed as dist
from torch import nn

import rankprof

WIDTH, WARMUP = 512, 4


def train(iterations=60, after_step=lambda loss: loss.item()):
    with device:
        model = nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU()) for _ in range(24)))
    optimizer, x = torch.optim.SGD(model.parameters(), lr=0.01), torch.ones(512, WIDTH, device=device)
    for index in range(iterations):
        if index == WARMUP:
            planted.synchronize()
            before_us, began = planted.counter("idle_us"), time.perf_counter()
        loss = model(x).sum()
        loss.backward()
        dist.all_reduce(loss.detach())
        optimizer.step()
        optimizer.zero_grad()
        after_step(loss)
    planted.synchronize()
    return (planted.counter("idle_us") - before_us) / 1e6 / (time.perf_counter() - began)


def reading():
    """It gives the share of the time in which the device was idle, as do the next two."""
    return train()


def running_ahead():
    return train(120, lambda loss: None)


def many_collectives():
    """The events round each collective would add to the launching thread's work."""
    train(32, lambda loss: [dist.all_reduce(loss.detach()) for _ in range(48)])


def restarted():
    """It recovers from a fault with new streams."""
    steps = iter(range(60))

    def restart_once(loss):
        loss.item()
        if next(steps) == 0:
            sys.modules["torch_npu"].npu.restart_device(
                device.index, rebuild_all_resources=True, disable_tensor_unsafe_check=True
            )

    return train(after_step=restart_once)


def keeping_its_lead():
    """It gives the number of kernels that had been launched at the end of each iteration, and in all."""
    launched = []
    train(20, lambda loss: (time.sleep(0.005), launched.append(planted.counter("kernels"))))
    return [*launched, planted.counter("kernels")]


device = planted.start()
for name in sys.argv[1:]:
    with rankprof.profile(name):
        planted.tell(**{name: globals()[name]()})
planted.finish()
