"""The job's own timing of what it does, which is the truth for a test.

A simulated device takes exactly the planted time. A host does not: it wakes late from a sleep, gloo's calls wait for
a core, a hypervisor takes the cores away, and ranks drift apart.
"""

import collections
import contextlib
import statistics
import time

import psutil

WARMUP = 2
_NEIGHBOURS = 4  # on each side


def now_ms():
    """All processes on a host share this clock."""
    return time.perf_counter() * 1e3


class Iterations:
    """Times a loop, less the pauses that a hypervisor made. Two of those are a tenth of a short run."""

    def __init__(self):
        self._ends = []  # each with the time that was stolen until then
        self.divisor = 1  # the micro-batches in an iteration, if times are wanted for one of those

    def __len__(self):
        return len(self._ends)

    def end(self):
        self._ends.append((now_ms(), 1e3 * psutil.cpu_times().steal))

    def move_last_end(self):
        """Call this after waiting for the work that is still queued. That long wait is no hypervisor's pause."""
        self._ends[-1] = now_ms(), self._ends[-1][1]

    def mean_ms(self):
        """After warm-up. Linux may count stolen time a little late, so it also explains the iteration before."""
        ends = self._ends[WARMUP - 1 :]
        times_ms, stolen_ms = ([later[at] - earlier[at] for earlier, later in zip(ends, ends[1:])] for at in (0, 1))
        total_ms = sum(times_ms)
        for at, ms in enumerate(times_ms):
            more_ms = max(0, ms - statistics.median(times_ms[max(0, at - _NEIGHBOURS) : at + _NEIGHBOURS + 1]))
            for near in range(at, min(at + 2, len(times_ms))):
                paused_ms = min(more_ms, stolen_ms[near])
                total_ms, more_ms = total_ms - paused_ms, more_ms - paused_ms
                stolen_ms[near] -= paused_ms
        return total_ms / len(times_ms) / self.divisor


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
