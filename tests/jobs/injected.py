"""Trains once for each function of ours that a guarded hook reaches, with an error raised as that function is entered.

The error comes on rank 0 alone. It prints the functions after which the losses differ, or the warnings were not one.
"""

import contextlib
import io
import sys

import planted
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import rankprof
from rankprof import text
from rankprof.demo.ring_attention import RingAttention
from rankprof.hooks.core.guard import guarded
from rankprof.hooks.iterations import new_runs
from rankprof.hooks.timing import sampling

GUARD = guarded(print).__code__
# Python runs these, and some lambdas, whenever it likes, and swallows their errors itself.
CALLBACKS = "_on_collection", "_forget", "forget", "ended"


class Exchange(torch.autograd.Function):
    """A ring with no markers."""

    @staticmethod
    def forward(ctx, x):
        for _ in range(2):
            incoming = torch.empty_like(x)
            operations = [dist.P2POp(dist.isend, x.contiguous(), 1 - rank), dist.P2POp(dist.irecv, incoming, 1 - rank)]
            for work in dist.batch_isend_irecv(operations):
                work.wait()
            x = incoming
        return x

    @staticmethod
    def backward(ctx, grad):
        return grad


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.linear = torch.nn.Embedding(8, 4), torch.nn.Linear(4, 4)

    def forward(self, input_ids):
        x = checkpoint(self.linear, self.embedding(input_ids), use_reentrant=False)[None]
        return Exchange.apply(RingAttention.apply(x, x, x))


def train(marked):
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(Model())
    optimizer, losses = torch.optim.Adam(model.parameters()), []
    loader = torch.utils.data.DataLoader(torch.arange(24).reshape(3, 8) % (7 + rank))
    for batch in rankprof.iterate(loader) if marked else loader:
        with rankprof.span("loss"):
            loss = model(batch).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        rankprof.count(tokens=8)
        rankprof.metrics()
        dist.all_reduce(loss.detach())
        losses.append(loss.item())
    with torch.no_grad():
        losses.append(model.eval()(batch).sum().item())
    torch.save(model.state_dict(), f"state{rank}.pt")
    return losses


def train_plainly():
    """Most of its iterations have no detail."""
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
    for batch in torch.utils.data.DataLoader(torch.full((10, 2), 1.0 + rank)):
        loss = model(input=batch).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def inside_guard(frame):
    while frame is not None and frame.f_code is not GUARD and frame.f_code.co_name not in CALLBACKS:
        frame = frame.f_back
    return frame is not None and frame.f_code is GUARD


def profiled(train, on_entry):
    """Returns the losses, and the warnings."""

    def trace(frame, event, argument):
        name = frame.f_globals.get("__name__", "")
        is_ours = name.startswith("rankprof.") and name != "rankprof.hooks.core.guard"
        if is_ours and frame.f_code.co_name != "<lambda>" and inside_guard(frame):
            code = frame.f_code
            del frame  # an error of code that holds the interrupted frame is the job's own, as from a signal handler
            on_entry(f"{name}:{code.co_name}:{code.co_firstlineno}")

    text._said.clear()
    with contextlib.redirect_stderr(io.StringIO()) as said, rankprof.profile("runs", module_depth=1):
        sys.settrace(trace if rank == 0 else None)
        try:
            losses = train()
        finally:
            sys.settrace(None)
    return losses, said.getvalue().count("recording has stopped and the job goes on")


def inject(train, chosen):
    expected, reached = train(), {}
    for _ in range(2):  # some are reached only in a process's first profile
        reached.clear()
        assert profiled(train, reached.setdefault) == (expected, 0)
    shared = [list(reached)[chosen]]
    dist.broadcast_object_list(shared)
    for target in shared[0]:
        fired = []

        def fail(name, target=target, fired=fired):
            if name == target:
                fired.append(target)
                raise ZeroDivisionError(target)

        losses, warnings = profiled(train, fail)
        tried.extend(fired[:1])
        if losses != expected or warnings != bool(fired):
            harmful.append([target, warnings])


planted.start()
# Where the error stops rank 0, only rank 1 would begin a new run, and each would then wait a second for the other.
new_runs._LEAST_ITERATIONS = 100
chosen = slice(int(sys.argv[1]), None, int(sys.argv[2]))  # of the functions
rank, harmful, tried = dist.get_rank(), [], []
inject(lambda: train(False) + train(True), chosen)
sampling.Sampler.wants = lambda sampler, number: number < 3
inject(train_plainly, chosen)
planted.tell(tried=tried, harmful=harmful)
planted.finish()
