"""The host time that rankprof adds to a ring with no markers, as a share of the iteration.

    $(scripts/environment cpu)/python scripts/bench_ring_cost.py

The ring runs on a process group that moves nothing, so that its own cost is small beside ours. Process CPU time is
taken for iterations with and without detail, less the same with no profile: the mean with detail, the writer's time
included, and otherwise the least, since that difference is smaller than a busy machine's noise. The two are weighted
by the sampling rate that rankprof sets for an iteration of the given length. The exit status is 1 over 0.3%.
"""

from __future__ import annotations

import contextlib
import io
import sys
import tempfile
import time
import warnings
from typing import Any

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

import rankprof
from rankprof.hooks.timing import sampling

LIMIT = 0.003
RANKS = 10
SHAPES = (300, 1.0), (10_000, 30.0)  # ring steps in an iteration, and its seconds
BLOCK = torch.zeros(1)


class Ring(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor) -> torch.Tensor:
        for _ in range(RANKS - 1):
            operations = [dist.P2POp(dist.isend, BLOCK, 1), dist.P2POp(dist.irecv, BLOCK, RANKS - 1)]
            for work in dist.batch_isend_irecv(operations):
                dist.Work.wait(work)  # a real backend's Works have this method, and the fake one's do not
        return x


def iteration_s(steps: int, iterations: int, detailed: bool | None) -> tuple[float, int]:
    """CPU seconds for one iteration, and its rows. With None there is no profile."""
    sampling.Sampler.wants = lambda sampler, number: bool(detailed)  # type: ignore[method-assign]
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
        with contextlib.nullcontext() if detailed is None else rankprof.profile(folder):
            with rankprof.iteration():
                pass
            stamps = [time.process_time()]
            for _ in rankprof.iterate(range(iterations)):
                for _ in range(steps // RANKS):
                    Ring.apply(BLOCK)
                stamps.append(time.process_time())
            time.sleep(1 if detailed else 0)  # the writer catches up
            mean_s = (time.process_time() - stamps[0]) / iterations
        rows = 0
        if detailed:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # the other ranks do not exist
                run = rankprof.load(folder)
            rows = max(len(detail.rows) for _, detail in run.records[0].details())
            assert len(run.table("ring_steps")["step"]) >= steps // 2, "the ring was not found"
    return mean_s if detailed else min(after - before for before, after in zip(stamps, stamps[1:])), rows


def main() -> int:
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=RANKS)
    shares = []
    for steps, seconds in SHAPES:
        iterations = max(2, 9000 // steps)
        rounds = [[iteration_s(steps, iterations, mode)[0] for mode in (None, False)] for _ in range(12)]
        bare_s, counting_s = map(min, zip(*rounds))
        detailed_s, rows = iteration_s(steps, iterations, True)
        sampler = sampling.Sampler()
        sampler.learn(rows, int(seconds * 1e9), with_events=False)
        added_s = sampler.rate * (detailed_s - bare_s) + (1 - sampler.rate) * (counting_s - bare_s)
        shares.append(added_s / seconds)
        print(
            f"{steps} steps in {seconds:g} s: {(counting_s - bare_s) * 1e3:.2f} ms without detail, "
            f"{(detailed_s - bare_s) * 1e3:.0f} ms with it in {sampler.rate:.2%} of iterations: {shares[-1]:.3%}"
        )
    return int(max(shares) > LIMIT)


if __name__ == "__main__":
    sys.exit(main())
