"""The job's own timing of what it does on the CPU, which is the truth for a test there.

A simulated device takes exactly the planted time. A host does not: it wakes late from a sleep, gloo's calls wait for
a core, and ranks drift apart.
"""

import collections
import contextlib
import time

WARMUP = 2


def now_ms():
    """All processes on a host share this clock."""
    return time.perf_counter() * 1e3


class RingSteps:
    """Times the steps of a ring that passes its blocks on a `planted.Link`."""

    def __init__(self, link):
        self.link, self.iteration, self.steps = link, 0, []

    @contextlib.contextmanager
    def ring_pass(self, direction):
        first = len(self.steps)
        yield
        steps = self.steps[first:]
        ends = [(step["began"], step["transfer"]) for step in steps[1:]] + [(now_ms(), len(self.link.issued_ms))]
        for index, (step, (ended, next_transfer)) in enumerate(zip(steps, ends)):
            step.update(name=f"{direction} {index}", total_ms=ended - step["began"], next_transfer=next_transfer)

    def begin_step(self):
        step = {"iteration": self.iteration, "transfer": len(self.link.issued_ms), "compute_ms": 0, "wait_ms": 0}
        self.steps.append({**step, "began": now_ms()})

    @contextlib.contextmanager
    def timed(self, name):
        began = now_ms()
        yield
        self.steps[-1][name] += now_ms() - began

    def times(self):
        """Returns each step's times in every pass after warm-up, by "DIRECTION STEP". All ranks must call it."""
        transfer_ms, found = self.link.transfer_ms(), collections.defaultdict(list)
        for step in self.steps:
            if step["iteration"] >= WARMUP:
                comm_ms = sum(transfer_ms[step["transfer"] : step["next_transfer"]])
                times = {name: step[name] for name in ("compute_ms", "wait_ms", "total_ms")}
                found[step["name"]].append({**times, "comm_ms": comm_ms})
        return found
