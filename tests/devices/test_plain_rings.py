"""Ring loops outside any `autograd.Function`, and rings that synchronise the device in place of waiting."""

import statistics

import pytest
from harness import KIND, needs_accelerator, rows, timing, torchrun

import rankprof


@pytest.fixture(scope="module", params=[3] if KIND != "cpu" else [2])
def job(request, tmp_path_factory):
    cases = "plain", "blocking", "shifting", "halo", *("synchronized", "plain-synchronized") * (KIND != "cpu")
    return torchrun(request.param, "plain_rings.py", *cases, folder=tmp_path_factory.mktemp("rings")), request.param


def steps_of(job, case, column):
    run = rankprof.load(job[0].folder / case)
    assert {row["step"] for row in rows(run, "ring_steps", warmup=False)} == set(range(job[1]))
    assert len(rows(run, "ring_steps", rank=0, iteration=4, step=0)) == 1 + (case == "plain")
    steps = ([row[column] for row in rows(run, "ring_steps", step=step, warmup=False)] for step in range(job[1]))
    known = ([ms for ms in times if ms is not None] if times.count(None) < len(times) / 2 else [] for times in steps)
    return [statistics.median(times) if times else None for times in known]


def about(*times_ms):
    """After a synchronisation the device is idle until the host wakes, and that adds to a step."""
    return [None if ms is None else pytest.approx(ms, abs=10 if KIND == "cpu" else 6) for ms in times_ms]


@timing
@pytest.mark.parametrize(
    "case", ["plain", *(pytest.param(name, marks=needs_accelerator) for name in ("synchronized", "plain-synchronized"))]
)
def test_each_step_has_its_own_compute_and_wait(job, case):
    assert steps_of(job, case, "compute_ms") == about(*[30] * job[1])
    assert steps_of(job, case, "wait_ms") == about(*[30] * (job[1] - 1), 0)


@timing
@pytest.mark.parametrize("case", ["blocking", "shifting"])
def test_a_block_that_is_computed_before_the_first_transfer_is_unknown(job, case):
    assert steps_of(job, case, "compute_ms") == about(None, *[30] * (job[1] - 1))
    assert steps_of(job, case, "total_ms")[0] is None


def test_one_exchange_is_no_ring(job):
    assert not rows(rankprof.load(job[0].folder / "halo"), "ring_steps")
