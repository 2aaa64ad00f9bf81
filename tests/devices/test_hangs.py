"""Hangs on an accelerator, where a host goes on past a collective and stops at some later line, or at none."""

import campaign
import pytest
from harness import needs_accelerator, needs_ascend, needs_simulator, slow, timing, torchrun

pytestmark = [needs_accelerator, slow, timing]

HANGS = """
import os, signal, sys, threading, time, planted, torch, torch.distributed as dist
device, (case, reads) = planted.start(), sys.argv[1:]
model, x = planted.Block(5, 5).to(device), torch.ones(4, 16, device=device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
dist.barrier()
is_odd = dist.get_rank() == 1
if is_odd:
    threading.Timer(12 if case == "late" else 28, os.kill, (os.getppid(), signal.SIGTERM)).start()

def first_batch():
    time.sleep(60 * (is_odd and case == "late"))

def log_alone():
    dist.all_reduce(x)
    x.sum().item()

first_batch()
for number, _ in enumerate(torch.utils.data.DataLoader(range(10), batch_size=None)):
    loss = model(x).sum()
    dist.all_reduce(x.clone())
    if reads == "in forward":
        loss.item()
    loss.backward()
    optimizer.step()
    if reads == "after the step" or number == 9:
        loss.item()
if is_odd:
    log_alone()
"""


def first_finding(*arguments):
    torchrun(2, HANGS, *arguments, env={"RANKPROF": 1}, check=False)
    found = campaign.report("rankprof-runs")["findings"][0]
    return found.get("cause"), found["ranks"], found["location"]["function"]


@pytest.mark.parametrize("reads", ["in forward", "after the step", "at the end"])
def test_a_rank_that_never_gets_its_first_batch_is_named_wherever_its_peer_stops(reads):
    assert first_finding("late", reads) == ("late_start", [1], "first_batch")


def test_a_collective_that_one_rank_calls_after_training_is_named():
    assert first_finding("alone", "after the step") == ("lone_call", [1], "log_alone")


FILLS_ITS_QUEUE = """
import os, signal, threading, time, planted, torch, torch.distributed as dist
device = planted.start()
model, x = planted.Block(5, 5).to(device), torch.ones(4, 16, device=device)
optimizer, event = torch.optim.SGD(model.parameters(), lr=0.1), torch.npu.Event()

def next_batch(number):
    if number == 20 and dist.get_rank() == 1:
        threading.Timer(28, os.kill, (os.getppid(), signal.SIGTERM)).start()
        time.sleep(60)

for number in range(30):
    next_batch(number)
    model(x).sum().backward()
    dist.all_reduce(x)
    for _ in range(9):
        x.add_(1)
    for _ in range(5000 * (number == 20)):
        event.record()
    optimizer.step()
    x.sum().item()
"""


@needs_ascend
@needs_simulator
def test_a_rank_that_falls_silent_in_a_full_task_queue_is_not_blamed():
    """torch-npu holds Python's lock while an event waits for room there, so the rank can write no heartbeat."""
    torchrun(2, FILLS_ITS_QUEUE, env={"RANKPROF": 1, "DEVSIM_LAUNCH_QUEUE": 8}, check=False)
    found = campaign.report("rankprof-runs")["findings"][0]
    assert (found["kind"], found["ranks"], found["location"]["function"]) == ("hang", [1], "next_batch")
