"""What a report says of idle time that its samples cannot vouch for."""

import pytest
from campaign import report
from records import write_rank

from rankprof.cli import main
from rankprof.schema import FORWARD, IO, PARTS, PYTHON, READ, Fact, Frame, Iteration, Stacks, StackSample, Steal

MS = 1_000_000
TOP = Frame("/job/train.py", 9, "main")


def write(idle_stacks, iterations=12, facts=()):
    """Iterations of 100 ms are all forward, and have ten samples. The device is idle at the given stacks."""
    samples = [StackSample(stack, FORWARD, PYTHON, 10 * MS, 10 * MS, 10 * MS) for stack in idle_stacks]
    samples += [StackSample((TOP,), FORWARD, PYTHON, 10 * MS, 0, 10 * MS)] * (10 - len(samples))
    lines, parts_ns = list(facts), tuple(100 * MS * (part == FORWARD) for part in PARTS)
    for number in range(iterations):
        lines.append(Iteration("train", number, number * 100 * MS, 100 * MS, 100 * MS, 0, 1, 1, 1, parts_ns))
        lines.append(Stacks("train", number, True, samples, {FORWARD: 100 * MS}))
    return write_rank("runs", lines).parent


def in_layer(caller_line, line):
    return TOP, Frame("/job/model.py", caller_line, "forward"), Frame("/job/model.py", line, "forward")


@pytest.mark.parametrize(
    ("counts", "is_bound"),
    [({FORWARD: 40}, False), ({FORWARD: 60}, True), ({FORWARD: 4, "backward": 5000}, False), (None, True)],
)
def test_idle_time_is_an_upper_bound_if_that_parts_kernels_could_fill_a_twentieth(counts, is_bound, capsys):
    folder = write([in_layer(80, 40)] * 6, facts=[Fact("allocations", {"train": counts})])
    found = report(folder)
    (finding,) = found["findings"]
    assert (found["phases"]["train"]["idle_is_upper_bound"], "is_upper_bound" in finding) == (is_bound, is_bound)
    assert finding["cost"].startswith(f"This costs {'up to ' * is_bound}60% of the time")
    assert main(["report", str(folder)]) == 0
    assert f"The device is idle for {'up to ' * is_bound}60.0 ms per iteration: " in capsys.readouterr().out


@pytest.mark.parametrize("idle", [2, 9])
def test_a_device_that_is_idle_in_most_of_a_few_samples_does_not_pass_for_healthy(idle):
    found = report(write([in_layer(80, 40)] * idle, iterations=3))
    assert found["findings"] == []
    assert ("The device was idle in 27 of 30 stack samples" in found["verdict"]) == (idle == 9)


@pytest.mark.parametrize("is_spread", [False, True])
def test_the_forwards_of_one_file_are_not_taken_for_one_slow_function(is_spread):
    stacks = [in_layer(80 + at * is_spread, 40 + at) for at in range(6)]
    (finding,) = report(write(stacks))["findings"]
    assert (finding["kind"], finding["advice"].startswith("Use larger batches")) == ("host_bound", is_spread)


def test_reads_that_only_one_ranks_samples_show_explain_the_same_idle_time_on_its_peer():
    stack, parts_ns = in_layer(80, 40), tuple(100 * MS * (part == FORWARD) for part in PARTS)
    for rank in range(2):
        lines = []
        for number in range(12):
            samples = [StackSample(stack, FORWARD, READ, 10 * MS, 10 * MS, 10 * MS)] * 4
            samples += [StackSample(stack, FORWARD, READ, 10 * MS, 0, 10 * MS)] * (rank == 1 and number == 2)
            samples += [StackSample((TOP,), FORWARD, PYTHON, 10 * MS, 0, 10 * MS)] * (10 - len(samples))
            lines.append(Iteration("train", number, number * 100 * MS, 100 * MS, 100 * MS, 0, 1, 1, 1, parts_ns))
            lines.append(Stacks("train", number, True, samples, {FORWARD: 100 * MS}))
        path = write_rank("runs", lines, rank=rank, world_size=2)
    (finding,) = report(path.parent)["findings"]
    assert (finding["kind"], finding["location"]["line"]) == ("device_sync", 40)
    assert finding["slowdown"] == pytest.approx(100 / 60, rel=0.02)


def write_reading_ranks(causes, running_share=1, **header):
    """At the line of its cause, each rank's device is busy for 10 of each 100 ms, and then idle for 40."""
    parts_ns = tuple(100 * MS * (part == FORWARD) for part in PARTS)
    for rank, cause in enumerate(causes):
        stack = in_layer(80, 40 if cause == READ else 41)
        samples = [StackSample(stack, FORWARD, cause, 10 * MS, 0, 10 * MS)]
        samples += [StackSample(stack, FORWARD, cause, 10 * MS, 10 * MS, round(running_share * 10 * MS))] * 4
        samples += [StackSample((TOP,), FORWARD, PYTHON, 10 * MS, 0, 10 * MS)] * 5
        lines = []
        for number in range(12):
            lines.append(Iteration("train", number, number * 100 * MS, 100 * MS, 100 * MS, 0, 1, 1, 1, parts_ns))
            lines.append(Stacks("train", number, True, samples, {FORWARD: 100 * MS}))
        path = write_rank("runs", lines, rank=rank, world_size=len(causes), **header)
    return path.parent


def test_idle_time_that_ranks_lose_alike_is_found_though_their_causes_differ():
    (finding,) = report(write_reading_ranks([READ, IO]))["findings"]
    assert (finding["kind"], finding["slowdown"]) == ("host_bound", pytest.approx(100 / 60, rel=0.02))


@pytest.mark.parametrize(
    ("running_share", "found"), [(0.2, ("device_sync", None)), (0.01, ("host_bound", "launching"))]
)
def test_many_small_reads_on_ascend_are_no_backlog_of_launches(running_share, found):
    (finding,) = report(write_reading_ranks([READ, READ], running_share, device="npu:0"))["findings"]
    assert (finding["kind"], finding.get("cause")) == found


@pytest.mark.parametrize(("at_the_growing_line", "line"), [(0, 41), (10, 40)])
def test_idle_time_that_a_drift_leaves_is_put_at_the_line_that_holds_it(at_the_growing_line, line):
    """From iteration 20 on, line 40 takes 60 ms longer. Line 41 always takes 40 ms."""
    lines, at_ns = [], 0
    for number in range(40):
        counts = {40: at_the_growing_line + 6 * (number >= 20), 41: 4}
        stacks = [in_layer(80, at) for at, count in counts.items() for _ in range(count)]
        samples = [StackSample(stack, FORWARD, PYTHON, 10 * MS, 10 * MS, 10 * MS) for stack in stacks]
        samples += [StackSample((TOP,), FORWARD, PYTHON, 10 * MS, 0, 10 * MS)] * 3
        ns = 10 * MS * len(samples)
        parts_ns = tuple(ns * (part == FORWARD) for part in PARTS)
        lines.append(Iteration("train", number, at_ns, ns, ns, 0, 1, 1, 1, parts_ns))
        lines.append(Stacks("train", number, True, samples, {FORWARD: ns}))
        at_ns += ns
    found = {each["kind"]: each["location"]["line"] for each in report(write_rank("runs", lines).parent)["findings"]}
    assert found == {"drift": 40, "host_bound": line}


def test_pauses_that_a_hypervisor_made_do_not_lower_a_gain():
    """Without them, the device is idle for 40 of each 100 ms."""
    lines, at_ns = [], 0
    for number in range(30):
        stolen_ns = 100 * MS * (number in (4, 7, 13, 21, 25))
        samples = [StackSample(in_layer(80, 40), FORWARD, PYTHON, 10 * MS, 10 * MS, 10 * MS)] * 4
        samples += [StackSample((TOP,), FORWARD, PYTHON, 10 * MS, 0, 10 * MS)] * 6
        if stolen_ns:
            samples.append(StackSample((TOP,), FORWARD, PYTHON, stolen_ns, stolen_ns, 0))
            lines.append(Steal(at_ns, 200 * MS, stolen_ns))
        ns = 100 * MS + stolen_ns
        parts_ns = tuple(ns * (part == FORWARD) for part in PARTS)
        lines.append(Iteration("train", number, at_ns, ns, ns, 0, 1, 1, 1, parts_ns))
        lines.append(Stacks("train", number, True, samples, {FORWARD: ns}))
        at_ns += ns
    (finding,) = report(write_rank("runs", lines).parent)["findings"]
    assert (finding["location"]["line"], finding["slowdown"]) == (40, pytest.approx(100 / 60, rel=0.001))
