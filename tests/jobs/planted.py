"""What the test jobs share: a device, work and transfers of a known length, and a way to report facts."""

import contextlib
import ctypes
import json
import os
import queue
import threading
import time
from datetime import timedelta
from pathlib import Path

import stopwatch
import torch
import torch.distributed as dist

KIND = "npu" if hasattr(torch, "npu") else "cuda" if torch.cuda.is_available() else "cpu"
accelerator = None if KIND == "cpu" else getattr(torch, KIND)
simulator = ctypes.CDLL(os.environ["DEVSIM_LIBRARY"]) if "DEVSIM_LIBRARY" in os.environ else None
_cycles_per_ms = 1e6  # a simulated device counts one cycle per nanosecond
# `work` takes this many times as long. The host's own delays stay the same, so a test can make them count for less.
time_scale = 1


def calibrate():
    global _cycles_per_ms
    if simulator is None:
        _cycles_per_ms = 1e8 / measure_ms(lambda: accelerator._sleep(10**8))


def start():
    torch.manual_seed(0)
    device = torch.device("cpu") if accelerator is None else torch.device(KIND, int(os.getenv("LOCAL_RANK", "0")))
    if accelerator is not None:
        accelerator.set_device(device)
        calibrate()
    if "RANK" in os.environ:
        timeout = timedelta(seconds=float(os.getenv("GROUP_TIMEOUT_S", "1800")))
        dist.init_process_group({"cpu": "gloo", "cuda": "nccl", "npu": "hccl"}[KIND], timeout=timeout)
    return device


def keep_early_detail():
    """For a job whose tests count rows. Where its host is busy, its early iterations would only be sampled."""
    from rankprof.hooks.timing import sampling

    sampling._HARMLESS_NS = sampling._SHOWING_SHARE = float("inf")


def finish():
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()
        _wait_for_gloo_threads()


def _wait_for_gloo_threads():
    """A gloo thread that frees its last Work's tensors while the interpreter shuts down aborts the process.

    That happens without rankprof too. The threads outlive `destroy_process_group` if anything still refers to the
    group, as it does in an ordinary job with an optimizer.
    """
    idle_checks = 0
    while idle_checks < 3:  # a thread also sleeps while it waits for the GIL, which our own sleep hands over
        time.sleep(0.002)
        states = []
        for path in Path("/proc/self/task").glob("*/stat"):
            with contextlib.suppress(OSError):  # the thread has ended
                states.append(path.read_text())
        idle_checks = 0 if any("(pt_gloo_runloop) R" in state for state in states) else idle_checks + 1


def synchronize():
    if accelerator is not None:
        accelerator.synchronize()


def measure_ms(function):
    times = []
    for _ in range(5):
        synchronize()
        began = time.perf_counter()
        function()
        synchronize()
        times.append(time.perf_counter() - began)
    return min(times) * 1e3


def work(ms):
    """Keeps the device busy."""
    ms *= time_scale
    if accelerator is None:
        time.sleep(ms / 1e3)
    elif ms:
        accelerator._sleep(int(ms * _cycles_per_ms))


class _Work(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, forward_ms, backward_ms):
        ctx.backward_ms = backward_ms
        work(forward_ms)
        result = x.clone()
        ctx.save_for_backward(result)  # so that a checkpoint has to run this again
        return result.clone()

    @staticmethod
    def backward(ctx, grad):
        _ = ctx.saved_tensors
        work(ctx.backward_ms)
        return grad, None, None


class Block(torch.nn.Module):
    def __init__(self, forward_ms, backward_ms):
        super().__init__()
        self.linear = torch.nn.Linear(16, 16)
        self.times_ms = forward_ms, backward_ms

    def forward(self, x):
        return _Work.apply(self.linear(x), *self.times_ms)


class Link:
    """Passes blocks to the next rank, one at a time, each taking `ms * scale`.

    On an accelerator the block's size sets the time. Real links are too fast for that, so there `scale` is below 1.
    Loopback has no such speed, so on the CPU a thread holds each send back.
    """

    def __init__(self, device, ms):
        self.device, self.ms, self.scale = device, ms, 1.0
        rank, size = dist.get_rank(), dist.get_world_size()
        self.next, self.previous = (rank + 1) % size, (rank - 1) % size
        self.size_bytes = 1024 if accelerator is None else int(ms * 1e6)
        self.issued_ms, self._sent_ms, self._taken_ms = [], [], []
        if accelerator is None:
            self._outbox = queue.Queue()
            self._inbox = queue.Queue()
            for target in (self._carry, self._discard):
                threading.Thread(target=target, daemon=True).start()
        elif simulator is None:
            self.size_bytes = int(ms * 32e6)
            taken = torch.tensor([measure_ms(lambda: receive(self.pass_on(self.new_block())))], device=device)
            dist.all_reduce(taken, op=dist.ReduceOp.MAX)
            self.scale = taken.item() / ms

    def new_block(self):
        return torch.empty(self.size_bytes // 4, device=self.device)

    def pass_on(self, block):
        self.issued_ms.append(stopwatch.now_ms())
        incoming = self.new_block()
        operations = [dist.P2POp(dist.isend, block, self.next), dist.P2POp(dist.irecv, incoming, self.previous)]
        if accelerator is None:
            # The send goes at once, on a tag of its own. What the next rank waits for comes from the thread.
            operations[0].tag = 1
            self._inbox.put(None)
            self._outbox.put((time.perf_counter(), block))
        return incoming, dist.batch_isend_irecv(operations)

    def _carry(self):
        free_at = 0
        while True:
            issued_at, block = self._outbox.get()
            free_at = max(free_at, issued_at) + self.ms / 1e3
            time.sleep(max(0, free_at - time.perf_counter()))
            dist.send(block, self.next)
            self._sent_ms.append(stopwatch.now_ms())
            self._outbox.task_done()

    def _discard(self):
        while True:
            self._inbox.get()
            dist.recv(self.new_block(), self.previous, tag=1)
            self._taken_ms.append(stopwatch.now_ms())
            self._inbox.task_done()

    def drain(self):
        if accelerator is None:
            self._outbox.join()
            self._inbox.join()

    def transfer_ms(self):
        """Returns how long each `pass_on` took to send and receive, on the CPU. All ranks must call it."""
        self.drain()
        of_ranks = [None] * dist.get_world_size()
        dist.all_gather_object(of_ranks, (self._sent_ms, self._taken_ms))
        sent, taken = zip(*of_ranks)
        return [max(ends) - issued for issued, *ends in zip(self.issued_ms, sent[self.previous], taken[self.next])]


def receive(transfer):
    incoming, works = transfer
    for each in works:
        each.wait()
    return incoming


def counter(name):
    return None if simulator is None else simulator.devsim_counter(name.encode())


def ranges():
    simulator.devsim_ranges.restype = ctypes.c_char_p
    return simulator.devsim_ranges().decode().splitlines()


def tell(**facts):
    """Prints facts for `harness.Job.facts`. Another rank may be halfway through a line of its own."""
    os.write(1, f"\nFACTS {json.dumps({'rank': int(os.getenv('RANK', '0')), **facts})}\n".encode())
