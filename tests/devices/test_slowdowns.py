"""Slowdowns that all ranks share come first in the report, with their line and their gain."""

import json
import re

import campaign
import pytest
from harness import (
    JOBS,
    KIND,
    SIMULATED,
    SLOW,
    needs_accelerator,
    needs_simulator,
    run,
    slow,
    slow_but_on_cuda,
    timing,
)
from outputs import printed

from rankprof.analysis.figures import host_time
from rankprof.cli import main
from rankprof.local_job import torchrun

pytestmark = slow_but_on_cuda

# The rest run only with the slow tests.
QUICK = "host_bound", "reads_back", "own_loader", "loads_onto_device_0", "one_host_falls_behind"
QUICK += ("transfers_hide_the_hosts",)
FAULTS = [
    fault for fault, (_, on_cpu) in campaign.SLOWDOWNS.items() if (on_cpu or KIND != "cpu") and (SLOW or fault in QUICK)
]
WITHOUT_GAIN = "debugging_left_on", "keeps_tensors", "crowded_allocator", "loads_onto_device_0"
# These say whether samples may miss their kernels.
KERNELS = {"launches_short_kernels": True, "launches_kernels_in_place": True, "launches_long_kernels": False}
STRAY_MIB = 66 if KIND == "npu" else 64  # torch-npu pads a block
ITERATIONS = {"tidies_up": 10, "rollout": 10, "epoch_start": 30, "rare_pause": 30, "drift": 30}
# A busy host delays two runs by different amounts, and that counts for less in a longer iteration.
TIME_SCALES = {
    "one_host_falls_behind": 2,
    "host_bound": 3,
    "reads_back": 3,
    "hidden_work": 3,
    "own_loader": 3,
    "closure": 3,
    "launches_long_kernels": 2,
}


def case_of(fault, cured=False):
    name = f"{fault} cured" if cured else fault
    iterations, tries = ITERATIONS.get(fault, 20), 5 if SLOW else 2
    case = {"name": name, "fault": fault, "cured": cured, "rank": 1, "iterations": iterations, "tries": tries}
    return {**case, "time_scale": TIME_SCALES.get(fault, 1)}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    cases = [case_of(fault, cured) for fault in FAULTS for cured in (False, True)]
    cases += map(case_of, ("hidden_work", "closure", "computes_outside_the_model"))
    cases += [{**case_of(each), "iterations": 30} for each in KERNELS if KIND != "cpu"]
    return run(campaign.command(cases), tmp_path_factory.mktemp("slow"))


def report(job, name):
    if name in campaign.SLOWDOWNS and name not in FAULTS:
        pytest.skip("slow, or needs an accelerator")
    return campaign.report(job.folder / name)


@pytest.mark.parametrize("fault", FAULTS)
@timing
def test_the_first_finding_is_the_planted_fault_at_its_line(job, fault):
    assert campaign.first_finding(report(job, fault), case_of(fault)) == campaign.expected(case_of(fault))


@pytest.mark.parametrize("fault", FAULTS)
@timing
def test_without_the_fault_there_is_no_finding_of_its_kind(job, fault):
    assert campaign.SLOWDOWNS[fault][0] not in campaign.kinds_found(report(job, f"{fault} cured"))


@pytest.mark.parametrize("fault", [each for each in FAULTS if each not in WITHOUT_GAIN])
@timing
def test_the_predicted_gain_is_that_of_removing_the_fault(job, fault):
    times_ms = job.facts[0]
    real = times_ms[fault] / times_ms[f"{fault} cured"]
    predicted = report(job, fault)["findings"][0]["slowdown"]
    if fault == "no_sync_missing" and KIND == "cpu":
        least = int(re.search(r"costs at least (\d+)", report(job, fault)["verdict"])[1]) / 100
        assert predicted is None and least < 1.2 * (1 - 1 / real)
        return
    if fault == "tidies_up":  # so little is left that the cold caches after each collection weigh much in the ratio
        predicted, real = 1 - 1 / predicted, 1 - 1 / real
    assert predicted == pytest.approx(real, rel=0.2 if KIND == "cpu" else 0.1)


@pytest.mark.parametrize(
    "fault",
    ["workers_fetch_ahead", *(pytest.param(f"{by}_fetches_ahead", marks=slow) for by in ("a_thread", "an_executor"))],
)
@timing
def test_a_rank_that_waits_for_a_prefetch_is_named_only_if_its_peers_loader_is_quicker(fault):
    cases = [{"name": name, "fault": fault, "size": size} for name, size in (("alike", 1), ("slower", 0))]
    folder = run([*torchrun(2), str(JOBS / "slowdowns.py"), json.dumps(cases)]).folder
    for name, ranks in (("alike", []), ("slower", [1])):
        found = campaign.report(folder / name)["findings"]
        assert (found[0]["kind"], found[0]["ranks"]) == ("data_loading", ranks)
        assert ranks or not any(each["ranks"] for each in found)


@needs_accelerator
@slow
@timing
def test_faults_that_look_like_others_get_one_finding_and_their_own_line():
    of_the_host = "gathers_objects", "pauses_at_its_slow_line", "ends_its_loop_slowly", "holds_the_gil"
    of_the_host += ("searches_a_list", "warms_up_apart", "waits_for_a_lock")
    named_like_reads = "builds_a_mask", "masks_with_numpy"  # they work for long enough to drift with a noisy host
    others = "reads_its_loss", "restarts_its_loader", "shares_the_gil", "all_share_the_gil", "reads_in_a_builtin"
    others += (
        "reads_in_a_format",
        "reads_a_subclass",
        "reads_once_in_a_busy_model",
        "checks_each_gradient",
        "reads_first_and_in_each_layer",
    )
    faults = "host_bound", *of_the_host, *named_like_reads, *others
    cases = [{**case_of(fault), "iterations": 30} for fault in faults]
    folder = run(campaign.command(cases)).folder
    for fault in of_the_host:
        (found,) = (each for each in campaign.report(folder / fault)["findings"] if each.get("cause") != "gc")
        assert (found["kind"], found["location"]["line"]) == ("host_bound", campaign.culprit(fault)[1])
        assert "larger batches" not in found["advice"]
    for fault in named_like_reads:
        found = campaign.report(folder / fault)["findings"][0]
        assert (found["kind"], found["location"]["line"]) == ("host_bound", campaign.culprit(fault)[1])
    evidence = campaign.report(folder / "reads_its_loss")["findings"][0]["evidence"]
    assert re.search(r"also waits .* in close\. Without that, it could run ahead", "\n".join(evidence))
    found = campaign.report(folder / "restarts_its_loader")["findings"][0]
    assert found["location"]["line"] == campaign.culprit("restarts_its_loader")[1]
    assert "starts anew in every iteration" in found["message"]
    found = campaign.report(folder / "shares_the_gil")["findings"][0]
    assert (found["kind"], found["ranks"], found.get("location")) == ("slow_rank", [1], None)
    assert found["advice"].endswith("to another process: tokenizer.")
    found = campaign.report(folder / "all_share_the_gil")["findings"][0]
    assert (found["kind"], found.get("location")) == ("host_bound", None)
    assert found["advice"].endswith("to another process: tokenizer.")
    assert campaign.report(folder / "holds_the_gil")["findings"][0]["cause"] == "python"
    assert campaign.report(folder / "waits_for_a_lock")["findings"][0]["cause"] == "lock"
    for fault in ("reads_in_a_builtin", "reads_in_a_format"):
        found = campaign.report(folder / fault)["findings"][0]
        assert (found["location"]["line"], found["count"]) == (campaign.culprit(fault)[1], 12)
    found = campaign.report(folder / "reads_once_in_a_busy_model")["findings"]
    assert found[0]["kind"] == "host_bound"
    assert all(each["slowdown"] < 1.15 for each in found[1:])
    for fault, count in (("checks_each_gradient", 150), ("reads_first_and_in_each_layer", 12)):
        found = campaign.report(folder / fault)["findings"][0]
        assert (found["kind"], found["count"]) == ("device_sync", count)
        assert found["location"]["line"] == campaign.culprit(fault)[1]
    found = campaign.report(folder / "reads_a_subclass")["findings"][0]
    assert (found["location"]["line"], found.get("count")) == (campaign.culprit("reads_a_subclass")[1], None)


@needs_simulator
@slow
@timing
def test_a_host_that_blocks_on_a_full_launch_queue_is_not_taken_to_be_working():
    cases = [case_of(fault) for fault in ("one_host_falls_behind", "one_of_two_busy_hosts_is_slower")]
    folder = run(campaign.command(cases), env={"DEVSIM_LAUNCH_QUEUE": 24}).folder
    for case in cases:
        assert campaign.first_finding(campaign.report(folder / case["name"]), case) == campaign.expected(case)


@needs_simulator
@slow
@pytest.mark.parametrize(
    ("fault", "depth"),
    [
        *(("slow_device_under_quick_hosts", depth) for depth in (20, 50, 100)),
        ("slow_device_hides_hosts_that_never_wait", 20),
    ],
)
@timing
def test_a_full_launch_queue_does_not_change_the_gain(fault, depth):
    cases = [case_of(fault, cured) for cured in (False, True)]
    job = run(campaign.command(cases), env={"DEVSIM_LAUNCH_QUEUE": depth})
    slow_ms, cured_ms = (job.facts[0][case["name"]] for case in cases)
    predicted = campaign.report(job.folder / cases[0]["name"])["findings"][0]["slowdown"]
    assert predicted == pytest.approx(slow_ms / cured_ms, rel=0.1)


@needs_simulator
@slow
@pytest.mark.parametrize("depth", [20, 0])
@timing
def test_a_gain_is_an_upper_bound_if_a_full_queue_hides_the_hosts_pace(depth):
    cases = [case_of("slow_device_hides_hosts_that_launch", cured) for cured in (False, True)]
    job = run([*torchrun(2), str(JOBS / "slowdowns.py"), json.dumps(cases)], env={"DEVSIM_LAUNCH_QUEUE": depth})
    slow_ms, cured_ms = (job.facts[0][case["name"]] for case in cases)
    found = campaign.report(job.folder / cases[0]["name"])["findings"][0]
    assert (found["kind"], found["ranks"]) == ("slow_rank", [1])
    is_bound = found.get("is_upper_bound", False)
    assert is_bound == ("costs up to" in found["cost"]) and is_bound <= bool(depth)
    assert 0.9 < found["slowdown"] / (slow_ms / cured_ms) < (2 if is_bound else 1.1)


@needs_accelerator
@timing
def test_a_synchronisation_with_no_transfer_in_flight_is_no_waiting(job):
    assert report(job, "times_its_layers")["phases"]["train"]["account_by_part_ms"]["forward"]["waiting"] < 0.5


@needs_accelerator
@timing
def test_idle_time_is_an_upper_bound_if_short_kernels_could_fill_it(job):
    for name, is_bound in KERNELS.items():
        found = report(job, name)
        train, finding = found["phases"]["train"], found["findings"][0]
        error = (train["account_ms"]["computing"] - 40 * TIME_SCALES.get(name, 1)) / train["step_time_ms"]
        assert (finding["kind"], train["idle_is_upper_bound"], "up to" in finding["cost"]) == (
            "host_bound",
            is_bound,
            is_bound,
        )
        assert error < 0.05 if is_bound else abs(error) < 0.05


@needs_accelerator
@timing
def test_a_host_that_is_only_a_little_behind_between_reductions_is_not_blamed(monkeypatch):
    cases = [case_of("busy_hosts_between_reductions", cured) for cured in (False, True)]
    cases += [case_of("one_busy_host_also_logs")]
    job = run(campaign.command(cases))
    shared_ms, cured_ms, logging_ms = (job.facts[0][case["name"]] for case in cases)
    (shared,) = campaign.report(job.folder / cases[0]["name"])["findings"]
    assert (shared["kind"], shared["location"]["line"]) == ("host_bound", campaign.culprit("reduces_in_each_layer")[1])
    assert shared["slowdown"] == pytest.approx(shared_ms / cured_ms, rel=0.1)
    for most_ranks in (2, 1):  # of a large job, only some hosts are read
        monkeypatch.setattr(host_time, "_MOST_RANKS", most_ranks)
        findings = campaign.report(job.folder / cases[2]["name"])["findings"]
        (slow_rank,) = (each for each in findings if each["kind"] != "host_bound")
        assert (slow_rank["ranks"], slow_rank["location"]["line"]) == ([1], campaign.culprit(cases[2]["fault"])[1])
        assert slow_rank["slowdown"] == pytest.approx(logging_ms / shared_ms, rel=0.1)


@needs_simulator
@pytest.mark.parametrize(
    ("fault", "ranks"),
    [
        ("a_pair_launches_slowly", [2, 3]),
        pytest.param("a_pair_logs_and_never_waits", [2, 3], marks=slow),
        pytest.param("a_slow_device_hides_four_busy_hosts", [3], marks=slow),
    ],
)
@timing
def test_among_four_busy_hosts_all_the_slow_ranks_are_named_with_their_gain(fault, ranks):
    cases = [case_of(fault, cured) for cured in (False, True)]
    job = run([*torchrun(4), str(JOBS / "slowdowns.py"), json.dumps(cases)])
    slow_ms, cured_ms = (job.facts[0][case["name"]] for case in cases)
    first, *rest = campaign.report(job.folder / fault)["findings"]
    assert (first["kind"], first["ranks"]) == ("slow_rank", ranks)
    assert first["slowdown"] == pytest.approx(slow_ms / cured_ms, rel=0.1)
    assert not rest or fault == "a_pair_launches_slowly"  # whose other hosts are busy too


@pytest.mark.parametrize("name", ["hidden_work", "closure"])
@timing
def test_a_healthy_job_has_no_finding_and_its_verdict_says_what_bounds_it(job, name):
    found = report(job, name)
    assert found["findings"] == []
    assert int(re.search(r"The (device|model) computes (\d+)% of the time", found["verdict"])[2]) >= 85


@pytest.mark.parametrize(
    ("name", "computing_ms", "waiting_ms"),
    [
        ("host_bound", 27, 0),
        pytest.param("reads_back", 42, 0, marks=slow),
        ("own_loader", 30, 0),
        ("hidden_work", 60, 0),
        ("no_sync_missing", 25.6, 17),  # each of four reductions is copied out of its bucket
    ],
)
@needs_accelerator
@timing
def test_the_account_sums_to_the_iteration_and_has_the_planted_shares(job, name, computing_ms, waiting_ms):
    phase = report(job, name)["phases"]["train"]
    account, time_ms = phase["account_ms"], phase["step_time_ms"] - phase["parts_ms"].get("gap_to_slowest", 0)
    assert sum(account.values()) == pytest.approx(time_ms, abs=0.001)
    assert sum(phase["idle_by_cause_ms"].values()) == pytest.approx(account["idle"], abs=0.001)
    computing_ms *= TIME_SCALES.get(name, 1)
    planted_ms = {"computing": computing_ms, "waiting": waiting_ms, "idle": time_ms - computing_ms - waiting_ms}
    assert account == pytest.approx(planted_ms, abs=0.05 * time_ms)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        *(("host_bound", "python"), ("reads_back", "read"), ("recompiles", "compilation"), ("own_loader", "data")),
        *(("tidies_up", "gc"), ("slow_logger", "io"), ("waits_for_lock", "lock")),
    ],
)
@needs_accelerator
@timing
def test_idle_time_has_its_cause(job, name, cause):
    causes_ms = report(job, name)["phases"]["train"]["idle_by_cause_ms"]
    assert causes_ms[cause] > 0.6 * sum(causes_ms.values())


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("reads_back", "waits for the device 12 times per iteration"),
        ("recompiles", r"in <lambda> was recompiled 9 times in 18 iterations. This guard failed: .*size"),
        ("no_sync_missing", "reduced 4 times for each optimizer step, where once would do.*no_sync"),
        ("epoch_start", "at the start of each epoch.*persistent_workers"),
        ("tidies_up", "The job itself asks for it.*Remove that call"),
        ("drift", r"since iteration 0, by (0\.9|1\.0)\d ms each\. Most of the rise is in code outside the model"),
        ("turns_slow", r"at iteration (9|10|11)\. Most of the rise is in backward"),
        ("hot_expert", r"In Sequential.1, they get 1,800 tokens per iteration, against 600 on its peers"),
        ("rollout", r"\(45 tokens against 15 on a typical rank\)\. Generation takes [78]\d% of the time"),
        ("loads_onto_device_0", f"Rank 1 holds {STRAY_MIB}.0 MiB on the device of rank 0"),
    ],
)
@timing
def test_a_finding_says_how_much_and_what_to_do(job, name, words):
    assert re.search(words, report(job, name)["verdict"])


@pytest.mark.parametrize(
    "name", ["epoch_start", "hot_expert", "drift", "tidies_up", "recompiles", "slow_logger", "rollout"]
)
@timing
def test_one_cause_gives_one_finding(job, name):
    assert len(report(job, name)["findings"]) == 1


def test_each_ranks_tokens_are_given_by_layer(job):
    layer = {"layer": "Sequential.1", "sent": {"0": 1200, "1": 1200}, "received": {"0": 600, "1": 1800}}
    assert report(job, "hot_expert")["experts"] == [layer]


@timing
def test_the_functions_that_fill_the_part_other_are_listed(job):
    first = report(job, "own_loader")["phases"]["train"]["functions"][0]
    assert (first["location"]["function"], first["ms"]) == ("get_batch", pytest.approx(90, rel=0.1))


@needs_accelerator
@timing
def test_the_devices_work_in_the_part_other_is_placed_between_the_parts(job):
    name = "computes_outside_the_model"
    first, second, *_ = report(job, name)["phases"]["train"]["other_gaps"]
    assert first == {"after": "optimizer", "before": "data", "ms": pytest.approx(12, abs=1.5)}
    assert second == {"after": "forward", "before": "backward", "ms": pytest.approx(8, abs=1)}
    said = " ".join(printed("report", job.folder / name).split())
    assert "ms after forward and before backward" in said and "Meanwhile" not in said
    assert report(job, "hidden_work")["phases"]["train"]["other_gaps"] is None


@timing
def test_the_flame_graph_has_each_ranks_stacks_and_they_sum_to_an_iteration(job, tmp_path):
    assert main(["report", str(job.folder / "own_loader"), "--flamegraph", str(tmp_path / "stacks.json")]) == 0
    drawn = json.loads((tmp_path / "stacks.json").read_text())
    frames, profile = drawn["shared"]["frames"], drawn["profiles"][0]
    assert len(drawn["profiles"]) == campaign.SHARED_RANKS * (1 if KIND == "cpu" else 2)
    assert sum(profile["weights"]) == pytest.approx(job.facts[0]["own_loader"], rel=0.05)
    stacks = ([frames[at]["name"] for at in stack] for stack in profile["samples"])
    loading_ms = (
        ms for names, ms in zip(stacks, profile["weights"]) if names[-3:] == ["run", "own_loader", "get_batch"]
    )
    assert sum(loading_ms) == pytest.approx(90, rel=0.1)
    assert not any("rankprof/hooks" in frame["file"] for frame in frames)


@needs_accelerator
@slow
@timing
@pytest.mark.parametrize(
    ("fault", "kind"), [("prepares_unevenly", "host_bound"), ("reduces_now_and_then", "exposed_communication")]
)
def test_a_delay_that_varies_has_one_finding_with_its_whole_cost(fault, kind):
    if kind == "exposed_communication" and not SIMULATED:
        pytest.skip("a real link is too fast")
    cases = [{**case_of(fault, cured), "iterations": 120} for cured in (False, True)]
    job = run([*torchrun(2), JOBS / "slowdowns.py", json.dumps(cases)])
    (found,) = campaign.report(job.folder / fault)["findings"]
    assert (found["kind"], found["location"]["line"]) == (kind, campaign.culprit(fault)[1])
    assert found["slowdown"] == pytest.approx(job.facts[0][fault] / job.facts[0][f"{fault} cured"], rel=0.1)


@needs_accelerator
@slow
@timing
def test_no_rank_is_blamed_for_what_chance_gives_it():
    faults = "router_varies", "logs_in_turns", "batches_vary_in_size"
    cases = [{"name": fault, "fault": fault, "iterations": 40} for fault in faults]
    cases.append({"name": "cured", "fault": "logs_in_turns", "cured": True})
    job = run([*torchrun(3), JOBS / "slowdowns.py", json.dumps(cases)])
    routing, logging, batching = (campaign.report(job.folder / fault)["findings"] for fault in faults)
    assert [(each["kind"], each["ranks"]) for each in routing] == [("expert_imbalance", [])]
    assert not any(each["kind"] == "memory_imbalance" for each in batching)
    assert all(each["ranks"] in ([], [0, 1, 2]) for each in logging)
    assert logging[0]["location"]["line"] == campaign.culprit("logs_in_turns")[1]
    lost_share = 1 - job.facts[0]["cured"] / job.facts[0]["logs_in_turns"]
    assert sum(1 - 1 / each["slowdown"] for each in logging) == pytest.approx(lost_share, abs=0.07)


@needs_accelerator
@slow
@timing
def test_a_line_that_blocks_each_rank_for_a_stretch_costs_what_all_the_stretches_do():
    case = {"name": "turns", "fault": "writes_in_turns", "iterations": 240}
    job = run([*torchrun(3), JOBS / "slowdowns.py", json.dumps([case, {**case, "name": "cured", "cured": True}])])
    (shared,) = (each for each in campaign.report(job.folder / "turns")["findings"] if each["kind"] == "host_bound")
    assert shared["slowdown"] == pytest.approx(job.facts[0]["turns"] / job.facts[0]["cured"], rel=0.1)


@needs_accelerator
@slow
@timing
def test_a_router_whose_load_changes_is_named_alone_and_its_tokens_are_the_whole_runs():
    surplus = {
        "router_learns": 0.6 * 38 / 118,
        "router_collapses": 0.6 * 30 / 118,
        "router_overloads_now_and_then": 0.18,
    }
    cases = [{**case_of(fault), "iterations": 120} for fault in surplus]
    folder = run([*torchrun(2), JOBS / "slowdowns.py", json.dumps(cases)]).folder
    for fault, first in zip(surplus, (2, 90, None)):
        result = campaign.report(folder / fault)
        assert [(each["kind"], each["ranks"], each.get("iteration")) for each in result["findings"]] == [
            ("expert_imbalance", [1], first)
        ]
        assert result["experts"][0]["received"]["1"] == pytest.approx(1200 * (1 + surplus[fault]), rel=0.05)


@needs_accelerator
@slow
@timing
def test_a_slow_line_keeps_its_own_line_and_gain_beside_costlier_pauses():
    cases = [{**case_of("busy_and_pauses", cured), "iterations": 42} for cured in (False, True)]
    job = run([*torchrun(2), JOBS / "slowdowns.py", json.dumps(cases)])
    pauses, found = campaign.report(job.folder / "busy_and_pauses")["findings"]
    assert (pauses["kind"], found["location"]["line"]) == ("spike", campaign.culprit("busy_and_pauses")[1])
    real = job.facts[0]["busy_and_pauses"] / job.facts[0]["busy_and_pauses cured"]
    assert found["slowdown"] == pytest.approx(real, rel=0.05)


@needs_simulator
@slow
@timing
def test_a_job_that_turns_slow_in_its_transfers_is_told_so():
    cases = [{**case_of("reduces_more_later"), "iterations": 75}]
    job = run([*torchrun(2), JOBS / "slowdowns.py", json.dumps(cases)])
    (found,) = campaign.report(job.folder / "reduces_more_later")["findings"]
    assert (found["kind"], found["iteration"]) == ("drift", 61)
    assert "All ranks wait longer for communication" in found["message"]


@needs_simulator
@slow
@timing
def test_many_small_collectives_are_counted_and_outweigh_one_that_is_larger():
    fault = "reduces_each_gradient"
    job = run([*torchrun(2), JOBS / "slowdowns.py", json.dumps([case_of(fault)])], env={"DEVSIM_LINK_LATENCY_US": 800})
    found = campaign.report(job.folder / fault)["findings"][0]
    assert (found["kind"], found["location"]["line"]) == ("exposed_communication", campaign.culprit(fault)[1])
    assert "issues 30 collectives" in found["evidence"][-1] and found["advice"].startswith("Combine")


def findings_and_slowdown(fault, ranks=2):
    """Those about time, in 60 iterations. Peaks differ by chance, as `harness.same_peak` explains."""
    cases = [{**case_of(fault, cured), "iterations": 60, "time_scale": 2, "tries": 2} for cured in (False, True)]
    job = run([*torchrun(ranks), JOBS / "slowdowns.py", json.dumps(cases)])
    findings = [each for each in campaign.report(job.folder / fault)["findings"] if each["kind"] != "memory_imbalance"]
    return findings, job.facts[0][fault] / job.facts[0][f"{fault} cured"]


@pytest.mark.parametrize(
    ("fault", "kind"),
    [("reads_now_and_then", "spike"), ("reads_ever_more", "drift"), ("reads_on_one_rank", "slow_rank")],
)
@needs_simulator
@slow
@timing
def test_an_added_read_is_named_once_and_not_the_line_at_which_the_device_then_idles(fault, kind):
    (found,), real = findings_and_slowdown(fault)
    assert (found["kind"], found["location"]["line"]) == (kind, campaign.culprit("reads_at_times")[1])
    assert found["slowdown"] == pytest.approx(real, rel=0.1)


@pytest.mark.parametrize(
    ("fault", "ranks", "kind", "first", "count"),
    [
        ("reads_later", 1, "device_sync", 30, 30),
        ("reads_for_a_while", 2, "device_sync", 15, 25),
        ("no_sync_missing_later", 2, "extra_communication", 30, 30),
    ],
)
@needs_simulator
@slow
@timing
def test_reads_or_reductions_of_one_stretch_are_one_finding_with_their_cost_there(fault, ranks, kind, first, count):
    (found,), real = findings_and_slowdown(fault, ranks)
    assert (found["kind"], found["iteration"]) == (kind, pytest.approx(first, abs=1))
    assert found["slowdown"] == pytest.approx(1 + (real - 1) * 58 / count, rel=0.1)


@pytest.mark.parametrize(
    ("fault", "advice"), [("meets_in_each_layer", "Remove that call"), ("copies_in_each_layer", "non_blocking=True")]
)
@needs_simulator
@slow
@timing
def test_a_barrier_or_a_copy_that_stops_the_host_is_named_and_not_called_a_read(fault, advice):
    (found,), real = findings_and_slowdown(fault)
    assert (found["kind"], found["location"]["line"]) == ("device_sync", campaign.culprit(fault)[1])
    assert advice in found["message"] and "to read a value" not in found["message"]
    assert found["slowdown"] == pytest.approx(real, rel=0.1)


@needs_simulator
@slow
@timing
def test_a_line_that_takes_longer_is_named_though_the_device_idles_at_the_next():
    fault = "sleeps_behind_its_work_on_one_rank"
    (found,), _ = findings_and_slowdown(fault)
    assert (found["ranks"], found["location"]["line"]) == ([1], campaign.culprit(fault)[1])
