"""Forks jobs, and kills each at a seeded moment. It prints the iteration that each had ended half a second before."""

import json
import os
import random
import signal
import struct
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import torch  # noqa: F401

import rankprof
import rankprof.job.live

AT_ONCE = 10


def train(number, pipe):
    pause_s = (0.0005, 0.004, 0.05)[number % 3]
    with rankprof.profile(f"runs{number}"):
        for iteration in rankprof.iterate(range(10**9)):
            os.write(pipe, struct.pack("qd", iteration - 1, time.monotonic()))
            with rankprof.span(f"span {iteration % 7}"):
                time.sleep(pause_s)


def kill(number, pid, pipe):
    os.read(pipe, 16)
    time.sleep(random.Random(number).uniform(0.3, 1.3))
    killed_at = time.monotonic()
    os.kill(pid, signal.SIGKILL)
    os.waitpid(pid, 0)
    with open(pipe, "rb") as file:
        return max((ended for ended, at in struct.iter_unpack("qd", file.read()) if at < killed_at - 0.5), default=-1)


results = []
for first in range(0, int(sys.argv[1]), AT_ONCE):
    victims = []
    for number in range(first, first + AT_ONCE):
        reading, writing = os.pipe()
        if (pid := os.fork()) == 0:
            train(number, writing)
        os.close(writing)
        victims.append((number, pid, reading))
    with ThreadPoolExecutor(AT_ONCE) as pool:
        results += pool.map(kill, *zip(*victims))
print(json.dumps(results))
