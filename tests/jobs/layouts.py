"""Hand-written kinds of parallelism on four ranks, which no framework names. Each gets a profile of its own."""

import sys

import planted
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import rankprof

WIDTH = 64


def exchange(tensor, group):
    ranks, incoming = dist.get_process_group_ranks(group), torch.empty_like(tensor)
    following, previous = (ranks[(dist.get_rank(group) + way) % len(ranks)] for way in (1, -1))
    operations = [dist.P2POp(dist.isend, tensor, following, group), dist.P2POp(dist.irecv, incoming, previous, group)]
    for work in dist.batch_isend_irecv(operations):
        work.wait()
    return incoming


class RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, group):
        for _ in range(group.size() - 1):
            x = exchange(x, group)
        return x

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None


class Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, group):
        dist.all_reduce(x := x.clone(), group=group)
        return x

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None


class Model(nn.Linear):
    def __init__(self, then=lambda x: x):
        super().__init__(WIDTH, WIDTH)
        self.then = then

    def forward(self, x):
        return self.then(super().forward(x))


def train(model, after_backward=lambda: None):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(5):
        model(torch.ones(4, WIDTH)).sum().backward()
        after_backward()
        rankprof.count(tokens=100)
        optimizer.step()


def ring_under_ddp():
    train(DistributedDataParallel(Model(lambda x: RingAttention.apply(x, dist.group.WORLD))))


def rings_of_two_under_ddp():
    train(DistributedDataParallel(Model(lambda x: RingAttention.apply(x, pairs))))


def hand_written_data_parallel():
    model = Model()
    train(model, lambda: [dist.all_reduce(each.grad) for each in model.parameters()])


def tensor_parallel_under_ddp():
    train(DistributedDataParallel(Model(lambda x: Sum.apply(x, pairs)), process_group=across))


def pipeline_under_ddp():
    model, first = DistributedDataParallel(Model(), process_group=across), rank % 2 == 0
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(5):
        x = torch.ones(4, WIDTH)
        if first:
            dist.send((y := model(x)).detach(), rank + 1)
            dist.recv(x, rank + 1)
            y.backward(x)
        else:
            dist.recv(x, rank - 1)
            model(x.requires_grad_()).sum().backward()
            dist.send(x.grad, rank - 1)
        rankprof.count(tokens=100)
        optimizer.step()


def unexplained_exchange():
    train(DistributedDataParallel(Model(lambda x: x + exchange(x.detach(), pairs))))


def statistics_between_updates():
    """The ranks are replicas, though the first iterations show only a reduction in forward."""
    model = Model(lambda x: x - Sum.apply(x.mean(0), dist.group.WORLD))
    for _ in rankprof.iterate(range(5)):
        model(torch.ones(4, WIDTH)).sum().backward()


def gathers_under_ddp():
    def gather(x):
        dist.all_gather([torch.empty_like(x) for _ in range(2)], x.detach(), group=pairs)
        return x

    train(DistributedDataParallel(Model(gather), process_group=across))


def mislabelled():
    rings_of_two_under_ddp()


def unflattened_mesh():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    mesh = init_device_mesh("cpu", (4,), mesh_dim_names=("world",))._unflatten(0, (2, 2), ("fsdp", "tp"))
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH))
    parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
    train(fully_shard(model, mesh=mesh["fsdp"]))


planted.start()
rank = dist.get_rank()
pairs, across = (dist.new_subgroups_by_enumeration(each)[0] for each in ([[0, 1], [2, 3]], [[0, 2], [1, 3]]))
for name in sys.argv[1:]:
    with rankprof.profile(name, config="dp4-tp1-pp1-cp1-RC" if name == "mislabelled" else None):
        globals()[name]()
with rankprof.profile("too large", config="dp1-tp8-pp2"):
    train(Model())
planted.finish()
