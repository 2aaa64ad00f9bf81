"""Ways of communicating round real kernels. Each tells the device's work and idle time, by the simulator's count.

Its arguments name the ways. Each gets a profile of its own, named after it.
"""

import gc
import sys

import planted
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.nn.functional import all_to_all_single

import rankprof

WIDTH, LAYERS, ITERATIONS, WARMUP = 512, 24, 70, 2
COUNTERS = "work_us", "idle_us"


class Reduce(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        dist.all_reduce(x)
        return x.view_as(x)

    @staticmethod
    def backward(context, gradient):
        dist.all_reduce(gradient := gradient.contiguous())
        return gradient


class Layer(nn.Module):
    def __init__(self, exchange):
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))
        self.exchange = exchange

    def forward(self, x):
        return x + self.exchange(self.mlp(x))


def layers(exchange=lambda x: x):
    with device:
        return nn.Sequential(*(Layer(exchange) for _ in range(LAYERS)))


def train(model, after_backward=lambda gradients: None):
    optimizer, x = torch.optim.SGD(model.parameters(), lr=0.01), torch.ones(256, WIDTH, device=device)
    for index in range(ITERATIONS):
        if index == WARMUP:
            before_us = [planted.counter(name) for name in COUNTERS]
        loss = model(x).sum()
        loss.backward()
        after_backward([each.grad for each in model.parameters()])
        optimizer.step()
        optimizer.zero_grad()
        loss.item()
    return [(planted.counter(name) - us) / 1000 / (ITERATIONS - WARMUP) for name, us in zip(COUNTERS, before_us)]


def reduce_in_turn(tensors):
    for each in tensors:
        dist.all_reduce(each)


def reduce_at_once(tensors):
    for work in [dist.all_reduce(each, async_op=True) for each in tensors]:
        work.wait()


def tiny_ones():
    """Its host is ahead of the transfers, but only in iterations without detail."""
    tensors = [torch.zeros(8, device=device) for _ in range(400)]
    return train(layers(), lambda _: reduce_in_turn(tensors))


def all_at_once():
    """With detail, most of the transfers are over before the host has issued the last."""
    return train(layers(), reduce_at_once)


def on_a_side_stream():
    side, own = planted.accelerator.Stream(), planted.accelerator.current_stream()

    def reduce(gradients):
        side.wait_stream(own)
        with planted.accelerator.stream(side):
            reduce_in_turn(gradients)
        own.wait_stream(side)

    return train(layers(), reduce)


def from_hooks():
    model, works = layers(), []
    for each in model.parameters():
        each.register_post_accumulate_grad_hook(lambda own: works.append(dist.all_reduce(own.grad, async_op=True)))

    def wait(_):
        while works:
            works.pop().wait()

    return train(model, wait)


def tensor_parallel():
    return train(layers(Reduce.apply))


def all_to_all():
    return train(layers(lambda x: all_to_all_single(torch.empty_like(x), x)))


device = planted.start()
for name in sys.argv[1:]:
    gc.collect()
    dist.barrier()
    with rankprof.profile(name):
        planted.tell(**{name: globals()[name]()})
planted.finish()
