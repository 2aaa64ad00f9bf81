"""Faults whose size or timing varies. Each cost is checked against the time that the whole run really lost."""

import math
import random
import statistics

import pytest
from campaign import report
from synthetic import write_ddp

HEALTHY_MS = 101


def uniform(*key):
    return random.Random(str(key)).random()


def heavy_tailed(*key):
    return math.exp(1.2 * random.Random(str(key)).gauss(0, 1))


# The findings, and the further ms in each part.
FAULTS = {
    "pauses on both sides of the threshold": (
        [("spike", [])],
        lambda _, n: {"optimizer": (40 + 25 * uniform(n)) * (n % 8 == 0)},
    ),
    "pauses close together": ([("spike", [])], lambda _, n: {"optimizer": 100 * (uniform(n) < 0.45)}),
    "pauses of two causes": (
        [("spike", [0]), ("spike", [2])],
        lambda rank, n: {"optimizer": 100 * (n % 10 == 0 == rank), "data": 150 * (n % 15 == 3 and rank == 2)},
    ),
    "rare slow batches": (
        [("data_loading", [])],
        lambda rank, n: {"data": 60 * heavy_tailed(rank, n) * (uniform(rank, n, 1) < 0.05)},
    ),
    "one rank's slow batches": ([("data_loading", [2])], lambda rank, n: {"data": 15 * heavy_tailed(n) * (rank == 2)}),
    "a varying delay": ([("slow_rank", [1])], lambda rank, n: {"forward": 50 * uniform(n) * (rank == 1)}),
    "a growing delay": ([("slow_rank", [1])], lambda rank, n: {"forward": 0.3 * n * (rank == 1)}),
    "every other iteration": ([("slow_rank", [1])], lambda rank, n: {"forward": 100 * (n % 2 == 0 and rank == 1)}),
    "short pauses of one rank": ([("slow_rank", [1])], lambda rank, n: {"forward": 35 * (n % 4 == 0 and rank == 1)}),
    "several stretches": ([("slow_rank", [3])], lambda rank, n: {"forward": 60 * (10 <= n % 50 < 22 and rank == 3)}),
    "several stretches, up to the end": (
        [("slow_rank", [3])],
        lambda rank, n: {"forward": 60 * ((n - 2) % 50 >= 38 and rank == 3)},
    ),
    "pauses of one rank's whole model": (
        [("spike", [2])],
        lambda rank, n: {"forward": 30, "backward": 60} if rank == 2 and n % 5 == 0 else {},
    ),
    "a staircase": ([("drift", [])], lambda _, n: {"optimizer": 20 * (n // 50)}),
}


def run_with(extra, sampled=True, **options):
    return report(write_ddp("runs", **{"iterations": 202, **options}, extra=extra, sampled=sampled, noise=0.01))


def named(result):
    return sorted((each["kind"], each["ranks"]) for each in result["findings"])


@pytest.mark.parametrize("sampled", [False, True])
@pytest.mark.parametrize("fault", FAULTS)
def test_the_findings_cost_what_the_run_lost(fault, sampled):
    expected, extra = FAULTS[fault]
    result = run_with(extra, sampled)
    assert named(result) == expected
    real = result["phases"]["train"]["step_time_ms"] / HEALTHY_MS
    assert math.prod(each["slowdown"] for each in result["findings"]) == pytest.approx(real, rel=0.035)


@pytest.mark.parametrize("sampled", [False, True])
def test_pauses_that_ranks_share_are_no_unevenness(sampled):
    result = run_with(lambda _, n: {"optimizer": 60 * (n % 5 == 0) + 900 * (n % 50 == 3)}, sampled)
    assert result["slowdown"] == pytest.approx(1.01, abs=0.01)


def test_a_rank_that_was_slow_only_while_detail_was_common_is_said_to_have_recovered():
    (finding,) = run_with(lambda rank, n: {"forward": 50 * (rank == 1 and n < 50)})["findings"]
    assert finding["message"].startswith("Rank 1 was slow in forward in iterations 2 to 49 ")


def test_ranks_that_had_a_slow_stretch_each_are_both_named():
    result = run_with(lambda rank, n: {"forward": 50 * ((rank, n // 40) in ((1, 1), (2, 3)))})
    assert named(result) == [("slow_rank", [1]), ("slow_rank", [2])]


@pytest.mark.parametrize(
    ("is_slow", "which"),
    [(lambda n: 60 < n < 140, "iterations 61 to 139"), (lambda n: 10 <= n % 50 < 22, "48 of iterations 10 to 171")],
)
def test_the_verdict_mentions_a_shared_slowdown_that_has_passed(is_slow, which):
    result = run_with(lambda _, n: {"optimizer": 50 * is_slow(n)})
    assert not named(result)
    assert f" But {which} took 15" in result["verdict"]


@pytest.mark.parametrize(("part", "iterations"), [("data", 22), ("backward", 42)])
def test_delays_that_strike_any_rank_by_chance_blame_no_rank_and_are_no_drift(part, iterations):
    for seed in range(25):
        extra = lambda rank, n, seed=seed: {part: 120 * (uniform(seed, rank, n) < 0.1)}  # noqa: E731
        result = report(write_ddp(f"runs{seed}", 8, iterations, extra, sampled=True))
        assert not [each for each in named(result) if each[1] or each[0] == "drift"], seed


@pytest.mark.parametrize(
    ("mib", "pace"),
    [
        (lambda _, n: 4 * min(n, 175), None),
        (lambda _, n: 40 * (n // 20), "2.1 MiB"),
        (lambda _, n: n * n / 100, "3.6 MiB"),
        (lambda rank, n: n * (8 if rank == 2 else 1), "up to 8.0 MiB"),
    ],
)
def test_memory_is_said_to_grow_at_its_present_pace(mib, pace):
    allocated = lambda rank, n: round((1024 + mib(rank, n)) * 2**20)  # noqa: E731
    result = run_with(None, allocated=allocated, header=lambda rank: {"device": f"cuda:{rank}"})
    said = [each["message"].partition(" in each")[0] for each in result["findings"]]
    assert said == ([] if pace is None else [f"Memory on ranks 0-3 grows by {pace}"])


def test_the_latest_of_several_slow_stretches_is_no_drift():
    assert not named(run_with(lambda _, n: {"optimizer": 50 * (n % 50 >= 38)}, iterations=200))


@pytest.mark.parametrize(("last", "has_ended"), [(100, True), (202, False)])
def test_a_cause_that_may_have_ended_is_said_to(last, has_ended):
    (finding,) = run_with(lambda _, n: {"data": 60 * (n < last)})["findings"]
    assert any(each.startswith("It may have ended, since the last 50 ") for each in finding["evidence"]) == has_ended


@pytest.mark.parametrize("power", [1, 2])
@pytest.mark.parametrize("trend", [lambda n: 1, lambda n: 1 + n / 50, lambda n: 2 - n % 50 / 33])
def test_sequences_of_random_lengths_blame_no_rank_and_are_no_slowdown(trend, power):
    for seed, ranks in enumerate((2, 2, 2, 2, 4, 4, 8)):

        def length(rank, n, seed=seed):
            return trend(n) * heavy_tailed(seed, rank, n) ** (0.1 + 0.1 * (seed % 4))

        def extra(rank, n, length=length):
            return {part: ms * (length(rank, n) ** power - 1) for part, ms in (("forward", 30), ("backward", 60))}

        tokens = lambda rank, n, length=length: round(1000 * length(rank, n))  # noqa: E731
        result = report(write_ddp(f"runs{seed}", ranks, 100, extra, sampled=seed % 2 == 1, tokens=tokens))
        assert named(result) in ([], [("uneven_work", [])]) and " But " not in result["verdict"], seed
        even_ms = 11 + 90 * statistics.mean(length(rank, n) ** power for rank in range(ranks) for n in range(2, 100))
        real = result["phases"]["train"]["step_time_ms"] / even_ms
        assert max([1.05, *(each["slowdown"] for each in result["findings"])]) == pytest.approx(real, rel=0.03), seed


def test_a_rank_that_slows_little_by_little_in_a_long_run_is_named_alone_and_as_still_slow():
    result = run_with(lambda rank, n: {"forward": n / 25 * (0.8 + 0.4 * uniform(n)) * (rank == 1)}, iterations=2000)
    assert named(result) == [("slow_rank", [1])]
    assert result["verdict"].startswith("Rank 1 is slow in forward")


def test_collections_that_grow_longer_have_one_finding_with_their_whole_cost():
    result = run_with(lambda _, n: {"gc": 400 + n}, iterations=122)
    assert named(result) == [("spike", [])]
    real = result["phases"]["train"]["step_time_ms"] / HEALTHY_MS
    assert result["findings"][0]["slowdown"] == pytest.approx(real, rel=0.03)
