"""Ordinary training that has never heard of any profiler. The first argument picks the scenario."""

import contextlib
import copy
import gc
import sys
import time

import planted
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

MIB = 1 << 20


class Batches(torch.utils.data.Dataset):
    def __init__(self, count, ms):
        self.count, self.ms = count, ms

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        planted.work(self.ms)
        return torch.ones(4, 16, device=device)


class SlowSgd(torch.optim.SGD):
    def step(self, closure=None):
        planted.work(8)
        return super().step(closure)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = planted.Block(6, 12), planted.Block(4, 8)

    def forward(self, x):
        return self.second(checkpoint(self.first, x, use_reentrant=False))


def parts():
    """Two microbatches for each update, and an evaluation after every third."""
    model = nn.parallel.DistributedDataParallel(Model().to(device))
    optimizer, validation = SlowSgd(model.parameters(), lr=0.01), DataLoader(Batches(3, 7), batch_size=None)
    for number, batch in enumerate(DataLoader(Batches(24, 5), batch_size=None), start=1):
        with model.no_sync() if number % 2 else contextlib.nullcontext():
            model(batch).sum().backward()
        if number % 2 == 0:
            planted.work(3)
            optimizer.step()
            optimizer.zero_grad()
        if number % 6 == 0:
            model.eval()
            with torch.no_grad():
                for held_out in validation:
                    model(held_out)
            model.train()
    planted.tell(syncs=planted.counter("host_syncs"))


class Hungry(nn.Module):
    """Keeps some memory for backward, and can be made to ask for more for a moment."""

    def __init__(self, kept_mib):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(2 * MIB // 4))
        self.kept_mib, self.briefly_bytes = kept_mib, 0

    def forward(self, x):
        kept = torch.ones(self.kept_mib * MIB // 4, device=device)
        if self.briefly_bytes:
            torch.empty(self.briefly_bytes, dtype=torch.uint8, device=device)[: 256 * MIB].fill_(1)
        return x + (self.weight[:1] * kept[:1]).sum()


def memory():
    """The peak comes in iteration 5, the job resets the counter, and 2 MiB leak in each iteration."""
    model = nn.Sequential(Hungry(4), Hungry(40), Hungry(8)).to(device)
    optimizer, leaked, readings = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9), [], []
    for number in range(14):
        model[1].briefly_bytes = 200 * MIB * (number == 5)
        model(torch.ones(1, device=device)).backward()
        leaked.append(torch.ones(2 * MIB // 4, device=device))
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
        if planted.accelerator is not None:
            readings.append(planted.accelerator.max_memory_allocated())
            planted.accelerator.reset_peak_memory_stats()
    planted.tell(readings=readings)


def mapped():
    """Its 256 MiB of weights are mapped from a file, so the first forward reads them in."""
    with open("weights", "wb") as file:
        file.writelines(bytes(MIB) for _ in range(256))
    model = nn.Linear(8192, 8192, bias=False, device="meta")
    model.weight = nn.Parameter(torch.from_file("weights", size=64 * MIB).view(8192, 8192))
    with torch.no_grad():
        for _ in range(4):
            model(torch.ones(1, 8192))


def averaged():
    """It keeps two moving averages of its 16 MiB of weights, and many small activations."""
    model = nn.Sequential(*(nn.Sequential(nn.Linear(512, 512, bias=False), nn.Tanh()) for _ in range(16))).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    _averages = copy.deepcopy(model), [each.detach().clone() for each in model.parameters()]
    for number in range(5):
        model(torch.ones(1024 + 256 * number, 512, device=device)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()


def out_of_memory():
    """It catches the error in iteration 2. With a second argument, it dies of another in iteration 4."""
    model = nn.Sequential(Hungry(4), Hungry(40), Hungry(8)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for number in range(6):
        if number == 2:
            model[1].briefly_bytes = 1 << 50
            with contextlib.suppress(RuntimeError):
                model(torch.ones(1, device=device))
            model[1].briefly_bytes = 0
        model[2].briefly_bytes = (1 << 49) * (number == 4 and len(sys.argv) > 2)
        model(torch.ones(1, device=device)).backward()
        optimizer.step()


def pauses():
    """The host stalls the device: it loads data slowly, collects garbage and saves."""

    class Stalling:
        def __reduce__(self):
            time.sleep(0.04)
            return list, ()

    class Slow(Batches):
        def __getitem__(self, index):
            time.sleep(0.03)
            return torch.ones(4, 16)

    model, collections = planted.Block(0, 0).to(device), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for batch in DataLoader(Slow(9, 0), batch_size=None):
        model(batch.to(device)).sum().backward()
        optimizer.step()
        planted.synchronize()
        began = time.perf_counter()
        gc.collect()
        collections.append((time.perf_counter() - began) * 1e3)
        torch.save(Stalling(), "checkpoint.pt")
    planted.tell(collections_ms=collections)


def graph():
    """Forward, backward and the update are replayed as one."""
    model, x = planted.Block(10, 20).to(device), torch.ones(4, 16, device=device)
    optimizer, captured = torch.optim.SGD(model.parameters(), lr=0.01), torch.cuda.CUDAGraph()

    def step():
        optimizer.zero_grad()
        model(x).sum().backward()
        optimizer.step()

    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(captured, stream=stream):
        step()
    for _ in range(7):
        captured.replay()


device = planted.start()
globals()[sys.argv[1]]()
planted.tell(device_mask=planted.counter("device_mask"))
planted.finish()
