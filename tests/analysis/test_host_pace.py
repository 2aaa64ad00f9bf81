"""A host's pace is known from a lead that grows, and never from a launch queue that is full."""

import random

import numpy as np
import pytest

from rankprof.analysis.replay.host_pace import Mark, bounds_of, free_pace_ns
from rankprof.analysis.tables.iterations import Iterations
from rankprof.schema import Iteration

US = 1000


def launch(kernels, depth, reads=()):
    """When each kernel is queued and when it ends. Each has its time on the host and on the device."""
    queued, ended, now = [], [], 0
    for index, (host_ns, device_ns) in enumerate(kernels):
        room = depth(index) if callable(depth) else depth
        now = max(now + host_ns, ended[-room] if index >= room else 0)
        queued.append(now)
        ended.append(max([now, *ended[-1:]]) + device_ns)
        now = ended[-1] if index in reads else now
    return np.array(queued), np.array(ended)


def table_of(queued, ended, per_iteration):
    host_ends, device_ends = (np.array([0, *each[per_iteration - 1 :: per_iteration]]) for each in (queued, ended))
    columns = {"at_us": host_ends[:-1] / US, "host_ns": np.diff(host_ends), "device_ns": np.diff(device_ends)}
    numbers = np.arange(len(host_ends) - 1)
    return Iterations.of("train", {"number": numbers, "line": numbers, "flags": 0 * numbers, **columns})


@pytest.mark.parametrize(
    "reads", [[], [*range(199, 1200, 200)], [*range(19, 200, 20)]], ids=["never", "rarely", "early"]
)
def test_a_host_that_draws_ahead_has_its_own_pace(reads):
    table = table_of(*launch([(700 * US, 1000 * US)] * 1200, 10**6, reads), 20)
    assert free_pace_ns(table, table.numbers[2:]) == pytest.approx(20 * 700 * US, rel=0.03)


@pytest.mark.parametrize("seed", range(20))
def test_a_full_queue_is_not_taken_for_the_hosts_pace(seed):
    chance = random.Random(seed)
    scales = [chance.uniform(0.5, 1.5) * (1 + seed % 2 * number / 50) for number in range(100)]
    kernels = [(100 * US, round(1000 * US * scale)) for scale in scales for _ in range(20)]
    table = table_of(*launch(kernels, chance.randrange(3, 150)), 20)
    assert free_pace_ns(table, table.numbers[2:]) in (None, pytest.approx(20 * 100 * US))


@pytest.mark.parametrize("depth", range(22, 80, 6))
def test_a_host_that_is_held_back_at_first_and_then_fills_its_queue_has_its_own_pace_or_none(depth):
    """DDP lets a host run only about one iteration ahead in its first ten."""
    kernels = [(600 * US, 1000 * US)] * 400
    queued, ended = launch(kernels, lambda index: 18 if index < 220 else depth)
    table = table_of(queued, ended, 20)
    assert free_pace_ns(table, table.numbers[2:]) in (None, pytest.approx(20 * 600 * US, rel=0.1))


def bounds_with(depth, host_us):
    """A forward, a backward that takes twice as long, and a read. There is a wait after every ten kernels."""
    queued, ended = launch([(host_us * US, 1000 * US)] * 240 + [(host_us * US, 2000 * US)] * 240, depth)
    marks = [Mark(0, 0, False), *(Mark(*pair, True) for pair in zip(ended[9::10], queued[9::10]))]
    return list(bounds_of(marks, Iteration("train", 2, 0, ended[-1], ended[-1], 0, 1, 1, 1)))


def test_the_device_cannot_end_before_the_host_has_queued_its_work():
    assert max(bound.empty_at_ns + bound.ns for bound in bounds_with(10**6, 500)) == 480 * 500 * US


@pytest.mark.parametrize("depth", range(10, 200, 20))
def test_a_queue_that_fills_within_an_iteration_bounds_only_what_was_queued_before(depth):
    bounds = bounds_with(depth, 100)
    assert bounds or depth < 70
    for bound in bounds:
        kernels = bound.at_ns // (1000 * US)
        assert bound.empty_at_ns + bound.ns == kernels * 100 * US


def test_a_host_that_has_queued_a_quick_backward_during_a_slow_forward_bounds_the_device():
    queued, ended = launch([(100 * US, 1000 * US)] * 240 + [(100 * US, 10 * US)] * 240, 10**6)
    marks = [Mark(0, 0, False), *(Mark(*pair, True) for pair in zip(ended[9::10], queued[9::10]))]
    bounds = bounds_of(marks, Iteration("train", 2, 0, ended[-1], ended[-1], 0, 1, 1, 1))
    assert max(bound.empty_at_ns + bound.ns for bound in bounds) == 480 * 100 * US
