"""Which config a sweep names. Its command here writes a record of chosen figures, with as many iterations as it may."""

import csv
import json
import sys
from pathlib import Path

import pytest
from harness import script
from outputs import printed

JOB = """
    import json, os, random, sys, time
    from rankprof.hooks.record.encoder import Encoder
    from rankprof.schema import Fact, Header, Iteration
    label = os.environ["RANKPROF_CONFIG"]
    ranks = int(sys.argv[1])
    ms, noise, samples, reserved_mib = json.load(open("figures.json"))[ranks - 1]
    with open("started", "a") as file:
        print(label, file=file)
    folder, chance = os.environ["RANKPROF_DIR"] + "/run", random.Random(label)
    count = 5 * 4 ** (open("started").read().split().count(label) - 1)
    times_ns = [round(ms * 1e6 * chance.gauss(1, noise)) for _ in range(count)]
    os.mkdir(folder)
    for rank in range(ranks):
        lines = [Header("run", rank, ranks, "host", 1, "cuda", {}, {}, time.time_ns()), Fact("config", label)]
        rest = 0, 2**20, 2**20, reserved_mib << 20
        lines += (Iteration("train", n, 0, ns, ns, *rest, samples=samples) for n, ns in enumerate(times_ns))
        with open(f"{folder}/rank-{rank:05d}.jsonl", "wb") as file:
            file.write(b"".join(map(Encoder().encode, lines)))
"""


def sweep(grid, figures, *options):
    """`figures` gives each config's ms, noise, samples on a rank and reserved MiB."""
    command = [sys.executable, str(script(JOB)), "{ranks}", "--{config}"]
    Path("figures.json").write_text(json.dumps(figures))
    Path("s.toml").write_text(f"command = {command!r}\n[grid]\n{grid}\n")
    return printed("sweep", "s.toml", "-o", "out", *options).splitlines()[-2]


def launches():
    return len(Path("started").read_text().split())


def test_the_config_that_trains_most_samples_in_a_second_wins():
    verdict = sweep("dp = [1, 2]", [(49, 0.001, 8, 1), (53, 0.001, 8, 1)])
    assert (
        verdict.startswith("Fastest: dp2-tp1-pp1-cp1-noRC, at 30"),
        verdict.endswith(" samples/s."),
        launches(),
    ) == (True, True, 2)


def test_ranks_that_share_their_samples_count_them_once():
    assert sweep("tp = [1, 2]", [(49, 0.001, 8, 1), (53, 0.001, 8, 1)]).startswith("Fastest: dp1-tp1-")


def test_with_nothing_counted_other_numbers_of_replicas_have_no_winner():
    assert sweep("dp = [1, 2]", [(49, 0.001, None, 1), (53, 0.001, None, 1)]).startswith("No winner: ")


@pytest.mark.parametrize(("ms", "verdict"), [(56, "Fastest: dp1-tp1-"), (50, "A tie: ")])
def test_close_leaders_run_on_until_they_part_or_tie_and_are_not_run_again(ms, verdict):
    figures = [(50, 0.1, 8, 1), (ms, 0.1, 8, 1)]
    assert (sweep("tp = [1, 2]", figures).startswith(verdict), 2 < launches() <= 6) == (True, True)
    before = launches()
    assert (sweep("tp = [1, 2]", figures).startswith(verdict), launches()) == (True, before)


def test_a_config_fits_only_if_its_reserved_memory_does():
    verdict = sweep("tp = [1, 2]", [(30, 0.001, 8, 70), (50, 0.001, 8, 50)], "--memory-limit", "60MiB")
    assert verdict.startswith("Fastest within 60.0 MiB: dp1-tp2-")
    rows = list(csv.DictReader(Path("out/sweep.csv").read_text().splitlines()))
    assert [(row["peak_memory_mb"], row["reserved_memory_mb"]) for row in rows] == [("1.0", "70.0"), ("1.0", "50.0")]
