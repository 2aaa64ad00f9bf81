"""Training on four ranks, with a planted fault. It is given a JSON list of cases, and runs each in turn.

Each case gets a profile of its own, named after it, unless `RANKPROF` is set. Nothing else here calls rankprof, but for
one span. A case's `size` is roughly the share by which its fault lengthens an iteration.
"""

import contextlib
import gc
import json
import os
import random
import signal
import socket
import sys
import time
from typing import NamedTuple, Optional

import planted
import stopwatch
import torch
import torch.distributed as dist

import rankprof

FORWARD_MS, BACKWARD_MS, DATA_MS = 20, 40, 2
MICROBATCHES, STAGE_MS = 8, 4
STEP_MS, BLOCK_BYTES = 8, 4_000_000 if planted.accelerator else 400_000
TOKENS = 1000
_SO_MAX_PACING_RATE = 47


class Case(NamedTuple):
    name: str
    layout: str = "ddp"  # or `pipeline`, `hybrid` (two pipelines of two stages), `ring`, `lone ring` (no collective)
    fault: Optional[str] = None
    rank: int = 0  # a slow stage's number, or a slow link's sender
    size: float = 0.5
    iterations: int = 16
    seed: int = 0
    cured: bool = False  # the same case with its fault taken out
    since: int = 0  # the iteration in which the fault begins
    every: int = 1  # it strikes one in so many iterations
    tokens: bool = True  # whether the model is given tokens that can be counted
    barrier: bool = False
    direction: int = 1  # of a ring
    reads_back: bool = False  # whether forward ends by reading a result, as `.item()` does
    time_scale: float = 1  # of the device's work
    disturbed: Optional[int] = None  # a rank of a pipeline that is as slow as the fault in two iterations of three
    turns: tuple = ()  # in place of `rank` and `since`: the rank, first iteration and last iteration of each turn

    def has(self, fault, iteration=None, who=None):
        if self.turns and self.fault == fault:
            return any(who == each and first <= iteration <= last for each, first, last in self.turns)
        begun = iteration is None or (iteration >= self.since and iteration % self.every == 0)
        return self.fault == fault and not self.cured and begun and who in (None, self.rank)


class Batches(torch.utils.data.Dataset):
    def __init__(self, case):
        self.case = case

    def __len__(self):
        return self.case.iterations

    def __getitem__(self, index):
        case, length = self.case, TOKENS
        slow = case.has("data", index, rank)
        time.sleep((DATA_MS + slow * case.size * 66) / 1e3)
        if case.fault == "uneven":
            chance = random.Random(f"{case.seed} {index}")
            lengths = [TOKENS * (1 + 2.2 * case.size * chance.random() ** 2) for _ in range(world)]
            length = sum(lengths) / world if case.cured else lengths[rank]
        return torch.zeros(1, round(length), dtype=torch.int64 if case.tokens else torch.float32)


class Model(torch.nn.Module):
    def __init__(self, case):
        super().__init__()
        self.case, self.iteration = case, 0
        self.embedding, self.block = torch.nn.Embedding(4, 16), planted.Block(0, 0)

    def forward(self, input_ids):
        case, scale = self.case, input_ids.shape[1] / TOKENS
        x = self.embedding.weight * 1
        extra_ms = {part: case.has(part, self.iteration, rank) * case.size * 66 for part in ("forward", "backward")}
        self.block.times_ms = FORWARD_MS * scale + extra_ms["forward"], BACKWARD_MS * scale + extra_ms["backward"]
        if case.has("host", self.iteration, rank):
            time.sleep(case.size * 66 / 1e3)
        with rankprof.span("block"):
            self.fail()
            x = self.block(x)
            if case.reads_back:
                x.sum().item()
            return x

    def fail(self):
        case = self.case
        if case.has("hang", self.iteration, rank):
            time.sleep(3600)
        elif case.has("kill", self.iteration, rank):
            os.kill(os.getpid(), signal.SIGKILL)
        elif case.has("oom", self.iteration, rank):
            torch.empty(1 << 46, device=device)


def ddp(case):
    model = Model(case).to(device)
    wrapped, kept = torch.nn.parallel.DistributedDataParallel(model), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for model.iteration, batch in enumerate(torch.utils.data.DataLoader(Batches(case), batch_size=None)):
        if case.has("gc") and model.iteration % case.since == 0 and model.iteration // case.since % world == rank:
            gc.collect()
        if case.has("leak", who=rank):
            kept.append(torch.ones(round((1 + case.size) * 2**20), device=device))
        loss = wrapped(batch.to(device)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss.item()
        yield


def pipeline(case):
    """All forwards and then all backwards, written by hand, so that no framework names the stages."""
    stages = world if case.layout == "pipeline" else 2
    stage = rank % stages
    block = planted.Block(0, 0).to(device)
    optimizer = torch.optim.SGD(block.parameters(), lr=0.01)
    for number in range(case.iterations):
        slow = case.has("stage", number, stage) or case.has("forward", number, rank)
        is_slow = slow or (rank == case.disturbed and number % 3 > 0)
        ms = STAGE_MS * (1 + is_slow * case.size * (MICROBATCHES + stages - 1) / MICROBATCHES * 1.1)
        block.times_ms = ms, 2 * ms
        pairs = []
        for _ in range(MICROBATCHES):
            x = torch.ones(4, 16, device=device)
            if stage:
                dist.recv(x, rank - 1)
            pairs.append((x.requires_grad_(), block(x)))
            if stage + 1 < stages:
                dist.send(pairs[-1][1].detach(), rank + 1)
        for x, y in pairs:
            gradient = torch.ones_like(y)
            if stage + 1 < stages:
                dist.recv(gradient, rank + 1)
            y.backward(gradient)
            if stage:
                dist.send(x.grad, rank - 1)
        if stages < world:
            dist.all_reduce(block.linear.weight.grad, group=replicas[stage])
        optimizer.step()
        optimizer.zero_grad()
        block.linear.bias.sum().item()
        yield


def pass_on(block, case):
    incoming = torch.empty_like(block)
    sending, receiving = (
        dist.P2POp(dist.isend, block, (rank + case.direction) % world),
        dist.P2POp(dist.irecv, incoming, (rank - case.direction) % world),
    )
    return incoming, dist.batch_isend_irecv([sending, receiving])


def attend(case, step, ms):
    ms *= 1 + case.has("forward", who=rank) * case.size * 1.2
    if case.fault != "causal":
        planted.work(ms)
    elif case.cured:  # zigzag shares the same blocks evenly
        planted.work(ms * (world + 1) / (2 * world))
    elif step <= rank:
        planted.work(ms)


class Ring(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, case):
        ctx.case, kv = case, torch.empty(BLOCK_BYTES // 4, device=device)
        for step in range(world):
            next_kv = pass_on(kv, case) if step + 1 < world else None
            attend(case, step, STEP_MS)
            if next_kv:
                kv = planted.receive(next_kv)
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        case = ctx.case
        kv, dkv, next_dkv = *(torch.empty(BLOCK_BYTES // 4, device=device) for _ in range(2)), None
        for step in range(world):
            next_kv = pass_on(kv, case) if step + 1 < world else None
            attend(case, step, 2 * STEP_MS)
            if next_dkv:
                dkv = planted.receive(next_dkv)
            if next_kv:
                kv = planted.receive(next_kv)
            next_dkv = pass_on(dkv, case)
        planted.receive(next_dkv)
        return grad, None


class Attention(torch.nn.Linear):
    def forward(self, x, case):
        return Ring.apply(super().forward(x), case)


def pace_link(case, bytes_per_s):
    """Has the kernel slow gloo's connection from one rank to the next. Every rank must call it."""
    connections = {}
    for number in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError), socket.fromfd(number, socket.AF_INET6, socket.SOCK_STREAM) as each:
            if each.getsockopt(socket.SOL_SOCKET, socket.SO_DOMAIN) != socket.AF_UNIX:
                connections[number] = each.getsockname()[1], each.getpeername()[1]
    everyone = [None] * world
    dist.all_gather_object(everyone, list(connections.values()))
    for number, (own, peer) in connections.items():
        if rank == case.rank and (peer, own) in everyone[(rank + case.direction) % world]:
            with socket.fromfd(number, socket.AF_INET6, socket.SOCK_STREAM) as each:
                each.setsockopt(socket.SOL_SOCKET, _SO_MAX_PACING_RATE, bytes_per_s)


def ring(case):
    model = Attention(16, 16).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for number in range(case.iterations):
        # A simulator's links are slowed through its variables.
        if case.has("link") and number == case.since and planted.accelerator is None:
            pace_link(case, round(BLOCK_BYTES / (STEP_MS * (1 + 1.5 * case.size) / 1e3)))
        loss = model(torch.ones(4, 16, device=device), case).square().mean()
        loss.backward()
        if case.layout == "ring":
            dist.all_reduce(model.weight.grad)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()
        yield


def run(case):
    planted.time_scale, clock = case.time_scale, stopwatch.Iterations()
    gc.collect()
    dist.barrier()
    if planted.accelerator is not None:
        planted.accelerator.reset_peak_memory_stats()
    train = {"ddp": ddp, "pipeline": pipeline, "hybrid": pipeline, "ring": ring, "lone ring": ring}[case.layout]
    with contextlib.nullcontext() if "RANKPROF" in os.environ else rankprof.profile(case.name, barrier=case.barrier):
        for _ in train(case):
            clock.end()
    planted.tell(**{case.name: clock.mean_ms()})
    if case.has("link") and planted.accelerator is None:
        pace_link(case, -1)


device = planted.start()
rank, world = dist.get_rank(), dist.get_world_size()
replicas = [dist.new_group(list(range(stage, world, 2))) for stage in range(2)]
for fields in json.loads(sys.argv[1]):
    run(Case(**fields))
planted.finish()
