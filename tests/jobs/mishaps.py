"""Failures that people meet in real training, one to a launch: mishaps.py CASE RANK [--cured]

`RANK` is the rank at fault. The jobs that hang are for gloo, whose timeouts raise.
"""

import os
import signal
import sys
import time
from datetime import timedelta

import planted
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

TIMEOUT = timedelta(seconds=7)


def train(model, batches, after=lambda index: None):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for index, batch in enumerate(batches):
        model(batch.to(device)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        after(index)


def loader(count=20):
    return torch.utils.data.DataLoader(torch.ones(count, 4, 16), batch_size=None)


def replicated(group=None):
    return DistributedDataParallel(planted.Block(10, 20).to(device), process_group=group)


def new_group():
    """The ranks start on it together, so that its timeout is the only one."""
    dist.barrier()
    return dist.new_group(timeout=TIMEOUT)


def uneven_batches():
    train(replicated(new_group()), loader(20 - at_fault))
    dist.barrier()  # culprit


def uneven_batches_in_one_group():
    group = new_group()
    train(replicated(group), loader(20 - at_fault))
    dist.barrier(group)  # culprit


def own_batches_end():
    group = new_group()
    train(replicated(group), (torch.ones(4, 16) for _ in range(20 - at_fault)))
    dist.barrier(group)  # culprit


def gathers_alone_at_the_end():
    group = new_group()
    train(replicated(group), loader())
    if at_fault:
        dist.all_gather([torch.ones(4)] * dist.get_world_size(), torch.ones(4), group)  # culprit
    sys.exit()


def never_starts():
    group = new_group()
    time.sleep(60 * at_fault)  # culprit
    train(replicated(group), loader())


def never_reduces():
    """Its peers have begun to train by the time that they wait for it."""
    group, model = new_group(), planted.Block(10, 20).to(device)
    time.sleep(60 * at_fault)  # culprit
    train(model, loader(), lambda index: dist.all_reduce(torch.ones(4, device=device), group=group))


def starts_late():
    """Its peers wait long enough to leave word of it, and then all is well."""
    dist.barrier()
    time.sleep(6.5 * at_fault)
    train(replicated(), loader())


def disagree(operation):
    group = new_group()

    def after(index):
        if index == 12 and at_fault:
            operation(group)
        else:
            dist.all_reduce(torch.ones(4, device=device), group=group)

    train(replicated(group), loader(), after)


def stalls(wait):
    group = new_group()

    def after(index):
        time.sleep(60 * (index == 12 and at_fault))
        wait(group)

    train(replicated(group), loader(), after)


def peers_exit():
    def wait(group):
        try:
            dist.barrier(group)
        except RuntimeError:
            sys.exit(1)

    stalls(wait)


def peers_raise_anew():
    def wait(group):
        try:
            dist.barrier(group)
        except RuntimeError as error:
            raise ValueError("the step failed") from error

    stalls(wait)


def sets_no_key():
    store, keys = dist.distributed_c10d._get_default_store(), map(str, range(100))

    def wait(group):
        if at_fault:
            store.set(next(keys), "")
        else:
            store.wait([next(keys)], TIMEOUT)

    stalls(wait)


def fails_before_its_barrier():
    group = new_group()
    try:
        train(replicated(group), loader(), lambda index: index == 12 and at_fault and {}["label"])
    finally:
        dist.barrier(group)  # culprit


def cannot_save():
    from torch.distributed import checkpoint

    class Full:
        def __reduce__(self):
            raise OSError(28, "No space left on device")  # culprit

    state = {str(dist.get_rank()): Full() if at_fault else 0}
    writer = checkpoint.FileSystemWriter("saved")
    train(replicated(), loader(), lambda index: index == 12 and checkpoint.save_state_dict(state, writer))


def other_collective():
    disagree(lambda group: dist.broadcast(torch.ones(4, device=device), 0, group=group))  # culprit


def other_root():
    group = new_group()

    def after(index):
        dist.broadcast(torch.ones(4, device=device), int(index == 12 and at_fault), group=group)  # culprit

    train(replicated(group), loader(), after)


def other_size():
    disagree(lambda group: dist.all_reduce(torch.ones(4096, device=device), group=group))  # culprit


def other_dtype():
    disagree(lambda group: dist.all_reduce(torch.ones(4, dtype=torch.float64, device=device), group=group))  # culprit


def logs_alone():
    """Its peers are in DDP's reduction of the next iteration."""
    group = new_group()

    def after(index):
        if index == 12 and at_fault:
            dist.all_reduce(torch.ones(1, device=device), group=group)  # culprit

    train(replicated(group), loader(), after)


def skips_a_batch():
    """Every rank has made the same calls before, and one now makes a known call too early."""
    group = new_group()
    model = replicated(group)
    for epoch in range(2):
        train(model, [torch.ones(4, 16)] * (10 - epoch * at_fault))
        dist.all_reduce(torch.ones(3, device=device), group=group)  # culprit


def gathers_more():
    group = new_group()

    def after(index):
        own = torch.ones(4 + (index == 12) * at_fault, device=device)
        dist.all_gather([own.clone() for _ in range(group.size())], own, group=group)  # culprit

    train(replicated(group), loader(), after)


def workers_leak():
    kept = []

    class Rows(torch.utils.data.Dataset):
        def __len__(self):
            return 100

        def __getitem__(self, index):
            kept.append(b"x" * (8 * 2**20 * (not cured)))
            if index == 90 and at_fault:
                os.kill(os.getpid(), signal.SIGKILL)
            return torch.ones(4, 16)

    train(replicated(), torch.utils.data.DataLoader(Rows(), batch_size=None, num_workers=1))


def runs_out_of_memory():
    kept = []

    def keep(index):
        kept.append(torch.empty(64 << 20, dtype=torch.uint8, device=device))  # culprit
        kept.append(torch.empty(2 << 20 if index < 2 else 1 << 46, dtype=torch.uint8, device=device))

    train(replicated(), loader(), keep)


if __name__ == "__main__":
    device, cured = planted.start(), "--cured" in sys.argv
    at_fault = dist.get_rank() == int(sys.argv[2]) and not cured
    globals()[sys.argv[1]]()
    planted.finish()
