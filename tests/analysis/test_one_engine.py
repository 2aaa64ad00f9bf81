"""Every figure that two outputs share is equal in both, and parts sum to the figure above them."""

import json
import random
import re
import statistics

import pytest
from harness import SLOW, exported, rows
from outputs import as_json, page_of, printed, step_times
from records import iterations, ring_iteration, ring_schedule, write_rank
from synthetic import BYTES, write_ddp

import rankprof
from rankprof.analysis import diagnosis
from rankprof.analysis.replay import sample
from rankprof.schema import GATED, PARTS, UNFINISHED, WARMUP, Iteration


def same(value, digits):
    """Equal, but for the rounding of an output with so many decimals."""
    return pytest.approx(value, abs=0.51 * 10**-digits + 1e-4)


def waiting_run(chance):
    def extra(rank, number):
        own = random.Random(f"{seed} {rank} {number}")
        return {own.choice(["data", "forward", "backward"]): own.expovariate(0.1) + 40 * (rank == 1 and number > 30)}

    seed, ranks, count = chance.random(), chance.randint(1, 5), chance.choice([5, 20, 300])
    options = {
        "tokens": lambda rank, number: 100 + rank + number % 7,
        "allocated": lambda rank, _: BYTES + rank * 10**6,
    }
    return write_ddp("runs", ranks, count, extra, sampled=True, config=f"dp{ranks}", **options)


def free_run(chance):
    """Ranks that never wait and have their own counts. Now and then an iteration is unfinished or has no parts."""
    ranks, gated = chance.randint(1, 4), chance.choice([0, GATED])
    for rank in range(ranks):
        lines = []
        for number in range(chance.randint(12, 16)):
            parts_ns = tuple(1000 * chance.randint(1, 9000) for _ in PARTS)
            ns, flags = (
                sum(parts_ns) + chance.randint(0, 10**7),
                WARMUP * (number < 2) | UNFINISHED * (chance.random() < 0.05),
            )
            parts_ns = parts_ns if chance.random() < 0.9 else None
            lines.append(Iteration("train", number, 0, ns, ns, flags | gated, 1, 1, 1, parts_ns, chance.randint(1, 99)))
        path = write_rank(
            "runs", lines, rank=rank, world_size=ranks, config=f"dp{ranks}", peak=chance.randint(1, 10**11)
        )
    return path.parent


@pytest.mark.parametrize("write", [waiting_run, free_run])
@pytest.mark.parametrize("seed", range(40 if SLOW else 4))
def test_on_random_runs_all_outputs_agree(write, seed):
    folder = write(random.Random(seed))
    printed("export", folder)
    files, report, text, (page, data) = (
        exported("runs"),
        as_json("report", folder),
        printed("report", folder),
        page_of(folder),
    )
    train, changes = (
        report["phases"]["train"],
        {each["name"]: each["new"] for each in as_json("compare", folder, folder)["changes"]},
    )

    step_ms = float(files["step_time_summary.csv"].rpartition(",")[2])
    assert [train["step_time_ms"], *step_times(text), *step_times(page)] == [same(step_ms, 4), *[same(step_ms, 2)] * 2]
    assert sum(train["parts_ms"].values()) == pytest.approx(step_ms, abs=1e-3)
    shown = {name: float(ms) for name, ms in re.findall(r"^    (\w[\w ]*?) +(-?[\d.]+) +-?\d+%", text, re.MULTILINE)}
    assert sum(shown.values()) == pytest.approx(step_ms, abs=0.06)
    assert shown["forward"] == same(train["parts_ms"]["forward"], 2)
    assert f"forward {shown['forward']:.2f} " in page

    (timings,) = (each for name, each in files.items() if name.startswith("timings"))
    each_ms = [float(ms) for ms in re.findall(r"iter_\d+\t(.*)", timings)]
    assert len(each_ms) == train["iterations"] == data["iterations"]
    assert data["points"]["time"]["most"] == [same(ms, 3) for ms in each_ms]
    for name, ms in (*re.findall(r"  (mean|min|max)\t(.*)", timings), ("median", statistics.median(each_ms))):
        assert train["iteration_ms"][name] == same(float(ms), 4)
    for name in ("median", "mean"):
        assert changes[f"{name} iteration"] == same(train["iteration_ms"][name], 4)
        assert f"{name} {changes[f'{name} iteration']:.2f}, " in " ".join(text.split())

    loaded = rankprof.load(folder)
    assert (
        train["tokens_per_s"]
        == loaded.throughput["train"]["tokens_per_s"]
        == pytest.approx(changes["tokens per second"])
    )
    assert f"{train['tokens_per_s']:,.0f} tokens/s" in text and f"{train['tokens_per_s']:,.0f} tokens/s" in page
    peaks_mib = [float(line.rpartition(",")[2]) for line in files["peak_memory.csv"].split()[1:]]
    assert [size / 2**20 for size in report["peak_bytes"].values()] == peaks_mib
    assert (data["peaks"], loaded.table("ranks")["peak_bytes"]) == (
        [same(mib, 2) for mib in peaks_mib],
        list(report["peak_bytes"].values()),
    )

    if write is waiting_run:
        time_ms, work_ms, waiting_ms = data["whole"].values()
        assert [work + waiting for work, waiting in zip(work_ms, waiting_ms)] == [same(ms, 2) for ms in time_ms]
        assert [sum(each) for each in zip(*data["parts"].values())] == [same(ms, 2) for ms in time_ms]
        assert (max(time_ms), statistics.mean(waiting_ms)) == (same(step_ms, 3), same(train["waiting_ms"], 3))


def test_waiting_is_the_mean_of_the_tables_where_all_iterations_have_detail():
    folder = write_ddp("runs", extra=lambda rank, number: {"backward": rank * number})
    waiting_ms = [row["waiting_ms"] for row in rows(rankprof.load(folder), "iterations", warmup=False)]
    assert as_json("report", folder)["phases"]["train"]["waiting_ms"] == same(statistics.mean(waiting_ms), 4)


@pytest.mark.parametrize("seed", range(3))
def test_the_page_and_the_report_have_the_exported_ring_times_of_every_schedule_phase_and_rank(seed, monkeypatch):
    monkeypatch.setattr(sample, "_MOST_ITERATIONS", 6)
    chance = random.Random(seed)

    def one_pass(steps):
        return "fwd", ring_schedule(steps), [[chance.uniform(1, 9) for _ in range(3)] + [30] for _ in range(steps)]

    for rank in range(2):
        lines = [ring_iteration(n, [one_pass(4), one_pass(2)])[: 1 + (n < 9 or n % 7 == 0)] for n in range(100)]
        lines += [ring_iteration(n, [one_pass(3)], phase="eval") for n in range(3)]
        write_rank("runs", [line for each in lines for line in each], rank=rank, world_size=3)
    folder = write_rank("runs", iterations([5] * 4, "serve"), rank=2, world_size=3).parent
    printed("export", folder)
    (page, data), files = page_of(folder), exported("runs")
    assert [ring["about"] for ring in data["rings"]] == [
        "ring passes in train",
        "ring passes in train, schedule 2",
        "ring passes in eval, schedule 3",
    ]
    steps = as_json("report", folder)["ring_steps"]
    for ring, suffix in zip(data["rings"], ("", "_2", "_3")):
        seconds = json.loads(files[f"ring_attention_profile{suffix}.json"])
        for name, each in ring["ms"].items():
            expected = [
                [1e3 * seconds[f"rank_{rank}_fwd_{name}_time_step_{step:03d}(second)"] for step in range(len(each))]
                for rank in (0, 1)
            ]
            assert each == [[pytest.approx(ms, abs=0.006) for ms in own] for own in zip(*expected)]
            assert suffix or [step[f"{name}_ms"] for step in steps] == [
                same(sum(pair) / 2, 2) for pair in zip(*expected)
            ]
    assert (data["ranks"], data["whole"]["time"][2], data["peaks"][2]) == ([0, 1, 2], None, 1)
    assert "Rank 2 ran no train iteration" in page and "serve 5.00 " in page


def test_top_gives_the_main_phases_counter_beside_its_times():
    folder = write_rank("runs", [*iterations([10] * 20), *iterations([3] * 500, "eval")]).parent
    shown = printed("top", folder, "--once")
    assert (re.search(r"^ +0 +elsewhere +(\d+) +([\d.]+)", shown, re.MULTILINE).groups(), step_times(shown)) == (
        ("19", "10.0"),
        [10],
    )


def test_a_rings_median_is_left_out_where_only_some_ranks_detail_is_read(monkeypatch):
    for rank in range(32):
        passes = [("fwd", ring_schedule(2), [(1, 1, 1 + 8 * (rank % 4 == 0), 10)] * 2)]
        write_rank(
            "runs", [line for number in range(3) for line in ring_iteration(number, passes)], rank=rank, world_size=32
        )
    assert [step["wait_ms"] for step in as_json("report", "runs")["ring_steps"]] == [1, 1]
    monkeypatch.setattr(diagnosis, "_MOST_LINES", 10)
    monkeypatch.setattr(diagnosis, "_SOME_BYTES", 10)
    assert [step["wait_ms"] for step in as_json("report", "runs")["ring_steps"]] == [None, None]
    assert "longest wait" not in printed("report", "runs")
    monkeypatch.setattr(diagnosis, "_MOST_FOR_CHARTS", 10)
    assert page_of("runs")[1]["rings"][0]["ranks"] == list(range(32))
