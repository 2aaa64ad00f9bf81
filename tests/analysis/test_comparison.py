"""`rankprof compare`. `scripts/bench_compare.py` tries it on real jobs."""

import numpy as np
import pytest
from json_schemas import parsed
from records import iterations, ring_iteration, ring_schedule, write_rank, write_run
from synthetic import BYTES, write_ddp

from rankprof.analysis.comparing.changes import change_of
from rankprof.cli import main
from rankprof.schema import Fact, Iteration


@pytest.fixture
def compare(capsys):
    def run(*options):
        status = main(["compare", "base", "new", *options])
        said = capsys.readouterr().out
        return status, parsed("compare", said) if "--json" in options else said

    return run


@pytest.mark.parametrize("count", [3, 6, 20, 3000])
@pytest.mark.parametrize("figure", [np.median, np.mean])
def test_the_interval_holds_the_true_change_about_95_times_in_100(count, figure):
    chance, pairs = np.random.default_rng(count), 100 if count < 1000 else 20
    draws = [(chance.normal(100, 5, count), chance.normal(103, 5, count)) for _ in range(pairs)]
    changes = [change_of("", tuple(map(figure, pair)), *pair, figure) for pair in draws]
    assert np.mean([each.interval[0] <= 3 <= each.interval[1] for each in changes]) >= 0.88
    assert np.median([each.interval[1] - each.interval[0] for each in changes]) < 75 / count**0.5


def test_noisy_runs_of_one_job_pass(compare):
    outcomes = []
    for seed in range(20):
        for side, name in enumerate(("base", "new")):
            write_ddp(name, noise=0.05, seed=2 * seed + side, header=lambda _, seed=seed: {"run_id": f"run{seed}"})
        outcomes.append(compare("--json")[1]["outcome"])
    assert ("regression" in outcomes, outcomes.count("no_regression") > 10) == (False, True)


def test_a_slowdown_fails_and_is_traced_to_its_part_and_rank(compare):
    write_ddp("base")
    write_ddp("new", extra=lambda rank, _: {"backward": 10.5 * (rank == 3)}, seed=1)
    status, result = compare("--json")
    assert (status, result["outcome"], result["changes"][0]["percent"]) == (1, "regression", pytest.approx(10, abs=0.7))
    places = {each["name"]: each for each in result["places"]}
    assert list(places) == ["backward", "waiting", "rank 3's work in backward"]
    low, high = places["rank 3's work in backward"]["interval"]
    assert 10 < low < 10.5 < high < 11
    assert compare()[1].startswith("Regression in time. The median iteration time rose by ")
    assert [compare("--threshold", text)[0] for text in ("8", "12 %")] == [1, 0]


def test_stalls_that_leave_the_median_alone_are_a_regression(compare):
    write_ddp("base", iterations=100)
    write_ddp("new", iterations=100, extra=lambda _, number: {"data": 100 * (number % 5 == 0)})
    assert compare()[1].startswith("Regression in time. The mean iteration time rose by ")


def test_a_rise_in_memory_fails(compare):
    write_ddp("base")
    write_ddp("new", allocated=lambda rank, _: round(BYTES * (1.05 if rank == 1 else 1)))
    status, said = compare()
    assert (
        status,
        said.splitlines()[0].endswith("Peak memory rose by 5.0% (51.2 MiB). That is past the threshold of 3%."),
    ) == (
        1,
        True,
    )
    assert "peak memory of rank 1" in said


def test_a_change_in_one_ring_step_is_named(compare):
    for name, wait in (("base", 1), ("new", 6)):
        passes = [("fwd", ring_schedule(3), [(4, 5, 1, 6), (4, 5, wait, 5 + wait), (0, 5, 0, 5)])]
        write_rank(name, [line for number in range(8) for line in ring_iteration(number, passes)])
    assert "ring fwd step 1 wait" in [each["name"] for each in compare("--json")[1]["places"]]


@pytest.mark.parametrize(("tokens", "status"), [(2000, 0), (1500, 1)])
def test_runs_that_differ_are_said_to_and_other_batches_are_judged_by_tokens(compare, tokens, status):
    write_ddp("base", config="dp4", tokens=lambda *_: 1000, facts=lambda _: {"hardware": "A100"})
    options = {"config": "dp4|<b>[x](y)", "tokens": lambda *_: tokens, "facts": lambda _: {"hardware": "H100"}}
    write_ddp("new", extra=lambda *_: {"forward": 100}, **options)
    result = compare("--json")
    assert (result[0], [each["what"] for each in result[1]["differences"]]) == (
        status,
        ["config", "hardware", "tokens per iteration"],
    )
    page = compare("--markdown")[1]
    assert "- The runs differ in hardware: A100 against H100" in page
    assert ("<b>" in page, "[x]" in page, {line.count("|") for line in page.splitlines()}) == (False, False, {0, 6})


@pytest.mark.parametrize(
    ("new", "cause"),
    [
        ([[200] * 2], "The runs have 9 and 2 iterations"),
        ([[60, 150, 90, 140, 70, 110, 130]], "too noisy to tell whether that is past the threshold of 3%"),
    ],
)
def test_too_little_data_is_said_and_neither_passes_nor_fails(compare, new, cause):
    write_run("base", [[100] * 9])
    write_run("new", new)
    status, said = compare()
    assert (status, said.startswith("Undecided. "), cause in said) == (3, True, True)


def test_a_new_run_that_crashed_fails_and_bad_input_is_refused(compare):
    write_run("base", [[100] * 9])
    assert compare()[0] == 2
    write_rank("new", iterations([100] * 9), status="crashed")
    assert compare()[0] == 1
    with pytest.raises(SystemExit, match="2"):
        compare("--threshold", "nan")


def test_three_repeats_are_enough(compare):
    write_run("base", [[100, 108, 95]])
    write_run("new", [[300, 290, 330]])
    assert compare()[0] == 1
    write_run("new", [[100.4, 100.1, 100.3]], run_id="next")
    write_run("base", [[100.2, 100.5, 100.1]], run_id="next")
    assert compare()[0] == 0


def write_batches(name, ms, samples, tokens, real_tokens=None, peak=BYTES, model=("Net", 10)):
    """Tokens that are given as a range vary, as with dynamic padding."""
    amounts = [tokens[number * 37 % len(tokens)] if isinstance(tokens, range) else tokens for number in range(20)]
    times_ns = [round(ms * 1e6) + number * 10**4 for number in range(20)]
    lines = [
        Iteration("train", number, 0, ns, ns, tokens=amount, samples=samples, real_tokens=real_tokens)
        for number, (ns, amount) in enumerate(zip(times_ns, amounts))
    ]
    write_rank(name, [Fact("workload", dict(zip(("model", "parameters"), model))), *lines], peak=peak)


@pytest.mark.parametrize(
    ("base", "new", "status"),
    [
        pytest.param((100, 8, 4096, 1000), (90, 8, range(1200, 1400), 1020), 0, id="dynamic padding"),
        pytest.param((100, 8, 4096), (90, 8, range(1200, 1400)), 0, id="dynamic padding and no mask"),
        pytest.param((90, 8, range(1200, 1400)), (100, 8, 4096), 1, id="back to fixed padding"),
        pytest.param((100, None, 4096), (90, None, range(1200, 1400)), 3, id="dynamic padding and no samples"),
        pytest.param((100, 8, 4096, 3000), (100, 8, 4096, 2000), 0, id="other data in the same padding"),
        pytest.param((100, 8, None), (142, 16, None), 0, id="a doubled batch"),
        pytest.param((100, 8, None), (230, 16, None), 1, id="a doubled batch that is slower for each sample"),
        pytest.param((100, 8, 4096), (190, 8, 8192), 0, id="longer sequences"),
        pytest.param((100, 8, 4096, 4000), (90, 8, 2048, 2000), 1, id="half the real tokens in nearly the time"),
    ],
)
def test_speed_is_judged_by_the_work_that_was_done(compare, base, new, status):
    write_batches("base", *base)
    write_batches("new", *new)
    assert compare()[0] == status


def test_time_and_memory_have_their_own_verdicts(compare):
    write_batches("base", 100, 8, None, peak=300 << 20)
    write_batches("new", 77, 8, None, peak=313 << 20)
    status, result = compare("--json")
    assert (status, result["time"]["outcome"], result["memory"]["outcome"]) == (1, "no_regression", "regression")
    assert result["verdict"].startswith(
        "Regression in memory, but not in time. The new run is faster. "
        "The median iteration time fell by 23.0% (23.0 ms)."
    )


@pytest.mark.parametrize("model", [("Other", 10), ("Net", 20)])
def test_different_models_are_named_in_the_verdict(compare, model):
    write_batches("base", 100, 8, None)
    write_batches("new", 100, 8, None, model=model)
    assert (
        "different models: Net of 10 parameters and {} of {} parameters.".format(*model) in compare()[1].splitlines()[0]
    )


def test_a_run_that_lacks_a_rank_is_undecided(compare):
    write_ddp("base")
    (write_ddp("new") / "rank-00002.jsonl").unlink()
    assert compare()[0] == 3
