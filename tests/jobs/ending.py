"""Two ranks train, rank 0 slowly, until the thing that is named happens in iteration 12."""

import os
import signal
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist

import rankprof

what = sys.argv[1]
dist.init_process_group("gloo", timeout=timedelta(seconds=3 if what == "timeout" else 1800))
rank = dist.get_rank()


def wait_for_ever():
    time.sleep(3600)


class SlowToSave:
    def __reduce__(self):
        wait_for_ever()


def happen():
    if what in ("hang", "timeout", "compile"):
        wait_for_ever()
    elif what == "checkpoint":
        torch.save(SlowToSave(), "state.pt")
    elif what == "raise":
        raise ValueError("a bad batch")
    elif what == "exit":
        sys.exit(3)
    elif what in ("SIGKILL", "SIGSTOP", "SIGTERM"):
        time.sleep(1)
        os.kill(os.getpid(), getattr(signal, what))


for number in rankprof.iterate(range(12 if what == "leave" and rank == 1 else 10**6)):
    time.sleep(0.03 if rank == 0 else 0.01)
    with rankprof.span("logging" if rank == 0 else "augment"):
        if rank == 1 and number == (0 if what == "compile" else 12):
            happen()
    dist.all_reduce(torch.ones(1))
