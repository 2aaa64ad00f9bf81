"""The jobs that `scripts/bench_host_time.py` measures.

host_time.py JOB TOOL PORT   runs one iteration each time that the benchmark asks, and answers with its CPU time
host_time.py JOB short       compares the reported time of short runs with a stopwatch's
"""

import contextlib
import os
import socket
import struct
import sys
import threading
import time

import planted
import torch
import torch.distributed as dist
from torch import nn


def layers(count=24):
    return nn.Sequential(*(nn.Sequential(nn.Linear(16, 16), nn.ReLU()) for _ in range(count))).to(device)


def plain_loop(model, device_ms=0):
    optimizer, x = torch.optim.SGD(model.parameters(), lr=0.01), torch.ones(4, 16, device=device)

    def step():
        loss = model(x).sum()
        planted.work(device_ms)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return model, step


def ddp(device_ms=0):
    return plain_loop(nn.parallel.DistributedDataParallel(layers()), device_ms)


def busy_ddp():
    return ddp(device_ms=40)


def fsdp2():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model, mesh = layers(), init_device_mesh(planted.KIND, (dist.get_world_size(),))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    return plain_loop(model)


def megatron():
    from frameworks.megatron_core_gpt import build

    return build(device)


class RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        peer, incoming = (dist.get_rank() + 1) % dist.get_world_size(), torch.empty_like(x)
        for _ in range(9):
            for work in dist.batch_isend_irecv(
                [dist.P2POp(dist.isend, x, peer), dist.P2POp(dist.irecv, incoming, peer)]
            ):
                work.wait()
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad


class AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        dist.all_reduce(x := x.clone())
        return x

    @staticmethod
    def backward(ctx, grad):
        dist.all_reduce(grad := grad.clone())
        return grad


class Layer(nn.Linear):
    def __init__(self, *functions):
        super().__init__(16, 16)
        self.functions = functions

    def forward(self, x):
        x = super().forward(x)
        for function in self.functions:
            x = function.apply(x)
        return x


def ring():
    """Thirty passes of ten steps."""
    return plain_loop(nn.Sequential(*(Layer(RingAttention) for _ in range(30))).to(device))


def host_bound():
    """Each of 24 tiny layers has two all-reduces in forward, and two in backward."""
    return plain_loop(nn.Sequential(*(Layer(AllReduce, AllReduce) for _ in range(24))).to(device))


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.x = layers(), torch.ones(4, 16, device=device)

    def forward(self, input_ids):
        planted.work(10)
        return self.layers(self.x)

    @torch.no_grad()
    def generate(self, input_ids):
        for _ in range(30):
            self(input_ids)


def decode():
    """A call generates 30 tokens, of 10 ms each on the device."""
    model, prompt = Decoder(), torch.ones(4, 1, dtype=torch.long, device=device)
    return model, lambda: model.generate(prompt)


def device_calls():
    """The least that a tool with these figures needs: seven events for the parts, and the allocator's statistics."""
    api = planted.accelerator
    stream, events = api.current_stream(), [api.Event(enable_timing=True) for _ in range(7)]
    extension = torch._C if planted.KIND == "cuda" else sys.modules["torch_npu"]._C
    statistics = getattr(extension, f"_{planted.KIND}_memoryStats")

    @contextlib.contextmanager
    def around():
        for event in events[1:]:
            events[0].elapsed_time(event)
        yield
        for event in events:
            event.record(stream)
        statistics(device.index)

    for event in events:
        event.record(stream)
    planted.synchronize()
    return around


def start_tool(tool, model):
    """Returns what wraps each iteration."""
    if tool == "device calls":
        return device_calls()
    sys.path += os.environ.get("PEERS_PATH", "").split()
    if tool == "traceml":
        import traceml_ai

        options = {
            "logs_dir": "logs",
            "session_id": "cost",
            "on_missing_aggregator": "raise",
            "connect_timeout_sec": 90,
        }
        traceml_ai.init(aggregator_host="127.0.0.1", aggregator_port=int(os.environ["TRACEML_PORT"]), **options)
        return lambda: traceml_ai.trace_step(model)
    if tool == "probing":
        import probing.profiling.torch_probe

        probing.profiling.torch_probe.configure("on")
    return contextlib.nullcontext


def training_clocks():
    """On an accelerator backward runs on a thread of its own, and that is training's time too."""
    threads, x = {threading.get_ident()}, torch.ones(1, device=device, requires_grad=True)
    x.register_hook(lambda _: threads.add(threading.get_ident()))
    (2 * x).sum().backward()
    return list(map(time.pthread_getcpuclockid, threads))


def take_turns(job, tool, port):
    clocks, (model, step) = training_clocks(), job()
    around = start_tool(tool, model)
    if tool == "rankprof":
        import rankprof
    with rankprof.profile("runs") if tool == "rankprof" else contextlib.nullcontext():
        benchmark = socket.create_connection(("127.0.0.1", port))
        while benchmark.recv(1):
            began = sum(map(time.clock_gettime, clocks))
            with around():
                step()
            taken = sum(map(time.clock_gettime, clocks)) - began
            planted.synchronize()
            benchmark.sendall(struct.pack("d", taken))
    if tool == "probing":
        rows = sys.modules["probing"].query("SELECT count(*) AS n FROM python.torch_trace")
        assert int(rows["n"][0]), "probing recorded nothing"


def short_runs(job, pairs=30):
    import rankprof

    def stopwatch_ms(step):
        for number in range(10):
            if number == 2:
                planted.synchronize()
                began = time.perf_counter()
            step()
        planted.synchronize()
        return (time.perf_counter() - began) / 8 * 1e3

    _, step = job()
    stopwatch_ms(step)
    own, reported = [], []
    for _ in range(pairs):
        own.append(stopwatch_ms(step))
        with rankprof.profile("runs") as run:
            for _ in range(10):
                step()
        reported.append(sum(run.table("iterations")["time_ms"][2:]) / 8)
    planted.tell(own_ms=own, reported_ms=reported)


device = planted.start()
if sys.argv[2] == "short":
    short_runs(globals()[sys.argv[1]])
else:
    take_turns(globals()[sys.argv[1]], sys.argv[2], int(sys.argv[3]))
planted.finish()
