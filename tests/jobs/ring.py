"""Training with a marked, hand-written ring. Each case that is named runs twice: bare, then in a profile of its own.

A case whose name ends in `-auto` leaves the markers out.

A backward step computes twice as long as a forward one, and also passes the gradient round.
"""

import contextlib
import statistics
import sys
import time

import planted
import stopwatch
import torch
import torch.distributed as dist

import rankprof

# compute, transfer, whether later ranks' blocks are skipped
CASES = {"exposed": (10, 30, False), "hidden": (20, 8, False), "causal": (20, 8, True), "cold": (10, 30, False)}
ITERATIONS = 9


class Unmarked(contextlib.AbstractContextManager):
    def __exit__(self, *error):
        pass

    def __getattr__(self, marker):
        return lambda *label: self


def ring_pass(direction):
    return Unmarked() if name.endswith("-auto") else rankprof.ring_pass(direction)


class Ring(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, link, watch, compute_ms, causal):
        ctx.arguments = link, watch, compute_ms, causal
        kv = link.new_block()
        with ring_pass("fwd") as ring, watch.ring_pass("fwd"):
            for index in range(world):
                watch.begin_step()
                with ring.step() as step:
                    with step.communicate("kv"):
                        next_kv = link.pass_on(kv) if index + 1 < world else None
                    attend(step, watch, index, compute_ms * link.scale, causal)
                    if next_kv:
                        with step.wait(), watch.timed("wait_ms"):
                            kv = planted.receive(next_kv)
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        link, watch, compute_ms, causal = ctx.arguments
        kv, dkv, next_dkv = link.new_block(), link.new_block(), None
        with ring_pass("bwd") as ring, watch.ring_pass("bwd"):
            for index in range(world):
                watch.begin_step()
                with ring.step() as step:
                    with step.communicate("kv"):
                        next_kv = link.pass_on(kv) if index + 1 < world else None
                    attend(step, watch, index, 2 * compute_ms * link.scale, causal)
                    with step.wait(), watch.timed("wait_ms"):
                        if next_dkv:
                            dkv = planted.receive(next_dkv)
                        if next_kv:
                            kv = planted.receive(next_kv)
                    with step.communicate("dkv"):
                        next_dkv = link.pass_on(dkv)
            with watch.timed("wait_ms"):
                planted.receive(next_dkv)
        return grad, None, None, None, None


def attend(step, watch, index, ms, causal):
    if not causal or index <= rank:
        with step.compute((0, index)), watch.timed("compute_ms"):
            planted.work(ms)


def train(case, iterations, profile):
    compute_ms, transfer_ms, causal = CASES[case.removesuffix("-auto")]
    link, ends = planted.Link(device, transfer_ms), []
    watch = stopwatch.RingSteps(link)
    if planted.accelerator is not None:
        planted.accelerator.reset_peak_memory_stats()
    with profile:
        syncs = planted.counter("host_syncs")
        for watch.iteration in rankprof.iterate(range(iterations)):
            if case != "cold":
                # The host gets ahead of the device, and the devices start together.
                planted.work(40)
                dist.all_reduce(torch.ones(1, device=device))
            hidden = model(torch.ones(4, 16, device=device))
            loss = Ring.apply(hidden, link, watch, compute_ms, causal).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            loss.item()
            ends.append(time.perf_counter())
        syncs = None if syncs is None else (planted.counter("host_syncs") - syncs) / iterations
    link.drain()
    return {
        "iteration_ms": statistics.median(after - before for before, after in zip(ends, ends[1:])) * 1e3,
        "syncs_per_iteration": syncs,
        "stopwatch": None if planted.accelerator else watch.times(),
        "scale": link.scale,
        "size_bytes": link.size_bytes,
        "peak_bytes": planted.accelerator and planted.accelerator.max_memory_allocated(),
    }


device = planted.start()
rank, world = dist.get_rank(), dist.get_world_size()
model = torch.nn.Linear(16, 16).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for name in sys.argv[1:]:
    bare = train(name, 4, contextlib.nullcontext())
    planted.tell(**{f"{name} bare": bare, name: train(name, ITERATIONS, rankprof.profile(name))})
planted.tell(device_mask=planted.counter("device_mask"))
planted.finish()
