"""Causes that are written into a record with exact times are found, at their exact cost."""

import json
import random
import subprocess
import sys

import pytest
from campaign import report
from records import iterations, write_rank, write_run
from synthetic import BYTES, write_ddp

from rankprof.analysis.findings.drift import Drift, _Change
from rankprof.analysis.findings.host_bound import HostBound
from rankprof.analysis.findings.resolver import _without_overlaps
from rankprof.analysis.report import Function, Site
from rankprof.cli import main


def slow(part, ms, ranks=(2,), since=0):
    return lambda rank, number: {part: ms} if rank in ranks and number >= since else None


def first(result):
    return result["findings"][0]["kind"], result["findings"][0]["ranks"]


def text_of(folder, capsys):
    assert main(["report", str(folder)]) == 0
    return capsys.readouterr().out


@pytest.mark.parametrize("ranks", [1, 2, 3, 16])
@pytest.mark.parametrize("noise", [0, 0.01, 0.1])
def test_noise_alone_blames_no_one(ranks, noise):
    for seed in range(5):
        result = report(write_ddp(f"runs{seed}", ranks, iterations=7 + 3 * seed, noise=noise, seed=seed))
        # Work that varies by a tenth from rank to rank does slow the job, through no rank's fault.
        allowed = [[], [("uneven_work", [])]] if noise > 0.01 else [[]]
        assert [(each["kind"], each["ranks"]) for each in result["findings"]] in allowed
        assert result["verdict"].startswith("Nothing is to blame") == (not result["findings"])


@pytest.mark.parametrize("part", ["forward", "backward", "optimizer"])
@pytest.mark.parametrize("ranks", [3, 64])
def test_a_slow_rank_is_named_with_its_part_and_its_cost(part, ranks):
    result = report(write_ddp("runs", ranks, extra=slow(part, 25), noise=0))
    (finding,) = result["findings"]
    assert (finding["kind"], finding["ranks"], finding["part"]) == ("slow_rank", [2], part)
    assert finding["slowdown"] == pytest.approx(1.25, abs=0.001)
    assert result["slowdown"] == pytest.approx(125 / (100 + 25 / ranks), abs=0.001)
    assert ("Most of the extra time is in span loss." in finding["evidence"]) == (part == "forward")


@pytest.mark.parametrize("culprits", [(0,), (1, 3)])
def test_a_delay_on_one_side_of_a_collective_costs_its_whole_length(culprits):
    extra = slow("forward", 25, culprits)
    (finding,) = report(write_ddp("runs", 6, extra=extra, noise=0, exchanges=1, exchanges_after_ms=25))["findings"]
    assert (finding["ranks"], finding["slowdown"]) == (list(culprits), pytest.approx(1.25, abs=0.001))


def test_a_slow_host_is_named_as_one():
    hosts = {"header": lambda rank: {"host": f"node{rank // 4}"}}
    (finding,) = report(write_ddp("runs", 8, extra=slow("forward", 20, range(4, 8)), **hosts))["findings"]
    assert (finding["ranks"], finding["host"]) == ([4, 5, 6, 7], "node1")
    assert finding["message"].startswith("Host node1 (ranks 4-7) is slow in forward")


@pytest.mark.parametrize(("tokens", "kind"), [(1000, "slow_rank"), (1050, "slow_rank"), (1500, "uneven_work")])
def test_tokens_tell_a_slow_device_from_more_work(tokens, kind):
    extra = lambda rank, _: {"forward": 15, "backward": 30} if rank == 2 else None  # noqa: E731
    result = report(write_ddp("runs", extra=extra, tokens=lambda rank, _: tokens if rank == 2 else 1000))
    assert first(result) == (kind, [2])


def test_a_slow_device_is_found_among_uneven_batches():
    def more(rank, number):
        return random.Random(f"{rank} {number}").random()

    def extra(rank, number):
        return {"forward": 30 * more(rank, number) + 25 * (rank == 1), "backward": 60 * more(rank, number)}

    result = report(write_ddp("runs", 8, 42, extra=extra, tokens=lambda *place: round(1000 * (1 + more(*place)))))
    assert sorted((each["kind"], each["ranks"]) for each in result["findings"]) == [
        ("slow_rank", [1]),
        ("uneven_work", []),
    ]


@pytest.mark.parametrize(
    ("part", "since"), [("backward", 1000), ("forward", 1000), ("forward", 1990), ("backward", 1700)]
)
def test_a_rank_that_turns_slow_late_in_a_sampled_run_is_found(part, since):
    result = report(write_ddp("runs", iterations=2000, extra=slow(part, 40, since=since), sampled=True))
    assert first(result) == ("slow_rank", [2])
    assert result["findings"][0]["slowdown"] == pytest.approx(1.4, abs=0.02)
    assert f"is slow in {part} from iteration {since} on " in result["verdict"]


@pytest.mark.parametrize("period", [1, 5])
def test_garbage_collection_on_a_different_rank_each_time_blames_no_rank(period):
    extra = lambda rank, number: {"gc": 80} if number % period == 0 and number // period % 4 == rank else None  # noqa: E731
    (finding,) = report(write_ddp("runs", iterations=42, extra=extra, noise=0))["findings"]
    assert (finding["kind"], finding["ranks"], finding["cause"]) == ("spike", [], "gc")
    assert finding["slowdown"] == pytest.approx(1 + 0.8 / period, abs=0.005)
    assert "garbage collection" in finding["message"]


def test_spikes_are_traced_to_the_part_that_grew_and_not_to_the_waiting():
    extra = lambda rank, number: {"optimizer": 200} if number % 10 == 0 and rank == 3 else None  # noqa: E731
    (finding,) = report(write_ddp("runs", iterations=72, extra=extra))["findings"]
    assert (finding["kind"], finding["ranks"], finding["cause"]) == ("spike", [3], "optimizer")
    assert "every 10 iterations" in finding["evidence"][0]


def test_findings_come_worst_first():
    def extra(rank, number):
        return {"data": 60, "forward": 15 * (rank == 1)}

    allocated = lambda rank, number: BYTES + (rank == 0) * number * 10**7 + (rank == 3) * BYTES  # noqa: E731
    findings = report(write_ddp("runs", extra=extra, allocated=allocated))["findings"]
    assert [(each["kind"], each["ranks"]) for each in findings] == [
        ("data_loading", []),
        ("memory_growth", [0]),
        ("slow_rank", [1]),
        ("memory_imbalance", [3]),
    ]
    assert all(each["evidence"] or each["kind"] == "memory_imbalance" for each in findings)
    assert all(each["message"].endswith(f". {each['advice']}") for each in findings)


def test_a_leak_comes_before_the_slowness_of_the_same_rank():
    allocated = lambda rank, number: BYTES + (rank == 2) * number * 10**7  # noqa: E731
    findings = report(write_ddp("runs", extra=slow("forward", 30), allocated=allocated))["findings"]
    assert [(each["kind"], each["ranks"]) for each in findings] == [("memory_growth", [2]), ("slow_rank", [2])]


def test_stages_may_differ_in_memory():
    facts = lambda rank: {"layout": {"sizes": {"pp": 2}, "coordinates": {"pp": rank // 2}}}  # noqa: E731
    assert not report(write_ddp("runs", facts=facts, allocated=lambda rank, _: BYTES * (2 - rank // 2)))["findings"]


def test_clocks_that_differ_drift_and_jump_change_nothing():
    clocks = {
        "clock": lambda rank, ns: ns + ns * rank // 100 + 5 * 10**9 * (rank == 1 and ns > 10**9),
        "header": lambda rank: {"wall_ns": 10**18 + rank * 7 * 10**9},
        "facts": lambda rank: {"clock": {"id": "one", "origin_ns": rank * 3 * 10**9}},
    }
    same, apart = (
        report(write_ddp(name, extra=slow("backward", 30), **each)) for name, each in (("a", {}), ("b", clocks))
    )
    assert (first(same), same["findings"], same["phases"]) == (("slow_rank", [2]), apart["findings"], apart["phases"])


def test_nobody_is_blamed_where_communication_hides_inside_kernels():
    result = report(write_ddp("runs", extra=slow("forward", 30), facts=lambda _: {"fused_communication": ["DeepEP"]}))
    assert (result["findings"], result["verdict"].startswith("Cannot tell who is to blame. ")) == ([], True)
    assert "may be waiting, since communication hides inside the kernels of DeepEP" in result["verdict"]


@pytest.mark.parametrize("count", [1, 3, 4])
def test_with_too_few_iterations_it_says_so_and_blames_no_one(count):
    result = report(write_ddp("runs", iterations=count, extra=slow("backward", 300)))
    assert (result["findings"], result["slowdown"]) == ([], None)
    assert result["verdict"].startswith(f"Too few iterations to tell: {max(0, count - 2)} ran after warm-up")


def test_a_run_with_no_iterations_or_no_detail_says_so(capsys):
    assert text_of(write_rank("empty"), capsys).startswith("No iteration was recorded")
    assert "Only whole iterations were timed" in text_of(write_run("bare", [[5] * 9, [9] * 9]), capsys)


def test_the_report_says_which_ranks_have_what(capsys):
    for rank in range(3):
        write_rank("runs", iterations([5] * (9 - (rank == 1))), rank=rank, world_size=4)
    said = text_of("runs", capsys)
    assert "different numbers of train iterations (8 on rank 1, 9 on ranks 0, 2)" in said
    assert "no record of rank 3" in said


def test_the_report_fits_one_screen_and_names_stay_text(capsys):
    def extra(rank, number):
        return {"data": 40, "forward": 20 * (rank % 3 == 0), "gc": 90 * (number % 4 == 0 and rank == number)}

    hostile = "\x1b[2J\n</script>" * 50
    folder = write_ddp("runs", 512, 10, extra, span=hostile, config=hostile, header=lambda rank: {"host": hostile})
    lines = text_of(folder, capsys).splitlines()
    assert len(lines) <= 40
    assert max(map(len, lines)) <= 120
    assert all(line.isprintable() for line in lines)


def test_the_command_prints_json_without_torch_and_refuses_bad_input(capsys):
    folder = write_ddp("runs", extra=slow("backward", 30), tokens=lambda *_: 1000, config="dp4")
    source = "import sys; sys.modules['torch'] = None; from rankprof.cli import main; sys.exit(main())"
    result = json.loads(subprocess.check_output([sys.executable, "-c", source, "report", folder, "--json"]))
    assert (result["version"], result["status"], result["world_size"], result["config"]) == (1, "finished", 4, "dp4")
    train = result["phases"]["train"]
    assert (train["iterations"], train["iteration_ms"]["median"]) == (20, pytest.approx(130, rel=0.01))
    assert (train["parts_ms"]["forward"], train["tokens_per_s"]) == pytest.approx((30, 4000 / 0.13), rel=0.01)
    assert main(["report", "nowhere"]) == 2
    assert capsys.readouterr().err == "rankprof: error: nowhere does not exist\n"


def test_a_late_rise_takes_from_a_lasting_cause_only_what_it_has_cost_so_far():
    rise = Drift(
        [], 1.05, _Change(90, False, 50e6, 75e6, 2.5e6), 90, 10, "forward", Function(Site(None, None), 25e6), False
    )
    lasting = HostBound([], 2.1, 26e6, 52e6, "python", None, [], False, False, [], None, False, False, [], False)
    assert [each.candidate.slowdown for each in _without_overlaps(None, [lasting, rise])] == [
        1.05,
        pytest.approx(1 / (1 / 2.1 + 1 - 1 / 1.05)),
    ]


@pytest.mark.parametrize("every", [1, 4])
def test_a_very_short_run_has_a_spike_only_if_all_its_iterations_pause(every):
    found = report(write_ddp("runs", iterations=6, extra=lambda rank, number: {"gc": 80 * (number % every == 0)}))
    assert [(each["kind"], each["cause"]) for each in found["findings"]] == [("spike", "gc")] * (every == 1)


def test_ranks_that_are_slow_one_after_the_other_are_each_named_with_their_stretch():
    extra = lambda rank, number: {"forward": 30 * (rank == 1 + (number >= 20))}  # noqa: E731
    findings = report(write_ddp("runs", iterations=40, extra=extra))["findings"]
    assert [(each["kind"], each["ranks"], each["iteration"]) for each in findings] == [
        ("slow_rank", [2], 20),
        ("slow_rank", [1], 2),
    ]
    assert [each["slowdown"] for each in findings] == pytest.approx([1.3, 1.3], rel=0.02)
