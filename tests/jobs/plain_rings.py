"""Rings with no markers that are written in less usual ways. Each step computes for 30 ms, and a transfer takes 60."""

import sys

import planted
import torch
import torch.distributed as dist

import rankprof


def overlapped_ring(wait):
    block = link.new_block()
    for index in range(world):
        transfer = link.pass_on(block) if index + 1 < world else None
        planted.work(30)
        if transfer:
            block = wait(transfer)


def synchronize(transfer):
    planted.synchronize()
    return transfer[0]


def blocking_ring():
    keys = values = link.new_block()
    for index in range(world):
        planted.work(30)
        if index + 1 < world:
            keys = planted.receive(link.pass_on(keys))
            values = planted.receive(link.pass_on(values))


class RingShift(torch.autograd.Function):
    @staticmethod
    def forward(ctx, block):
        return planted.receive(link.pass_on(block))


def ring_of_functions():
    block = link.new_block()
    for index in range(world):
        planted.work(30)
        if index + 1 < world:
            block = RingShift.apply(block)


class RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        overlapped_ring(synchronize)
        return x


def halo_exchange():
    planted.receive(link.pass_on(link.new_block()))
    planted.work(30)


CASES = {
    "plain": lambda: overlapped_ring(planted.receive),
    "synchronized": lambda: RingAttention.apply(torch.ones(1)),
    "plain-synchronized": lambda: overlapped_ring(synchronize),
    "blocking": blocking_ring,
    "shifting": ring_of_functions,
    "halo": halo_exchange,
}
device = planted.start()
planted.keep_early_detail()
world, link = dist.get_world_size(), planted.Link(device, 60)
model = torch.nn.Linear(2, 2).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for name in sys.argv[1:]:
    with rankprof.profile(name):
        for _ in range(7):
            loss = model(torch.ones(2, device=device)).sum()
            planted.work(20)  # the host gets ahead of the device, and the devices start together
            dist.all_reduce(torch.ones(1, device=device))
            for _ in range(1 + (name == "plain")):
                CASES[name]()
            planted.work(15)
            loss.backward()
            optimizer.step()
            loss.item()
link.drain()
planted.finish()
