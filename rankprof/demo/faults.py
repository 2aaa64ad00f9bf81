"""One rank of `rankprof demo --case NAME`. Each case is the function of that name: a small job with a fault.

Most layers sleep in place of computing, so that a case shows the same on any machine.
"""

from __future__ import annotations

import contextlib
import os
import random
import socket
import sys
import time
from collections.abc import Iterable, Iterator
from datetime import timedelta
from typing import Any, Callable

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.nn.functional import all_to_all_single
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset

import rankprof
from rankprof.demo.cases import CASES
from rankprof.demo.ring_attention import Transfer
from rankprof.local_job import join

ITERATIONS, WIDTH, MIB = 22, 16, 2**20
RANK, RANKS = int(os.getenv("RANK", "0")), int(os.getenv("WORLD_SIZE", "1"))
_TIMEOUT = timedelta(seconds=8)
_SO_MAX_PACING_RATE = 47  # Linux's socket option, which Python does not name


class Work(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, forward_ms: float, backward_ms: float) -> Tensor:
        ctx.backward_ms = backward_ms
        time.sleep(forward_ms / 1e3)
        return x.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        time.sleep(ctx.backward_ms / 1e3)
        return gradients[0], None, None


class Layer(nn.Linear):
    def __init__(self, forward_ms: float = 20, backward_ms: float = 40) -> None:
        super().__init__(WIDTH, WIDTH)
        self.times_ms = forward_ms, backward_ms

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = Work.apply(super().forward(x), *self.times_ms)
        return output


def train(
    model: nn.Module, after_step: Callable[[int], object] = bool, batches: Iterable[Tensor] | None = None
) -> None:
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    for index, batch in enumerate(batches or [torch.ones(4, WIDTH)] * ITERATIONS):
        loss = model(batch.to(next(model.parameters()).device)).mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        after_step(index)


def replicated(model: nn.Module | None = None, group: dist.ProcessGroup | None = None) -> DistributedDataParallel:
    return DistributedDataParallel(Layer() if model is None else model, process_group=group)


def slow_rank() -> None:
    train(replicated(Layer(20, 75 if RANK == 2 else 40)))


def pipeline(stage: Layer, microbatches: int) -> None:
    """All forwards, and then all backwards."""
    optimizer = torch.optim.SGD(stage.parameters(), lr=1e-3)
    for _ in range(ITERATIONS // 2):
        passes = []
        for _ in range(microbatches):
            x = torch.ones(4, WIDTH)
            if RANK:
                dist.recv(x, RANK - 1)
            passes.append((x.requires_grad_(), y := stage(x)))
            if RANK + 1 < RANKS:
                dist.send(y.detach(), RANK + 1)
        for x, y in passes:
            gradient = torch.ones_like(y)
            if RANK + 1 < RANKS:
                dist.recv(gradient, RANK + 1)
            y.backward(gradient)
            if RANK and x.grad is not None:
                dist.send(x.grad, RANK - 1)
        optimizer.step()
        optimizer.zero_grad()


def slow_stage() -> None:
    pipeline(Layer(10, 20) if RANK + 1 == RANKS else Layer(5, 10), microbatches=8)


def pipeline_bubble() -> None:
    pipeline(Layer(15, 30), microbatches=2)


class Ring(Layer):
    """Passes a block of keys and values round the ranks, and computes while each is on its way."""

    def __init__(self, is_causal: bool) -> None:
        super().__init__(0, 10)
        self.is_causal = is_causal

    def forward(self, x: Tensor) -> Tensor:
        block = torch.zeros(100_000)
        with rankprof.ring_pass("fwd") as ring:
            for index in range(RANKS):
                with ring.step() as step:
                    if index + 1 < RANKS:
                        with step.communicate("kv"):
                            transfer = Transfer(block, tag=0)
                    if index <= RANK or not self.is_causal:
                        with step.compute((0, index)):
                            time.sleep(0.02)
                    if index + 1 < RANKS:
                        with step.wait():
                            block = transfer.wait()
        return super().forward(x)


def ring_imbalance() -> None:
    train(replicated(Ring(is_causal=True)))


def throttle(sender: int, receiver: int, bytes_per_s: int) -> None:
    """Has the kernel pace gloo's connection between two ranks. Every rank must call it."""
    ports = {}
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError), socket.fromfd(descriptor, socket.AF_INET6, socket.SOCK_STREAM) as each:
            if each.getsockopt(socket.SOL_SOCKET, socket.SO_DOMAIN) in (socket.AF_INET, socket.AF_INET6):
                ports[descriptor] = each.getsockname()[1], each.getpeername()[1]
    by_rank: list[Any] = [None] * RANKS
    dist.all_gather_object(by_rank, list(ports.values()))
    for descriptor, (own, peer) in ports.items():
        if sender == RANK and (peer, own) in by_rank[receiver]:
            with socket.fromfd(descriptor, socket.AF_INET6, socket.SOCK_STREAM) as each:
                each.setsockopt(socket.SOL_SOCKET, _SO_MAX_PACING_RATE, bytes_per_s)


def slow_link() -> None:
    throttle(1, 2, bytes_per_s=6_000_000)
    train(replicated(Ring(is_causal=False)))


def uneven_work() -> None:
    class Model(nn.Embedding):
        def forward(self, input_ids: Tensor) -> Tensor:
            length = input_ids.shape[1]
            output: Tensor = Work.apply(super().forward(input_ids), length / 50, length / 25)
            return output

    lengths = random.Random(RANK).choices([500, 1000, 2000], k=ITERATIONS)
    train(replicated(Model(4, WIDTH)), batches=[torch.zeros(1, length, dtype=torch.int64) for length in lengths])


def uneven_generation() -> None:
    model = Layer(3, 20)

    def prompts() -> Iterator[Tensor]:
        for index in range(ITERATIONS):
            answer = torch.ones(4, WIDTH)
            with torch.no_grad():
                for _ in range(45 if index % RANKS == RANK else 15):
                    answer = model(answer)
            yield torch.ones(4, WIDTH)

    train(replicated(model), batches=prompts())


def expert_imbalance() -> None:
    sent = [300, 900]
    received = [sent[RANK]] * RANKS

    class Experts(nn.Linear):
        def forward(self, x: Tensor) -> Tensor:
            own = all_to_all_single(x.new_empty(sum(received), WIDTH), super().forward(x), received, sent)
            own = Work.apply(own, len(own) / 60, len(own) / 30)
            output: Tensor = all_to_all_single(torch.empty_like(x), own, sent, received)
            return output

    train(replicated(nn.Sequential(Experts(WIDTH, WIDTH))), batches=[torch.ones(sum(sent), WIDTH)] * ITERATIONS)


def exposed_communication() -> None:
    statistics = torch.zeros(24 * MIB)
    train(replicated(Layer(5, 10)), lambda _: dist.all_reduce(statistics))


def extra_communication() -> None:
    layer = Layer(2, 4)
    layer.table = table = nn.Parameter(torch.zeros(4 * MIB))
    layer.register_forward_hook(lambda module, inputs, output: output + table[0])
    model, optimizer = replicated(layer), torch.optim.SGD(layer.parameters(), lr=1e-3)
    for _ in range(ITERATIONS):
        for _ in range(4):
            model(torch.ones(4, WIDTH)).mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def data_loading() -> None:
    class SlowDataset(Dataset[Tensor]):
        def __len__(self) -> int:
            return 4 * ITERATIONS

        def __getitem__(self, index: int) -> Tensor:
            time.sleep(0.015)
            return torch.ones(WIDTH)

    train(replicated(), batches=DataLoader(SlowDataset(), batch_size=4))


def host_bound() -> None:
    def send_metrics(index: int) -> None:
        time.sleep(0.05)

    train(replicated(), send_metrics)


def recompilation() -> None:
    class Model(Layer):
        def forward(self, x: Tensor) -> Tensor:
            output: Tensor = squared(super().forward(x))
            return output

    squared = torch.compile(lambda x: x * x, backend="eager", dynamic=False)
    train(Model(5, 10), batches=[torch.ones(2 + index // 3, WIDTH) for index in range(ITERATIONS)])


def spike() -> None:
    def upload(index: int) -> None:
        time.sleep(0.5 if index % 10 == 5 else 0)

    train(replicated(), upload, [torch.ones(4, WIDTH)] * 32)


def drift() -> None:
    def summarise(index: int) -> None:
        time.sleep(index * 0.003)

    train(replicated(), summarise, [torch.ones(4, WIDTH)] * 32)


def debug_mode() -> None:
    with torch.autograd.set_detect_anomaly(True):
        train(replicated())


def memory_growth() -> None:
    kept = []
    train(replicated(), lambda _: kept.append(torch.ones(2 * MIB * RANK)))


def memory_imbalance() -> None:
    table = torch.ones(80 * MIB * RANK)
    train(replicated(), lambda _: table[:1])


def hang() -> None:
    def wait_for_a_file(index: int) -> None:
        time.sleep(600 if (RANK, index) == (1, 12) else 0)

    train(replicated(group=impatient_group()), wait_for_a_file)


def crash() -> None:
    def check_loss(index: int) -> None:
        if (RANK, index) == (1, 12):
            raise ValueError("the loss is not finite")

    train(replicated(), check_loss)


def out_of_memory() -> None:
    train(replicated(), lambda index: torch.empty(2**46 if (RANK, index) == (1, 12) else 1))


def collective_mismatch() -> None:
    group = impatient_group()

    def share_metrics(index: int) -> None:
        if (RANK, index) == (1, 12):
            dist.broadcast(torch.ones(4), 0, group=group)
        else:
            dist.all_reduce(torch.ones(4), group=group)

    train(replicated(group=group), share_metrics)


def impatient_group() -> dist.ProcessGroup:
    """Its operations soon time out. The ranks first meet, since one may start long before another."""
    dist.barrier()
    group: dist.ProcessGroup = dist.new_group(timeout=_TIMEOUT)
    return group


def device_layer(device: torch.device, ms: float) -> nn.Linear:
    """Given a square batch, its forward keeps rank 0's accelerator busy for at least that long."""
    width = 512
    while width < 8192 and product_ms(torch.ones(width, width, device=device)) < ms:
        width += width // 4
    agreed = torch.tensor(width, device=device)
    dist.broadcast(agreed, 0)
    return nn.Linear(int(agreed), int(agreed), device=device)


def product_ms(x: Tensor) -> float:
    times_s = []
    for _ in range(5):
        began = time.perf_counter()
        (x @ x)[0, 0].item()
        times_s.append(time.perf_counter() - began)
    return min(times_s) * 1e3


def train_on_device(layer: nn.Linear, model: nn.Module, after_step: Callable[[int], object] = bool) -> None:
    batch = torch.ones_like(layer.weight)
    train(model, after_step, [batch] * 16)


def device_sync(device: torch.device, layer: nn.Linear) -> None:
    class Checked(nn.Sequential):
        def forward(self, x: Tensor) -> Tensor:
            total = layer(x)
            for _ in range(8):
                time.sleep(0.01)  # the host's own work, which the device could hide
                layer(x).sum().item()
            output: Tensor = total
            return output

    train_on_device(layer, Checked(layer))


def allocator_retries(device: torch.device, layer: nn.Linear) -> None:
    """Each iteration needs a larger block than any that is cached, and there is no room for both."""
    api = getattr(torch, device.type)
    block_bytes = 200 * MIB + 8 * layer.weight.nbytes
    api.set_per_process_memory_fraction(min(1.0, 2.0 * block_bytes / api.mem_get_info()[1]))
    train_on_device(
        layer, layer, lambda index: torch.empty(block_bytes + 2 * MIB * index, dtype=torch.uint8, device=device)
    )


def stray_memory(device: torch.device, layer: nn.Linear) -> None:
    state = torch.zeros(16 * MIB, device=torch.device(device.type, 0))
    batch = torch.ones_like(layer.weight).repeat(4, 1)  # so that the all-reduce takes little of the time
    train(replicated(layer), lambda _: state, [batch] * 16)


def main(name: str, root: str) -> None:
    arguments: tuple[object, ...] = ()
    if CASES[name].needs_accelerators:
        device = join()
        arguments = device, device_layer(device, 15)
    else:
        dist.init_process_group("gloo")
    with rankprof.profile(root):
        globals()[name](*arguments)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
