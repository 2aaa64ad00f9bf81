"""Things that a profiler could change. Each scenario's results are told, to be compared with a bare run's.

With the argument `each`, every scenario has a profile of its own, and so detail in its first 32 iterations.
Without it, this script knows nothing of rankprof.
"""

import contextlib
import copy
import gc
import hashlib
import io
import pickle
import random
import sys
import time
from pathlib import Path
from unittest import mock

import planted
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel

api = planted.accelerator
# A simulated device does no arithmetic, so there only shapes and moved data can be compared.
COMPUTES = api is None or planted.simulator is None
WATCHDOG_S = {"cpu": 0, "cuda": 0.5, "npu": 2.2}[planted.KIND]


class Net(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.first, self.last = nn.Linear(width, width), nn.Linear(width, width)

    def forward(self, x):
        x = self.last(self.first(x).relu())
        return x if self.training else x[:1]


def told(tensor):
    return tensor.detach().cpu().tolist() if COMPUTES else list(tensor.shape)


def batch(width=8):
    return torch.ones(4, width, device=device)


def train(model, steps=3, also=lambda: None, width=8):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(steps):
        optimizer.zero_grad()
        model(batch(width)).square().mean().backward()
        also()
        optimizer.step()
    return model


def trained():
    return train(Net().to(device))


def settle():
    """Once its watchdog has seen a Work end, a backend frees that Work's tensors at the next operation."""
    planted.synchronize()
    time.sleep(WATCHDOG_S)
    dist.broadcast(batch(), 0, async_op=True).wait()


def requested_bytes(model):
    """One iteration's peak, and what is left. Allocated bytes would depend on which cached blocks were free."""
    api.reset_peak_memory_stats()
    train(model, 1, width=512)
    peak_bytes = api.memory_stats()["requested_bytes.all.peak"]
    settle()
    return peak_bytes, api.memory_stats()["requested_bytes.all.current"]


def comm_hook():
    """Gives several readings of the peak and of what is left, from early iterations and then from later ones."""
    model = DistributedDataParallel(Net(512).to(device))
    model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    memory = []
    for steps in (4, 27):
        train(model, steps, width=512)
        if api is not None:
            settle()
            memory += zip(*(requested_bytes(model) for _ in range(5)))
    return memory, told(model.module.last.bias[:8])


def copies():
    model = trained()
    shallow, deep, slot = copy.copy(model), copy.deepcopy(model), getattr(model, "_compiled_call_impl", None)
    shallow.training = False
    results = [told(each(batch())) for each in (model, shallow, deep, pickle.loads(pickle.dumps(model)))]
    names = sorted(vars(model))
    del model
    gc.collect()
    return results, names, told(shallow(batch())), slot is None, getattr(Net(), "_compiled_call_impl", None) is None


def transformed():
    model, x = trained(), batch()
    doubled = {name: 2 * each for name, each in model.named_parameters()}
    scripted, traced = torch.jit.script(model), torch.jit.trace(model, x, check_trace=False)
    gradients = torch.func.grad(lambda weights: torch.func.functional_call(model, weights, x).sum())(doubled)
    results = [scripted(x), traced(x), torch.func.functional_call(model, doubled, x), gradients["first.bias"]]
    return [*map(told, results), scripted.code, traced.code, torch.fx.symbolic_trace(model).code]


def compiled():
    graphs, model = [], trained()

    def backend(graph, inputs):
        graphs.append([node.op for node in graph.graph.nodes])
        return graph

    train(torch.compile(model, backend=backend, fullgraph=True))
    if hasattr(model, "compile") and model._compiled_call_impl is None:
        torch.compiler.reset()
        model.compile(backend=backend, fullgraph=True)
        train(model)
    program = torch.export.export(trained(), (batch(),))
    return graphs, told(model.last.bias), [str(node.target) for node in program.graph.nodes]


def freed_send():
    """Megatron drops a sent tensor's data before any wait. The peer is late, and the memory is wanted at once."""
    received, held = [], []

    def exchange():
        value = float(len(held) + 1)
        if rank == 0:
            out = torch.full((4096,), value, device=device)
            work = dist.isend(out, 1)
            if api is not None:  # gloo keeps no hold on the data
                out.data = torch.empty(1, device=device)
            other = torch.full((4096,), -1.0, device=device)
            work.wait()
            del other
        else:
            planted.work(20)
            dist.recv(incoming := torch.empty(4096, device=device), 0)
            received.append(sorted(set(incoming.cpu().tolist())))
        held.append(None if api is None else api.memory_allocated())

    train(Net().to(device), 5, exchange)
    return received, held


def waits_in_graphs():
    """In this mode `wait_tensor` finds an eager collective's Work in a registry, which any `wait` takes it out of."""
    from torch.distributed import _functional_collectives as collectives

    sizes = []

    def reduce():
        dist.all_reduce(batch(), async_op=True).wait()
        with collectives.allow_inflight_collective_as_graph_input_ctx():
            work = dist.all_reduce(x := batch(), async_op=True)
            sizes.append(torch._C._distributed_c10d._get_work_registry_size())
            torch.ops._c10d_functional.wait_tensor(x)
            work.wait()

    if hasattr(collectives, "allow_inflight_collective_as_graph_input_ctx"):
        train(Net().to(device), 4, reduce)
    return sizes


def streams():
    """Streams come from a pool in turn, so one that we drew would change which the job and its groups share."""
    if api is None:
        return None
    groups = [dist.new_group() for _ in range(3)]
    train(Net().to(device), 4, lambda: [dist.all_reduce(batch(), group=each, async_op=True).wait() for each in groups])
    return [api.Stream(priority=priority).stream_id for priority in (0, -1)]


def patched_by_the_job():
    calls = []

    def counting(owner, name):
        original = getattr(owner, name)
        return mock.patch.object(owner, name, lambda *args, **kwargs: calls.append(name) or original(*args, **kwargs))

    def also():
        dist.all_reduce(batch(), async_op=True).wait()
        torch.save(list(torch.utils.data.DataLoader([1])), io.BytesIO())

    places = (nn.Module, "__call__"), (dist.ProcessGroup, "allreduce"), (dist.Work, "wait"), (torch, "save")
    for owner, name in (*places, (torch.utils.data.DataLoader, "__iter__"), (torch.autograd, "backward")):
        undo_after_the_profile.enter_context(counting(owner, name))
    return told(train(Net().to(device), 2, also).last.bias), list(calls)


def after_those_patches():
    return told(train(Net().to(device), 2, lambda: dist.all_reduce(batch())).last.bias)


def errors():
    model, caught = trained(), []

    def in_backward():
        output = model(batch())
        output.register_hook(lambda gradient: 1 / 0)
        output.sum().backward()

    attempts = (
        lambda: model("no tensor"),
        lambda: model(batch(), extra=1),
        in_backward,
        lambda: dist.all_reduce("no tensor"),
        lambda: torch.save(lambda: None, io.BytesIO()),
        lambda: list(torch.utils.data.DataLoader([1, 2], collate_fn=lambda items: {}[items[0]])),
        lambda: torch.optim.SGD(model.parameters(), lr=0.1).step(lambda: [][0]),
    )
    for attempt in attempts:
        try:
            attempt()
        except Exception as error:  # noqa: BLE001
            caught.append([type(error).__name__, str(error).partition(" at 0x")[0][:80], repr(error.__context__)])
    assert len(caught) == len(attempts)
    return caught, told(train(model).last.bias)


def files():
    folder = Path("out", f"rank{rank}")
    folder.mkdir(parents=True, exist_ok=True)
    trained()
    torch.save(Net().state_dict(), folder / "weights.pt")
    Path("out/latest").write_text("step3")
    states = bytes(torch.get_rng_state().tolist()) + repr(random.getstate()).encode()
    return [hashlib.sha256(each).hexdigest() for each in (states, (folder / "weights.pt").read_bytes())]


SCENARIOS = comm_hook, copies, transformed, compiled, freed_send, waits_in_graphs, streams
SCENARIOS += patched_by_the_job, after_those_patches, errors, files

if __name__ == "__main__":
    device = planted.start()
    rank = dist.get_rank()
    random.seed(0)
    for scenario in SCENARIOS:
        gc.collect()
        profile = __import__("rankprof").profile("out") if sys.argv[1:] else contextlib.nullcontext()
        with contextlib.ExitStack() as undo_after_the_profile, profile:
            try:
                planted.tell(**{scenario.__name__: scenario()})
            except Exception as error:  # noqa: BLE001
                planted.tell(**{scenario.__name__: f"raised {error!r}"})
    planted.finish()
