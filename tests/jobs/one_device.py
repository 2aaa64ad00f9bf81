"""Scenarios for one process on one accelerator, which is not device 0."""

import contextlib
import os
import sys
import threading
import time
from unittest import mock

import planted
import torch

import rankprof
from rankprof.hooks.devices import ACCELERATORS
from rankprof.hooks.iterations import peaks, pending
from rankprof.hooks.timing import timeline

api = planted.accelerator
device = torch.device(planted.KIND, api.device_count() - 1)


def unset_device():
    """The job names its device in every call, and never makes it the current one."""
    with rankprof.profile("unset-device"):
        block = torch.empty(1 << 20, device=device)
        for _ in rankprof.iterate(range(3)):
            block.zero_()
    planted.tell(device=str(device), peak_bytes=api.max_memory_allocated(device))


def ring(steps):
    with rankprof.ring_pass() as ring:
        for index in range(steps):
            with ring.step() as step, step.compute((0, index)):
                planted.work(0.01)


def markers():
    model = torch.nn.Identity()
    for on in (False, True):
        with rankprof.profile("markers", markers=on):
            rankprof.watch(model)
            with rankprof.iteration(), rankprof.span("a\nspan"):
                model(None)
                ring(2)
    rankprof.benchmark(lambda: None, "decode", warmup=1, repeat=2)
    planted.tell(ranges=planted.ranges())


def pooled():
    live = []
    with rankprof.profile("pooled"):
        for number in rankprof.iterate(range(600)):
            with rankprof.span("work"):
                planted.work(0.01)
            for _ in rankprof.iterate(range(2), "eval"):
                pass
            api.synchronize()
            if number in (30, 599):
                live.append(planted.counter("events_live"))
    planted.tell(live=live)


@contextlib.contextmanager
def limited(owner, name, value):
    usual = getattr(owner, name)
    setattr(owner, name, value)
    yield
    setattr(owner, name, usual)


def few_events():
    family = next(family for family in ACCELERATORS if family.kind == planted.KIND)
    with limited(family, "max_events", timeline.RESERVED_EVENTS + 100), rankprof.profile("few-events", warmup=0):
        for _ in rankprof.iterate(range(2)):
            for _ in range(10):
                ring(5)
            api.synchronize()


def far_ahead():
    with limited(pending, "MAX_PENDING", 4), rankprof.profile("far-ahead", warmup=0):
        syncs = planted.counter("host_syncs")
        for number in rankprof.iterate(range(10)):
            planted.work(900 if number == 0 else 1)
    planted.tell(far_ahead_syncs=syncs is not None and planted.counter("host_syncs") - syncs)


def never_finishing():
    """The last scenario, as the device stays busy."""
    with limited(pending, "MAX_PENDING", 50), rankprof.profile("never", warmup=0):
        planted.work(10**9)
        live = []
        for number in rankprof.iterate(range(600)):
            with rankprof.span("work"):
                planted.work(0.01)
            live += [planted.counter("events_live")] * (number in (200, 599))
    planted.tell(never_live=live, device_mask=planted.counter("device_mask"))
    os._exit(0)


def full_queue():
    """A long kernel stands for a hung collective. The host launches on until it blocks, while a watchdog ticks."""
    ticks, done, x = [], threading.Event(), torch.ones(1, device=device)

    def tick():
        while not done.wait(0.01):
            ticks.append(time.monotonic())

    (watchdog := threading.Thread(target=tick)).start()
    with rankprof.profile("full-queue"):
        for number in rankprof.iterate(range(4)):
            planted.work(1500 if number == 3 else 10)
            began = time.monotonic()
            for _ in range(3000 if number == 3 else 1):
                x.add_(1)
            blocked_s = time.monotonic() - began
    done.set()
    watchdog.join()
    planted.tell(blocked_s=blocked_s, longest_tick_s=max(b - a for a, b in zip(ticks, ticks[1:])))


def creeping_peak():
    """The job keeps its losses, so its peak rises a little in every iteration."""
    model, losses = torch.nn.Linear(2048, 2048).to(device), []
    optimizer, x = torch.optim.SGD(model.parameters(), lr=0, momentum=0.9), torch.ones(4, 2048, device=device)
    counting = mock.patch.object(peaks, "measure_breakdown", wraps=peaks.measure_breakdown)
    with counting as measured, rankprof.profile("creeping"):
        api.reset_peak_memory_stats()
        for _ in range(600):
            losses.append((loss := model(x).sum()).detach())
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    planted.tell(breakdowns=measured.call_count, crept_to_bytes=api.max_memory_allocated())


def two_optimizers():
    """As in a GAN. The peak comes in the second model's forward."""

    class Hungry(torch.nn.Linear):
        def forward(self, x):
            torch.empty(256 << 20, dtype=torch.uint8, device=device)
            return super().forward(x)

    models, x = [kind(4, 4).to(device) for kind in (torch.nn.Linear, Hungry)], torch.ones(4, device=device)
    optimizers = [torch.optim.SGD(model.parameters(), lr=0) for model in models]
    with rankprof.profile("two-optimizers"):
        for _ in range(3):
            for model, optimizer in zip(models, optimizers):
                model(x).sum().backward()
                optimizer.step()


def graph():
    model, x, captured = torch.nn.Linear(16, 16).to(device), torch.ones(4, 16, device=device), api.CUDAGraph()
    model(x)
    with rankprof.profile("graph", warmup=1):
        rankprof.watch(model)
        with rankprof.iteration(), api.graph(captured), rankprof.span("captured"), torch.no_grad():
            model(x)
            with rankprof.iteration("inside"):
                planted.work(10)
        for _ in rankprof.iterate(range(5)):
            captured.replay()


unset_device()
api.set_device(device)
planted.calibrate()
for scenario in sys.argv[1:]:
    globals()[scenario]()
    api.synchronize()
planted.tell(device_mask=planted.counter("device_mask"))
