"""The summaries and reports of real jobs on gloo agree, and name the right cause."""

import re

import pytest
from campaign import report
from harness import ON_CPU, csv_values, timing, torchrun
from outputs import printed, step_times

from rankprof.cli import main

JOB = """
    import sys, time, planted, rankprof, torch
    planted.start()
    rank = torch.distributed.get_rank()

    def train(name, forward_ms, count, evaluates=False):
        block = planted.Block(forward_ms, 10)
        model = torch.nn.parallel.DistributedDataParallel(block)
        optimizer = torch.optim.SGD(block.parameters(), lr=0.01)
        with rankprof.profile(name):
            for number in range(count):
                model(torch.ones(4, 16)).sum().backward()
                optimizer.step()
                if evaluates and rank == 0 and number % 10 == 9:
                    with torch.no_grad():
                        for _ in range(12):
                            block.eval()(torch.ones(4, 16))
                    block.train()
        torch.distributed.barrier()

    train("slow", 20 + 40 * rank, 14)
    train("evaluating", 20, 35, evaluates=True)
    for name, ms in (("base", 40), ("new", 120)):
        with rankprof.profile(name):
            rankprof.benchmark(lambda: time.sleep((ms if rank else 40) / 1e3), warmup=1)
    planted.finish()
"""


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return torchrun(2, JOB, env=ON_CPU, folder=tmp_path_factory.mktemp("verdicts"))


@timing
def test_the_summary_names_only_the_slow_rank_and_has_the_reports_figures(job):
    summary, text = job.stderr.partition("for the verdict")[0], printed("report", job.folder / "slow")
    assert set(re.findall(r"Rank (\d) (?:worked|waited)", summary)) == {"1"}
    assert (
        step_times(summary)
        == step_times(text)
        == [pytest.approx(*csv_values(job.folder / "slow", "step_time_summary.csv"), abs=0.006)]
    )
    assert re.search(r"forward ([\d.]+),", summary)[1] == re.search(r"forward +([\d.]+) ", text)[1]


@timing
def test_rank_0_is_named_for_evaluating_alone(job):
    finding = report(job.folder / "evaluating")["findings"][0]
    assert (finding["kind"], finding["ranks"], finding["cause"]) == ("spike", [0], "eval")
    assert finding["evidence"][0].endswith("The pauses come every 10 iterations.")


@timing
def test_a_benchmarks_three_repeats_are_judged(job):
    assert main(["compare", str(job.folder / "base"), str(job.folder / "new")]) == 1
    assert [(each["kind"], each["ranks"]) for each in report(job.folder / "new")["findings"]] == [("slow_rank", [1])]
