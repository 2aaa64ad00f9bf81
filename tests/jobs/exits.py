"""Ends a small training in each of several ways, with and without rankprof, each in a fork of its own.

For each it prints the exit status, standard error, and whether the job's handlers were its own.
"""

import atexit
import faulthandler
import json
import os
import signal
import sys
import time
import traceback

import torch

import rankprof


def own_handler(number, frame):
    print("saving a checkpoint", file=sys.stderr)
    sys.exit(128 + number)


def fork_and_end_the_child():
    if (pid := os.fork()) == 0:
        time.sleep(60)
    time.sleep(0.2)
    os.kill(pid, signal.SIGTERM)
    print("child:", os.waitpid(pid, 0)[1], file=sys.stderr)


def stuck_in_a_call():
    """No handler in Python could run before this returns."""
    if os.fork() == 0:
        time.sleep(0.3)
        os.kill(os.getppid(), signal.SIGTERM)
        os._exit(0)
    sum(range(10**12))


WAYS = {
    "sigterm": lambda: signal.raise_signal(signal.SIGTERM),
    "sigterm while stuck": stuck_in_a_call,
    "handler before": lambda: signal.raise_signal(signal.SIGTERM),
    "handler after": lambda: (signal.signal(signal.SIGTERM, own_handler), signal.raise_signal(signal.SIGTERM)),
    "handler outlives": lambda: signal.signal(signal.SIGTERM, own_handler),
    "faulthandler outlives": lambda: faulthandler.register(signal.SIGTERM, os.open(os.devnull, os.O_WRONLY)),
    "ctrl-c": lambda: signal.raise_signal(signal.SIGINT),
    "os._exit": lambda: os._exit(5),
    "exception": lambda: {}["missing"],
    "fork": fork_and_end_the_child,
}


class Model(torch.nn.Linear):
    def forward(self, way, number):
        if number == 4:
            time.sleep(0.7)
            WAYS[way]()
        return super().forward(torch.ones(2))


def train(way):
    def handlers():
        return signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGINT), sys.excepthook

    if way == "handler before":
        signal.signal(signal.SIGTERM, own_handler)
    model, before = Model(2, 2), handlers()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with rankprof.profile(way):
        for number in range(6):
            assert number > 4 or handlers() == before
            with rankprof.span("step"):
                model(way, number).sum().backward()
            optimizer.step()
    if way.endswith("outlives"):
        signal.raise_signal(signal.SIGTERM)


def in_a_fork(way, switch):
    reading, writing = os.pipe()
    if (pid := os.fork()) == 0:
        os.dup2(writing, 2)
        os.environ["RANKPROF"], status = switch, 0
        try:
            train(way)
        except SystemExit as leaving:
            status = leaving.code
        except BaseException as error:  # noqa: BLE001
            frames = [frame.name for frame in traceback.extract_tb(error.__traceback__)]
            print(repr(error), error.__context__, [name for name in frames if name != "_call_impl"], file=sys.stderr)
            status = 1
        atexit._run_exitfuncs()
        os._exit(status)
    os.close(writing)
    return pid, reading


def outcome(pid, reading):
    with open(reading) as file:
        said = [line for line in file if not line.startswith(("rankprof: ", "  "))]
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), said


signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell has its background jobs ignore it
torch.optim.SGD([torch.ones(1)], lr=0.1).step()  # what this imports is then shared by the forks
forks = {way: [in_a_fork(way, switch) for switch in ("0", "")] for way in WAYS}
print(json.dumps({way: [outcome(*each) for each in both] for way, both in forks.items()}))
