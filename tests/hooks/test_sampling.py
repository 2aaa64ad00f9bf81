import time
from pathlib import Path

import pytest
from cpu_loops import Sleepy, X, sgd
from harness import timing
from hypothesis import given
from hypothesis import strategies as st

import rankprof
from rankprof.hooks.devices.cpu import Cpu
from rankprof.hooks.frameworks.layout import Layout
from rankprof.hooks.stacks.budget import Budget
from rankprof.hooks.timing.sampling import Sampler


def sample(rate, count=5000):
    sampler = Sampler()
    sampler.rate = rate
    return {number for number in range(count) if sampler.wants(number)}


@given(st.floats(0, 1), st.floats(0, 1))
def test_ranks_at_different_rates_share_a_sample_of_the_right_size(one, other):
    low, high = sorted((one, other))
    assert set(range(32)) <= sample(low) <= sample(high)
    assert abs(len(sample(low)) - 32 - low * (5000 - 32)) < 10


@pytest.mark.parametrize(
    ("slow", "bursts"), [(range(0), 0), (range(500, 502), 0), (range(500, 2000), 1), (range(99), 0)]
)
def test_iterations_that_turn_slower_get_a_burst_of_detail(slow, bursts):
    sampler, detailed = Sampler(), []
    sampler.rate = 0
    for number in range(1000):
        detailed += [number] * sampler.wants(number)
        sampler.watch(10**8 + 10**7 * (number in slow) + number % 3 * 10**6, number, number + 1)
    assert detailed[32:] == list(range(503, 513)) * bursts


@pytest.mark.parametrize(
    ("time_ms", "later"),
    [
        (lambda number: 100, []),
        (lambda number: 100 - 40 * (number >= 500), [504, 512]),
        (lambda number: 100 + max(0, number - 700) / 10, [912, 920]),
    ],
)
def test_a_job_whose_pace_has_changed_gets_new_detail(time_ms, later):
    sampler, detailed = Sampler(), []
    for number in range(1000):
        sampler.rate, is_detailed = 0, number < 32 or sampler.wants(number)
        sampler.watch(time_ms(number) * 10**6, number, number + 1)
        if is_detailed:
            detailed.append(number)
            sampler.learn(10, time_ms(number) * 10**6, with_events=True)
            sampler.rate = 0
    assert detailed[32:] == later


def test_a_burst_that_slows_the_job_starts_no_other():
    sampler, detailed = Sampler(), []
    sampler.learn(1000, 10**8, with_events=True)
    sampler.rate = 0
    for number in range(1000):
        detailed += [number] * sampler.wants(number)
        sampler.watch(10**8 * (1 + (number >= 500) + 2 * sampler.wants(number)), number, number + 1)
    assert [number for number in detailed if number >= 240] == [503, 504, 505]  # the early detail ends there


def test_bursts_are_bounded_however_the_pace_swings():
    sampler = Sampler()
    sampler.rate, detailed = 0, 0
    for number in range(5000):
        detailed += sampler.wants(number)
        sampler.watch(10**8 * (1 + number // 20 % 2), number, number + 1)
    assert detailed <= 32 + 30


def test_a_job_that_detail_delays_soon_has_enough_of_it_for_a_verdict():
    sampler = Sampler()
    sampler.learn(500, 130_000_000, with_events=True)
    detailed = [number for number in range(2, 400) if sampler.wants(number)]
    assert 5 <= sum(number < 100 for number in detailed) <= len(detailed) <= 10


@pytest.mark.parametrize(("exposed_share", "early"), [(1, [0, 1]), (0.01, list(range(32)))])
def test_early_iterations_have_detail_only_where_it_does_not_delay_them(exposed_share, early):
    sampler = Sampler()
    sampler.learn(400, 25_000_000, with_events=True, exposed_share=exposed_share)
    assert [number for number in range(32) if sampler.wants(number)] == early
    sampler.has_ring = True  # its means are exported, so one timed iteration must have it
    assert sampler.wants(2)


@pytest.mark.parametrize(
    ("iteration_ms", "exposed_share", "with_events", "early"),
    [
        (3, 1, True, [0, 1, 2, 13, 18, 26]),
        (3, 0.1, True, list(range(32))),
        (50, 1, True, list(range(32))),
        (3, 1, False, list(range(32))),
    ],
)
def test_short_iterations_that_the_host_bounds_get_detail_in_only_a_few(
    iteration_ms, exposed_share, with_events, early
):
    sampler = Sampler()
    sampler.learn(8, iteration_ms * 10**6, with_events, exposed_share)
    assert [number for number in range(32) if sampler.wants(number)] == early


@pytest.mark.parametrize(("is_idle", "period_ms"), [(True, 37.5), (False, 7.5)])
def test_the_period_of_stack_samples_follows_their_cost_from_the_first_few_on(is_idle, period_ms):
    budget = Budget()
    for _ in range(4):
        budget.note(250_000, is_idle, running_share=1)
    assert budget.least_period_ns(0.01) == pytest.approx(period_ms * 1e6, rel=0.1)


@timing
def test_our_own_work_between_early_iterations_is_in_neither(monkeypatch):
    monkeypatch.setattr(Layout, "describe", lambda layout: time.sleep(0.05))
    model = Sleepy(10)
    optimizer = sgd(model)
    with rankprof.profile() as run:
        for _ in range(10):
            model(X).sum().backward()
            optimizer.step()
    assert all(10 <= ms < 40 for ms in run.table("iterations")["time_ms"][2:])


def test_fast_iterations_all_get_a_summary_and_few_get_detail():
    with rankprof.profile("runs"):
        for _ in rankprof.iterate(range(3000)):
            with rankprof.span("work"):
                pass
    run = rankprof.load("runs")
    detailed = run.table("spans")["iteration"]
    assert run.table("iterations")["iteration"] == list(range(3000))
    assert detailed[:32] == list(range(32))
    assert len(detailed) < 100
    lines = Path("runs/rankprof-latest/rank-00000.jsonl").read_bytes().splitlines(keepends=True)
    assert max(len(line) for line in lines if b'"type":"iteration"' in line) <= 250


def test_barrier_mode_details_every_iteration():
    with rankprof.profile("runs", barrier=True):
        for _ in rankprof.iterate(range(200)):
            with rankprof.span("work"):
                pass
    assert len(rankprof.load("runs").table("spans")["name"]) == 200


def test_between_samples_a_peak_on_the_cpu_is_still_found_in_its_own_iteration():
    peak_bytes, resident_bytes = Cpu().memory()[:2]
    with rankprof.profile("runs"):
        for number in rankprof.iterate(range(45)):
            time.sleep(0.011)
            if number == 40:
                b"x" * (peak_bytes - resident_bytes + (64 << 20))
    run = rankprof.load("runs")
    assert (run.table("peaks")["iteration"], run.table("memory")["peak_bytes"][40] > peak_bytes) == ([40], True)
