"""Trains for 60 iterations, saves every 10, and resumes. Rank 1 is killed twice. Rank 0 logs what it is doing."""

import os
import signal
import time
from pathlib import Path

import planted
import psutil
import torch
import torch.distributed as dist

ATTEMPT, RANK = int(os.environ["TORCHELASTIC_RESTART_COUNT"]), int(os.environ["RANK"])


def log(what):
    if RANK == 0:
        with open("log.txt", "a") as file:
            file.write(f"{time.time()} {what}\n")


class Slow:
    def __reduce__(self):
        time.sleep(0.3)
        return int, ()


def save(iteration):
    log("checkpointing")
    if RANK == 0:
        torch.save({"iteration": iteration, "slow": Slow()}, "state.pt")
    dist.barrier()


if RANK == 0:
    with open("log.txt", "a") as started:
        age_s = time.clock_gettime(time.CLOCK_BOOTTIME) - (psutil.Process().create_time() - psutil.boot_time())
        started.write(f"{time.time() - age_s} startup\n")
store = dist.FileStore(f"store-{ATTEMPT}", 2)
dist.init_process_group("gloo", store=store, rank=RANK, world_size=2)
model = torch.nn.parallel.DistributedDataParallel(planted.Block(30, 50))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
first = torch.load("state.pt", weights_only=False)["iteration"] if Path("state.pt").exists() else 0
for iteration in range(first, 60):
    log(f"iteration {iteration}")
    if RANK == 1 and (ATTEMPT, iteration) in ((0, 28), (1, 47)):
        os.kill(os.getpid(), signal.SIGKILL)
    try:
        model.train()(torch.ones(4, 16)).sum().backward()
    except RuntimeError:
        log("between_attempts")
        raise
    optimizer.step()
    if iteration % 20 == 14:
        log("evaluation")
        with torch.no_grad():
            for _ in range(10):
                model.eval()(torch.ones(4, 16))
    if iteration % 10 == 9:
        save(iteration + 1)
log("end")
