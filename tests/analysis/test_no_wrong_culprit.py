"""Where the record cannot tell, nobody is blamed. Where it can, all that it holds is used."""

import itertools
import random
import re

import pytest
from campaign import report
from records import iterations, ring_iteration, ring_schedule, row, write_rank
from synthetic import write_ddp

from rankprof.analysis import diagnosis
from rankprof.analysis.replay import sample
from rankprof.cli import main
from rankprof.commands import long_work
from rankprof.schema import (
    FORWARD,
    GRAPH,
    PART,
    PARTS,
    WAIT,
    Detail,
    Fact,
    Frame,
    Iteration,
    Stacks,
    StackSample,
    Steal,
)

MS = 10**6


def found(result):
    return [(each["kind"], each["ranks"]) for each in result["findings"]]


def slow(by_rank, part="backward"):
    return lambda rank, _: {part: by_rank.get(rank, 0)}


@pytest.mark.parametrize("by_rank", [{2: 60}, {2: 60, 1: 15}])
def test_without_the_slow_ranks_record_neither_communication_nor_another_rank_is_blamed(by_rank):
    folder = write_ddp("runs", extra=slow(by_rank))
    (folder / "rank-00002.jsonl").unlink()
    result = report(folder)
    assert (found(result), result["slowdown"]) == ([], None)
    assert result["verdict"].startswith(
        "Cannot tell who is to blame. There is no record of rank 2, where the cause may lie. The others spend "
    )


def test_without_a_healthy_ranks_record_the_slow_one_is_named_but_no_gain_is_promised():
    folder = write_ddp("runs", extra=slow({2: 60}))
    (folder / "rank-00000.jsonl").unlink()
    assert [(each["ranks"], each["slowdown"]) for each in report(folder)["findings"]] == [([2], None)]


def two_ranks(work_ms, waiting_ms, part=FORWARD):
    for rank, work_ns in enumerate(ms * MS for ms in work_ms):
        lines, ns = [], work_ns + waiting_ms * MS
        for number in range(12):
            rows = [row(PART, None, 0, work_ns, part), row(WAIT, None, work_ns, waiting_ms * MS, "unknown")]
            lines += Iteration("train", number, 0, ns, ns), Detail("train", number, rows, stream=0)
        path = write_rank(f"runs{waiting_ms}", lines, rank=rank, world_size=2)
    return report(path.parent)


def test_no_finding_outlives_a_replay_that_is_far_off():
    assert found(two_ranks((30, 55), 0)) == [("slow_rank", [1])]
    result = two_ranks((30, 55), 45)
    assert (found(result), result["verdict"][:29]) == ([], "Cannot tell who is to blame. ")
    assert "(the replay is off by -45%)" in result["verdict"]


def test_time_inside_a_replayed_graph_blames_nobody():
    result = two_ranks((30, 55), 0, GRAPH)
    assert (found(result), "communication hides inside replayed graphs" in result["verdict"]) == ([], True)


@pytest.mark.parametrize("tokens", [None, 1000])
def test_batches_that_are_not_seen_to_differ_are_not_told_to_pack_their_sequences(tokens):
    (finding,) = report(write_ddp("runs", iterations=40, noise=0.2, tokens=lambda *_: tokens))["findings"]
    assert (
        finding["ranks"],
        "The cause is not known" in finding["message"],
        "Pack or bucket" in finding["message"],
    ) == (
        [],
        True,
        False,
    )


@pytest.mark.parametrize(("first_step", "kinds"), [(1, ["ring_imbalance"]), (1.6, ["slow_rank", "ring_imbalance"])])
def test_a_causal_rings_last_rank_is_slow_only_if_its_first_step_is_too(first_step, kinds):
    for rank in range(4):
        paces = [first_step, 1.6, 1.6, 1.6] if rank == 3 else [1] * 4
        steps = [
            (0, 10 * pace * (step <= rank), 0, 0.1 + 10 * pace * (step <= rank)) for step, pace in enumerate(paces)
        ]
        lines = [line for number in range(10) for line in ring_iteration(number, [("bwd", ring_schedule(4), steps)])]
        path = write_rank("runs", lines, rank=rank, world_size=4)
    assert sorted((kind for kind, _ in found(report(path.parent))), reverse=True) == kinds


@pytest.mark.parametrize("count", [3, 4])
def test_three_iterations_are_judged_and_their_noise_blames_no_one(count):
    assert found(report(write_ddp("runs", iterations=2 + count, extra=slow({2: 15})))) == [("slow_rank", [2])]
    for seed, ranks in itertools.product(range(12), (2, 4)):
        assert found(report(write_ddp(f"noisy{seed}-{ranks}", ranks, 2 + count, noise=0.05, seed=seed))) == []


@pytest.mark.parametrize("period", [1, 10])
def test_a_rank_that_evaluates_alone_is_named_with_the_phase(period):
    for rank in range(3):
        lines, at_ns = [], 0
        for number in range(61):
            evaluated = number % period == 0 and number > 0
            if evaluated and rank == 0:
                lines.append(Iteration("eval", number // period - 1, at_ns, 300 * MS, 300 * MS))
                at_ns += 300 * MS
            ns = (50 + (300 + number % 2) * (evaluated and rank > 0)) * MS
            lines.append(Iteration("train", number, at_ns, ns, ns))
            at_ns += ns
        path = write_rank("runs", lines, rank=rank, world_size=3)
    (finding,) = report(path.parent)["findings"]
    assert (finding["kind"], finding["ranks"], finding["cause"]) == ("spike", [0], "eval")
    assert finding["slowdown"] == pytest.approx(1 + 300 * (60 // period) / (50 * 61), rel=0.1)
    assert "while only rank 0 ran eval" in finding["message"]
    assert finding["message"].startswith(f"{60 // period} of 61 iterations paused")


def test_a_rank_that_was_slow_for_a_while_is_given_that_stretchs_cost():
    extra = lambda rank, number: {"forward": 50 * (rank == 1 and 200 <= number < 300)}  # noqa: E731
    (finding,) = report(write_ddp("runs", iterations=600, extra=extra, sampled=True))["findings"]
    assert finding["message"].startswith("Rank 1 was slow in forward in iterations 200 to 299 ")
    assert finding["slowdown"] == pytest.approx(1.5, abs=0.02)


@pytest.mark.parametrize("stretches", [[(2, 39), (40, 79), (80, 119)], [(24, 47), (48, 71), (72, 95)]])
@pytest.mark.parametrize("part", ["forward", "backward"])
def test_a_rank_is_not_called_slow_after_another_has_taken_its_place(stretches, part):
    def extra(rank, number):
        return {part: 35 * (rank < 3 and stretches[rank][0] <= number <= stretches[rank][1])}

    findings = report(write_ddp("runs", iterations=120, extra=extra, sampled=True))["findings"]
    said = {each["ranks"][0]: re.search(r"iterations? (\d+) (?:to (\d+)|on)", each["message"]) for each in findings}
    periods = {rank: (int(each[1]), int(each[2] or 119)) for rank, each in said.items()}
    if part == "forward":
        assert periods == dict(enumerate(stretches))
    else:  # ranks wait in it, so only the iterations with detail tell who is late
        assert stretches[0][0] <= periods[0][0] < periods[0][1] <= stretches[0][1]
    assert [each["slowdown"] for each in findings] == [pytest.approx(1.35, abs=0.01)] * len(findings)


@pytest.mark.parametrize(
    ("turns", "expected"),
    [
        ({1: (2, 42, 35), 2: (43, 119, 60)}, {1: "in iterations 2 to 42", 2: "from iteration 43 on"}),
        ({1: (2, 42, 35), 2: (61, 119, 35)}, {1: "in iterations 2 to 42", 2: "from iteration 61 on"}),
        ({1: (2, 42, 35), 2: (43, 119, 35)}, {1: "at least in iterations 2 to 40", 2: "at least from iteration 48 on"}),
        ({0: (37, 48, 20), 1: (49, 94, 35), 3: (2, 36, 35)}, {1: "in iterations 49 to 94", 3: "in iterations 2 to 36"}),
        ({2: (53, 58, 60), 1: (59, 99, 60)}, {1: "at least in iterations 64 to 99"}),
    ],
)
def test_a_turn_ends_between_samples_where_the_iteration_times_show_it_and_is_otherwise_a_least_extent(turns, expected):
    def extra(rank, number):
        first, last, ms = turns.get(rank, (0, 0, 0))
        return {"backward": ms * (first <= number <= last)}

    folder = write_ddp("runs", iterations=120, extra=extra, sampled=lambda number: number < 32 or number % 8 == 0)
    findings = report(folder)["findings"]
    assert {each["ranks"][0]: re.search(r"in backward (.*?) \(", each["problem"])[1] for each in findings} == expected


def test_a_rank_that_stays_slow_is_still_named_when_a_slower_one_recovers():
    extra = lambda rank, number: {"backward": 35 * (rank == 1 and number < 40) + 25 * (rank == 2)}  # noqa: E731
    folder = write_ddp("runs", iterations=120, extra=extra, sampled=lambda number: number < 32 or number % 20 == 0)
    now, earlier = report(folder)["findings"]
    assert (now["ranks"], now["iteration"], now["slowdown"]) == ([2], 40, pytest.approx(1.25, abs=0.01))
    assert earlier["message"].startswith("Ranks 1, 2 were slow in backward in iterations 2 to 39 ")


@pytest.mark.parametrize(("part", "often"), [("forward", "82 of the 118"), ("backward", "about 69% of the")])
def test_a_rank_that_recovers_and_turns_slow_again_is_said_to_be_slow_in_some_iterations(part, often):
    extra = lambda rank, number: {part: 35 * (rank == 1 and not 36 <= number < 72)}  # noqa: E731
    folder = write_ddp("runs", iterations=120, extra=extra, sampled=lambda number: number < 32 or number % 12 == 6)
    (finding,) = report(folder)["findings"]
    assert finding["message"].startswith(f"Rank 1 was slow in {part} in {often} iterations")
    assert finding["slowdown"] == pytest.approx(1 + 0.35 * 82 / 118, abs=0.01)


def test_a_slowdown_that_all_ranks_had_for_a_while_is_given_its_part():
    result = report(write_ddp("runs", iterations=200, extra=lambda _, number: {"optimizer": 70 * (80 <= number < 120)}))
    assert re.search(r"But iterations 80 to 119 took .* Most of the added time was in optimizer", result["verdict"])


def test_a_run_that_slows_on_all_ranks_is_not_called_healthy():
    result = report(write_ddp("runs", iterations=100, extra=lambda _, number: {"forward": 50 * (number >= 70)}))
    assert (found(result), result["findings"][0]["iteration"], result["findings"][0]["part"]) == (
        [("drift", [])],
        70,
        "forward",
    )
    assert result["findings"][0]["slowdown"] == pytest.approx(1 + 0.5 * 30 / 98, rel=0.01)


@pytest.mark.parametrize(("earlier_pace_ms", "since"), [(0.2, 0), (0, 60)])
def test_a_rise_that_speeds_up_is_dated_from_its_start(earlier_pace_ms, since):
    times_ms = [50 + earlier_pace_ms * number + 2 * max(0, number - 60) for number in range(100)]
    (finding,) = report(write_rank("runs", iterations(times_ms)))["findings"]
    assert (finding["kind"], finding["iteration"]) == ("drift", pytest.approx(since, abs=1))
    assert finding["slowdown"] == pytest.approx(sum(times_ms) / 5000, rel=0.03)


def test_noise_does_not_date_a_steady_rise_late():
    late = 0
    for seed in range(20):
        chance = random.Random(seed)
        times_ms = [round(35 + 1.6 * number + chance.expovariate(1 / 6)) for number in range(40)]
        (finding,) = report(write_rank(f"runs{seed}", iterations(times_ms)))["findings"]
        late += finding["iteration"] > 0
    assert late <= 1


@pytest.mark.parametrize(("stolen_ms", "kinds"), [(40, []), (5, ["drift"])])
def test_a_rise_that_the_hypervisor_causes_is_not_the_jobs(stolen_ms, kinds):
    times_ms = [60] * 30 + [100] * 10
    starts_ns = [sum(times_ms[:number]) * MS for number in range(40)]
    lines = [each._replace(at_ns=at_ns) for each, at_ns in zip(iterations(times_ms), starts_ns)]
    result = report(write_rank("runs", [*lines, *(Steal(at_ns, 100 * MS, stolen_ms * MS) for at_ns in starts_ns[30:])]))
    assert [each["kind"] for each in result["findings"]] == kinds
    assert ("slowed from 60.0 ms to 100.0 ms while the hypervisor" in result["verdict"]) == (not kinds)


@pytest.mark.parametrize(("eval_ms", "said"), [(100, "But the phase eval takes 50% of all"), (10, None)])
def test_the_verdict_on_healthy_training_names_a_phase_that_takes_much_of_the_time(eval_ms, said):
    lines = [*iterations([50] * 20), *iterations([eval_ms] * 10, phase="eval")]
    parts_of = lambda line: tuple(line.device_ns * (part == FORWARD) for part in PARTS)  # noqa: E731
    verdict = report(write_rank("runs", [each._replace(parts_ns=parts_of(each)) for each in lines]))["verdict"]
    assert said in verdict if said else "eval" not in verdict


def test_a_note_does_not_repeat_a_finding():
    result = report(write_ddp("runs", allocated=lambda rank, number: (100 + 10 * number * (rank == 1)) << 20))
    assert (found(result)[0], [each for each in result["notes"] if "grows" in each]) == (("memory_growth", [1]), [])


@pytest.mark.parametrize(
    ("stolen_ms", "late_s", "gaps", "paused", "stolen"),
    [
        ((100,) * 6, 0, (14, 13, 15), 0, 6),
        ((100, 100, 100), 0, (14, 13, 15), 3, 3),
        ((30,) * 6, 0, (14, 13, 15), 6, 0),
        ((100,) * 6, 0.4, (14, 13, 15), 6, 0),
        ((100,) * 6, 0, (14, 14, 14), 6, 0),
    ],
)
def test_pauses_in_which_the_hypervisor_took_the_cores_are_not_the_jobs(stolen_ms, late_s, gaps, paused, stolen):
    long = list(itertools.accumulate([7, *gaps, *gaps]))[:6]
    times_ms = [160 if number in long else 60 for number in range(84)]
    starts_ns = [sum(times_ms[:number]) * 10**6 for number in range(84)]
    lines = [each._replace(at_ns=at_ns) for each, at_ns in zip(iterations(times_ms), starts_ns)]
    steals = zip((starts_ns[number] for number in long), stolen_ms)
    lines += [Steal(at_ns + round((late_s - 0.1) * 1e9), 3 * 10**8, ms * 10**6) for at_ns, ms in steals]
    result = report(write_rank("runs", lines))
    assert [each["problem"].split()[0] for each in result["findings"]] == [str(paused)] * bool(paused)
    said = f"{stolen} of 84 iterations paused for about 100.0 ms while the hypervisor took cores away from the host"
    assert (said in " ".join([result["verdict"], *result["notes"]])) == bool(stolen)


@pytest.mark.parametrize(("count", "is_finding"), [(60, True), (400, True), (4000, False)])
def test_two_very_long_iterations_are_always_mentioned(count, is_finding):
    result = report(write_rank("runs", iterations([250 if number in (20, 41) else 43 for number in range(count)])))
    assert (f"2 of {count} iterations paused for about 207.0 ms" in result["verdict"], bool(result["findings"])) == (
        True,
        is_finding,
    )


@pytest.mark.parametrize(
    ("extra", "expected"),
    [
        (slow({1: 60}, "data"), [("data_loading", [1])]),
        (slow({0: 60, 1: 60, 3: 60}, "data"), [("data_loading", [0, 1, 3])]),
        (lambda _, number: {"data": 400 * (number % 10 == 0)}, [("spike", [])]),
        (lambda _, number: {"data": 40 + 150 * (number % 10 == 0)}, [("data_loading", [])]),
        (slow({1: 60}), [("slow_rank", [1])]),
    ],
)
def test_one_cause_gives_one_finding_whatever_the_order_of_the_finders(extra, expected, monkeypatch):
    folder = write_ddp("runs", iterations=42, extra=extra)
    for seed in range(3):
        monkeypatch.setattr(diagnosis, "FINDERS", random.Random(seed).sample(diagnosis.FINDERS, len(diagnosis.FINDERS)))
        assert found(report(folder)) == expected


def test_a_job_too_large_to_replay_whole_gives_the_same_findings(monkeypatch):
    folder = write_ddp("runs", 64, 9, slow({37: 30}), exchanges=5, noise=0.02)
    whole = report(folder)
    monkeypatch.setattr(sample, "_MOST_ROWS", 1000)
    monkeypatch.setattr(sample, "_ROWS_OF_SOME_RANKS", 2000)
    part = report(folder)
    assert (found(part), part["slowdown"]) == (found(whole), None) == ([("slow_rank", [37])], None)
    assert part["findings"][0]["slowdown"] == pytest.approx(whole["findings"][0]["slowdown"], rel=0.03)
    assert any(note.startswith("The job is large, so only 12 ranks were replayed") for note in part["notes"])


@pytest.mark.filterwarnings("ignore:.*fork")
def test_work_that_is_spread_over_processes_gives_the_same_report_and_the_same_damage(monkeypatch, capsys):
    path = write_ddp("runs", extra=slow({2: 30}), exchanges=30) / "rank-00001.jsonl"
    path.write_bytes(path.read_bytes().replace(b'"i":9,"dropped":0', b'"i":9,"dropped":"x"'))
    said = []
    for least_bytes in (10**9, 0):
        monkeypatch.setattr(long_work, "_WORTH_SPREADING_BYTES", least_bytes)
        said.append((main(["report", "runs", "--json"]), main(["export", "runs"]), capsys.readouterr()))
    assert (said[1], said[0][1], "is damaged at line" in said[0][2].err) == (said[0], 2, True)


def test_a_debugging_switch_on_all_ranks_comes_before_a_rank_that_it_may_have_slowed():
    switches = {"debug_switches": [{"name": "anomaly detection", "stack": []}]}
    folder = write_ddp("runs", extra=slow({2: 40}), facts=lambda rank: switches)
    assert found(report(folder)) == [("debug_mode", [0, 1, 2, 3]), ("slow_rank", [2])]


@pytest.mark.parametrize(("tokens", "kinds"), [(3000, []), (1300, ["spike"]), (1000, ["spike"])])
def test_an_iteration_that_its_larger_batch_explains_is_no_pause(tokens, kinds):
    folder = write_ddp(
        "runs",
        iterations=40,
        extra=lambda rank, number: {"backward": 200 * (number % 5 == 3)},
        tokens=lambda rank, number: tokens if number % 5 == 3 else 1000,
    )
    assert [kind for kind, _ in found(report(folder))] == kinds


def write_lone_rank(lines_of, count=60, phase="train", gap_ms=0, **header):
    lines, at_ns = [], 0
    for number in range(count):
        ms, fields = lines_of(number)
        lines.append(Iteration(phase, number, at_ns, ms * MS, ms * MS, **fields))
        at_ns += (ms + gap_ms) * MS
    return write_rank("runs", lines, **header).parent


@pytest.mark.parametrize("threads", [[], ["tokenizer"]])
def test_a_pause_that_is_a_wait_for_the_gil_names_the_busy_threads_and_no_line(threads):
    lines, at_ns = [Fact("busy_threads", threads)], 0
    for number in range(60):
        pause_ns = 100 * MS * (number % 15 == 7)
        working = StackSample((Frame("train.py", 5, "main"),), FORWARD, "python", 5 * MS, 0, 5 * MS)
        asleep = StackSample((Frame("train.py", 9, "main"),), "other", "python", 5 * MS, 5 * MS, 0)
        samples, time_ns = [working] * 10 + [asleep] * (pause_ns // asleep.ns), 50 * MS + pause_ns
        lines.append(Iteration("train", number, at_ns, time_ns, time_ns))
        lines.append(Stacks("train", number, True, samples, {FORWARD: 50 * MS, "other": pause_ns}))
        at_ns += time_ns
    (spike,) = report(write_rank("runs", lines).parent)["findings"]
    assert (spike["kind"], spike.get("location", {}).get("line")) == ("spike", None if threads else 9)
    assert ("tokenizer" in spike["advice"]) == bool(threads)


def test_a_stray_sample_does_not_make_the_work_of_autograds_thread_a_sleep():
    stack, lines = (Frame("train.py", 5, "main"),), []
    for number in range(30):
        samples = [StackSample(stack, "backward", "python", 5 * MS, 3 * MS, None)] * 10
        samples += [StackSample(stack, "other", "python", MS, MS, 0)] * (number == 20)
        lines.append(Iteration("train", number, number * 50 * MS, 50 * MS, 50 * MS))
        lines.append(Stacks("train", number, True, samples, {"backward": 50 * MS}))
    (finding,) = report(write_rank("runs", lines, device="cuda:0").parent)["findings"]
    assert (finding["kind"], finding["cause"]) == ("host_bound", "python")


def test_ranks_that_are_slow_in_different_parts_are_each_given_their_own():
    result = report(write_ddp("runs", 6, extra=lambda rank, _: {1: {"forward": 30}, 4: {"backward": 25}}.get(rank)))
    assert found(result) == [("slow_rank", [1, 4])]
    assert result["verdict"].startswith("Rank 1 is slow in forward")
    assert result["verdict"].endswith("Rank 4 is slow too, in backward.")


def test_where_most_ranks_are_slow_the_quick_one_is_pointed_out():
    folder = write_ddp("runs", 4, 40, slow({0: 40, 1: 40, 3: 40}), header=lambda rank: {"device": f"cuda:{rank}"})
    result = report(folder)
    assert (found(result), "each time" in str(result["notes"])) == ([], False)
    assert re.match(r"Cannot tell who is to blame. Rank 2 works (39|40)\.\d ms less", result["verdict"])


def test_one_rank_that_gets_slower_and_slower_is_one_finding():
    result = report(write_ddp("runs", 4, 40, lambda rank, number: {"forward": 2 * number * (rank == 1)}))
    assert found(result) == [("slow_rank", [1])]
    assert any(each.startswith("That has grown to 6") for each in result["findings"][0]["evidence"])


def test_a_burst_of_noise_does_not_hide_a_gradual_slowdown():
    folder = write_lone_rank(lambda number: (65 + number + 35 * (27 <= number < 35) + 7 * number % 9, {}))
    assert found(report(folder)) == [("drift", [])]


def test_the_cost_of_pauses_does_not_depend_on_which_iterations_have_detail():
    extra = lambda _, number: {"gc": 300 * (number % 2)}  # noqa: E731
    folder = write_ddp("runs", 2, 62, extra, noise=0, sampled=lambda number: number % 6 == 0 or number % 2 == 1)
    assert report(folder)["findings"][0]["slowdown"] == pytest.approx(2.5, rel=0.02)


@pytest.mark.parametrize("period", [2, 4, 8])
def test_workers_that_deliver_in_bursts_cost_what_all_iterations_waited(period):
    extra = lambda _, number: {"data": 40 * period * (number % period == period - 1)}  # noqa: E731
    folder = write_ddp("runs", 2, 2 + 25 * period, extra, noise=0, sampled=lambda number: number < 32)
    (finding,) = report(folder)["findings"]
    assert finding["slowdown"] == pytest.approx(1.4, rel=0.03)


@pytest.mark.parametrize(("ahead", "kind"), [(8, "data_loading"), (2, "drift")])
def test_a_loader_whose_prefetched_batches_run_out_has_not_changed(ahead, kind):
    extra = lambda _, number: {"data": 60 * (number >= 20)}  # noqa: E731
    folder = write_ddp("runs", 2, 60, extra, facts=lambda _: {"batches_ahead": ahead})
    assert found(report(folder)) == [(kind, [])]


@pytest.mark.parametrize(("pauses", "kinds"), [({(0, 9), (1, 14)}, []), ({(0, 9), (0, 14)}, ["spike"])])
def test_one_collection_on_each_rank_is_mentioned_and_is_no_finding(pauses, kinds):
    result = report(write_ddp("runs", 2, 30, lambda *place: {"gc": 300 * (place in pauses)}))
    assert [each["kind"] for each in result["findings"]] == kinds
    assert "2 of 28 iterations paused" in result["verdict"]


def test_a_loader_that_ran_out_too_late_to_cost_much_is_still_named():
    extra = lambda _, number: {"data": 30 * (number >= 40)}  # noqa: E731
    result = report(write_ddp("runs", 2, 60, extra, facts=lambda _: {"batches_ahead": 16}))
    assert found(result) == [("drift", [])]
    assert "had fetched ahead ran out" in result["findings"][0]["advice"]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("backward_ms", "expected"), [(12, [("slow_rank", [2])]), (0, [])])
def test_the_hosts_hiccups_in_one_part_do_not_hide_a_slow_device_in_another(seed, backward_ms, expected):
    chance = random.Random(seed)
    hiccups_ms = [[chance.expovariate(1 / 9) for _ in range(16)] for _ in range(4)]
    extra = lambda rank, number: {"forward": hiccups_ms[rank][number], "backward": backward_ms * (rank == 2)}  # noqa: E731
    assert found(report(write_ddp("runs", 4, 16, extra))) == expected


def test_a_few_quick_iterations_at_the_start_are_no_drift():
    assert found(report(write_lone_rank(lambda number: (60 if number < 3 else 100, {})))) == []


def test_memory_that_falls_back_is_no_leak():
    held_mib = [69, 92, 114, 137, 74, 97, 120, 143, 166, 189, 212, 235, 92, 190, 213]
    folder = write_lone_rank(lambda number: (50, {"allocated_bytes": held_mib[number] << 20}), 15, device="npu:0")
    assert found(report(folder)) == []


@pytest.mark.parametrize(
    ("more_mib", "kinds"),
    [
        (lambda number: 4 * max(0, number - 70), ["memory_growth"]),
        (lambda number: 4 * (number % 35), []),  # it is cleared after each epoch
        (lambda number: 200 * (number > 85), []),
    ],
)
def test_a_leak_may_begin_late(more_mib, kinds):
    held = lambda number: (50, {"allocated_bytes": (100 + more_mib(number)) << 20})  # noqa: E731
    findings = report(write_lone_rank(held, 100, device="cuda:0"))["findings"]
    assert [each["kind"] for each in findings] == kinds
    assert all("grows by 4.0 MiB" in each["message"] for each in findings)


def test_one_ranks_slow_workers_give_one_finding_that_names_it():
    extra = lambda rank, number: {"data": 90 * (rank == 1 and number % 3 == 0) + 3}  # noqa: E731
    result = report(write_ddp("runs", 2, 62, extra, noise=0))
    assert found(result) == [("data_loading", [1])]
    assert result["findings"][0]["slowdown"] == pytest.approx(133 / 103, rel=0.02)


def test_ranks_that_are_late_in_turn_for_no_known_reason_are_mentioned():
    chance = random.Random(0)
    more_ms = [[chance.uniform(0, 100) for _ in range(40)] for _ in range(4)]
    extra = lambda rank, number: {"backward": more_ms[rank][number]}  # noqa: E731
    result = report(write_ddp("runs", 4, 40, extra, header=lambda rank: {"device": f"cuda:{rank}"}))
    assert found(result) == [] and "a different one is late each time. That is 1" in result["verdict"]


def test_ranks_that_wait_now_and_then_for_a_slow_one_do_not_pause_the_job():
    write_rank("runs", iterations([90] * 42), rank=1, world_size=2)
    path = write_rank("runs", iterations([300 if number % 8 == 1 else 60 for number in range(42)]), world_size=2)
    assert "spike" not in dict(found(report(path.parent)))


def test_ranks_that_are_each_slower_than_the_other_are_not_blamed():
    result = report(write_ddp("runs", 2, extra=lambda rank, _: {("forward", "backward")[rank]: 20}))
    assert found(result) == [] and result["verdict"].startswith("Cannot tell who is to blame. Each rank is slower")


@pytest.mark.parametrize(("late_flops", "kinds"), [(3e9, []), (1e9, ["drift"])])
def test_more_flops_are_no_slowdown(late_flops, kinds):
    folder = write_lone_rank(lambda number: (40, {"flops": 1e9}) if number < 30 else (110, {"flops": late_flops}))
    assert [kind for kind, _ in found(report(folder))] == kinds


@pytest.mark.parametrize(
    ("more_tokens", "more_mib", "kinds"), [(20, 2, []), (0, 2, ["memory_growth"]), (20, 90, ["memory_growth"])]
)
@pytest.mark.parametrize("device", ["cpu", "cuda:0"])
def test_memory_that_follows_longer_and_longer_batches_is_no_leak(more_tokens, more_mib, kinds, device):
    def lines_of(number):
        held_bytes = (400 + more_mib * number) << 20
        return 50, {"tokens": 400 + more_tokens * number, "allocated_bytes": held_bytes}

    folder = write_lone_rank(lines_of, peak=(900 + more_mib * 60) << 20, device=device)
    assert [kind for kind, _ in found(report(folder))] == kinds


@pytest.mark.parametrize("gap_ms", [1, 60])
def test_a_healthy_inference_job_is_told_how_long_it_spends_between_calls(gap_ms):
    verdict = report(write_lone_rank(lambda _: (20, {}), phase="inference", gap_ms=gap_ms))["verdict"]
    assert ("spends 75% of its time between calls" in verdict, "between calls" in verdict) == (gap_ms == 60,) * 2


def test_the_time_between_calls_is_a_lower_bound_where_the_host_runs_ahead():
    calls = [Iteration("inference", number, number * 40 * MS, MS, 20 * MS) for number in range(60)]
    assert "spends at least 50% of its time between calls" in report(write_rank("runs", calls).parent)["verdict"]


@pytest.mark.parametrize("ranks", [2, 4])
def test_a_rank_that_is_slow_now_and_then_is_named_unless_the_ranks_take_turns(ranks):
    late = set(random.Random(0).sample(range(2, 42), 16))
    folder = write_ddp("one", ranks, 42, lambda rank, number: {"backward": 35 * (rank == 1 and number in late)})
    (finding,) = report(folder)["findings"]
    assert (finding["kind"], finding["ranks"]) == ("slow_rank", [1])
    assert finding["slowdown"] == pytest.approx(1 + 0.35 * 16 / 40, rel=0.01)
    assert "slow in backward in 16 of the 40 iterations" in finding["message"]
    extra = lambda rank, number: {"backward": 35 * (rank == number % ranks and number in late)}  # noqa: E731
    assert not any(named for _, named in found(report(write_ddp("all", ranks, 42, extra))))


def test_a_rank_that_is_given_more_samples_has_no_slow_device():
    for rank, samples in enumerate((100, 150)):
        lines, ns = [], 90 * MS
        for number in range(12):
            work_ns = samples * 6 * MS // 10
            rows = [row(PART, None, 0, work_ns, FORWARD), row(WAIT, None, work_ns, ns - work_ns, "unknown")]
            lines += Iteration("train", number, 0, ns, ns, samples=samples), Detail("train", number, rows, stream=0)
        path = write_rank("runs", lines, rank=rank, world_size=2)
    (finding,) = report(path.parent)["findings"]
    assert (finding["kind"], finding["ranks"]) == ("uneven_work", [1])
    assert finding["advice"] == "Give every rank the same number of samples."


def test_a_slowdown_keeps_its_size_where_batches_vary():
    def lines_of(number):
        tokens = 1500 if number % 5 in (1, 3) else 1000
        return (40 if number < 30 else 80) + tokens // 500, {"tokens": tokens}

    (finding,) = report(write_lone_rank(lines_of))["findings"]
    assert (finding["kind"], finding["iteration"]) == ("drift", 30)
    assert finding["slowdown"] == pytest.approx(62.4 / 42.4, rel=0.02)


@pytest.mark.parametrize(("spread", "ranks"), [(1, []), (0.05, [3])])
def test_a_rank_has_more_tokens_of_late_only_if_chance_cannot_explain_that(spread, ranks):
    def more(rank, number):
        chance = random.Random(f"{rank} {number}").random()
        if number >= 19:
            return 0.85 + 0.15 * chance if rank == 3 else 0.2 + 0.2 * chance
        return spread * chance**2

    def extra(rank, number):
        return {"forward": 30 * more(rank, number), "backward": 60 * more(rank, number)}

    folder = write_ddp("runs", 4, 24, extra=extra, tokens=lambda *place: round(1000 * (1 + more(*place))))
    assert found(report(folder))[0] == ("uneven_work", ranks)


@pytest.mark.parametrize("leak_mib", [0, 8])
def test_a_heap_that_swells_and_shrinks_on_the_cpu_is_no_leak(leak_mib):
    def allocated(rank, number):
        return (380 + 2 * number + 6 * (number % 6) + leak_mib * number) << 20

    kinds = [kind for kind, _ in found(report(write_ddp("runs", iterations=30, allocated=allocated)))]
    assert kinds == ["memory_growth"] * bool(leak_mib)
