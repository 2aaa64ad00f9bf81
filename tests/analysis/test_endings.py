"""What a post-mortem may conclude from records that are cut, joined or from other containers."""

import os
import shutil
import socket
import time
from pathlib import Path

import pytest
from campaign import report
from harness import ROOT
from records import export, iterations, write_rank

import rankprof
from rankprof import schema
from rankprof.schema import COLLECTIVE, EXCEPTION, Fact, Group, Heartbeat, Incident, Issued

GROUP = Group("0", (0, 1))


def age(*paths):
    for path in paths:
        os.utime(path, (time.time() - 600,) * 2)


@pytest.mark.parametrize(
    "cut",
    [
        lambda raw: raw[: len(raw) // 2],
        lambda raw: raw[: raw.index(b"\n", len(raw) // 2) + 1],
        lambda raw: raw.replace(b'{"type":"end"', b"junk\n" * 10_001 + b'{"type":"end"'),
    ],
    ids=["in a line", "after a line", "past a limit"],
)
def test_a_record_that_is_cut_short_is_no_killed_rank(cut):
    shutil.copytree(ROOT / "tests/recorded/format-2", "run")
    path = Path("run/rank-00001.jsonl")
    path.write_bytes(cut(path.read_bytes()))
    age(path)
    result = report("run")
    assert (result["status"], [each["kind"] for each in result["findings"] if each["kind"] == "crash"]) == (
        "incomplete",
        [],
    )
    assert result["verdict"].startswith("The record of rank 1 is cut short, so how the job ended is not known.")


def test_a_lone_rank_was_killed_unless_it_left_its_mark_of_having_closed():
    path = write_rank("runs", iterations([5] * 9), status=None)
    age(path)
    assert report("runs")["status"] == "crashed"
    (path.parent / schema.CLOSED_FOLDER).mkdir()
    (path.parent / schema.CLOSED_FOLDER / "0").touch()
    assert report("runs")["status"] == "incomplete"


def beside_a_silent_rank(error, *lines):
    age(write_rank("runs", lines, rank=1, world_size=3, status=None))
    age(write_rank("runs", [Incident(10**9, EXCEPTION, f"RuntimeError: {error}")], world_size=3, status="crashed"))
    return report("runs")["findings"][0]


@pytest.mark.parametrize(
    ("error", "words"), [("Connection closed by peer", "as on SIGKILL"), ("Timed out waiting 8000ms", "or froze")]
)
def test_a_silent_rank_may_have_frozen_if_its_peers_timed_out(error, words):
    finding = beside_a_silent_rank(error, *iterations([5] * 9))
    assert finding["ranks"] == [1]
    assert words in finding["message"]


def test_a_rank_that_the_launcher_stopped_before_it_trained_is_not_blamed():
    assert beside_a_silent_rank("Connection closed by peer", Fact("starting", True))["ranks"] == []


def test_an_end_that_this_version_does_not_know_leaves_the_status_open():
    assert report(write_rank("runs", iterations([5] * 9), status="preempted"))["status"] == "incomplete"


def copy_of(statuses):
    """Of a run that ended an hour ago on another host. Copying took a second for each file."""
    lost = Incident(10**9, EXCEPTION, "RuntimeError: gloo: Connection closed by peer")
    for rank, status in enumerate(statuses):
        lines, end = ([lost], "crashed") if status == "cut off" else ([], None)
        header = {"rank": rank, "world_size": len(statuses), "wall_ns": time.time_ns() - 3600 * 10**9}
        path = write_rank("runs", [*iterations([5] * 9), *lines], status=end, **header)
        path.with_suffix(schema.SIGTERM_SUFFIX).write_text("Stack:\n" * (status == "terminated"))
        for each in (path, path.with_suffix(schema.SIGTERM_SUFFIX)):
            os.utime(each, (time.time() - len(statuses) + rank,) * 2)
    return path.parent


@pytest.mark.parametrize(
    ("statuses", "status", "blamed"),
    [
        (("cut off", "killed"), "crashed", [[1]]),
        (("terminated", "killed", "terminated"), "crashed", [[1]]),
        (("terminated", "terminated"), "stopped", []),
    ],
)
def test_a_fresh_copy_of_a_failed_run_blames_the_same_rank(statuses, status, blamed):
    result = report(copy_of(statuses))
    assert (result["status"], [each["ranks"] for each in result["findings"]]) == (status, blamed)


@pytest.mark.parametrize("lost_bytes", [0, 5])
def test_a_file_that_was_appended_to_a_record_is_named_and_left_out(lost_bytes, capsys):
    path, other = (
        write_rank(name, iterations([ms] * count), run_id=name) for name, ms, count in (("a", 5, 4), ("b", 90, 9))
    )
    path.write_bytes(path.read_bytes()[: -lost_bytes or None] + other.read_bytes())
    assert export(path) == 2
    assert "another record begins" in capsys.readouterr().err
    assert (path.parent / "step_time_summary.csv").read_text().endswith(",5.0\n")


def stalled(rank, issued, stack=(), error=None, facts=()):
    beat = Heartbeat(
        10**9, 5 * 10**9, [], "train", 9, "forward", (Issued(GROUP, COLLECTIVE, None, issued, ("all_reduce",)),), stack
    )
    lines = [*facts, *iterations([5] * 9), beat, *([Incident(10**9, EXCEPTION, error)] if error else [])]
    return write_rank("runs", lines, rank=rank, world_size=2, status="crashed" if error else "stopped")


@pytest.mark.parametrize(
    "error",
    [
        "RuntimeError: npuSynchronizeDevice: NPU function error: aclrtSynchronizeDevice, error code is 507046",
        "RuntimeError: ACL stream synchronize failed, error code:107020",
        "RuntimeError: Application timeout caused pair closure",
        "RuntimeError: [Rank 0]: Ranks 1 failed to pass monitoredBarrier in 4000 ms",
    ],
)
def test_a_rank_that_timed_out_was_waiting(error):
    stalled(1, 9)
    (finding,) = report(stalled(0, 10, error=error).parent)["findings"]
    assert (finding["kind"], finding["ranks"], finding["waiting_ranks"]) == ("hang", [1], [0])


def test_ranks_that_both_receive_first_are_both_named():
    for rank in (0, 1):
        beat = Heartbeat(10**9, 5 * 10**9, [], "train", 9, "other", (Issued(GROUP, schema.RECV, 1 - rank, 1, ()),))
        lines = [*iterations([5] * 9), beat, Incident(10**9, EXCEPTION, "RuntimeError: Timed out waiting 5000ms")]
        path = write_rank("runs", lines, rank=rank, world_size=2, status="crashed")
    assert report(path.parent)["verdict"].startswith("The job hung: ranks 0, 1 wait for each other")


@pytest.mark.parametrize(
    ("file", "function", "said"),
    [
        ("/lib/torch/autograd/graph.py", "_engine_run_backward", "Rank 0 called all_reduce for DDP's gradients"),
        ("/lib/torch/distributed/distributed_c10d.py", "_distributed_excepthook", "Rank 0 called another operation"),
        ("/job/train.py", "evaluate", "Rank 1 died with no error message"),
    ],
)
def test_a_rank_that_dies_in_a_call_of_its_own_is_told_from_one_whose_peer_is_only_late(file, function, said):
    call = schema.FirstCall(GROUP, schema.Call("all_reduce", 1, "float32", "/job/train.py:9 in log", 14))
    lines = [Fact("layout", {"replicated": True}), *iterations([5] * 9)]
    paths = [write_rank("runs", lines + [call] * rank, rank=rank, world_size=2, status=None) for rank in (0, 1)]
    paths[0].with_suffix(schema.SIGTERM_SUFFIX).write_text(f'Stack:\n  File "{file}", line 3 in {function}\n')
    age(*paths)
    assert said in report(paths[0].parent)["verdict"]


@pytest.mark.parametrize("switches", [[], [{"name": "CUDA_LAUNCH_BLOCKING=1", "stack": []}]])
def test_a_kernels_error_has_a_line_only_if_the_host_waited_for_each_kernel(switches):
    stalled(0, 10)
    error = "AcceleratorError: CUDA error: device-side assert triggered\nSearch for it."
    path = stalled(1, 9, ("/home/me/train.py:7 in step",), error, [Fact("debug_switches", switches)])
    finding = report(path.parent)["findings"][0]
    assert ("location" in finding, "CUDA_LAUNCH_BLOCKING=1" in finding["advice"]) == (bool(switches), not switches)


@pytest.mark.parametrize(
    "own", ["/home/me/train.py:7 in step", "/venv/lib/python3.11/site-packages/mine/a.py:7 in step"]
)
def test_the_advice_points_at_the_users_line(own):
    inside = [f"/venv/lib/python3.11/site-packages/torch/nn/{number}.py:1 in forward" for number in range(12)]
    library = ["/venv/lib/python3.11/site-packages/transformers/b.py:2 in forward"] * own.startswith("/home")
    stack = (own, *library, *inside, "/usr/lib/python3.11/contextlib.py:3 in inner")
    stalled(0, 10)
    (finding,) = report(stalled(1, 9, stack, "RuntimeError: shapes cannot be multiplied").parent)["findings"]
    assert finding["advice"] == f"Look at {own}."
    assert any(line.endswith(".py:7 in step") for line in finding["evidence"])


@pytest.mark.parametrize(
    ("namespace", "status"), [(schema.pid_namespace(), "crashed"), ("another", "running"), (None, "running")]
)
def test_a_process_id_says_nothing_of_a_rank_in_another_container_with_this_hostname(namespace, status):
    lines = [Fact("pid_namespace", namespace), *iterations([5] * 9)]
    write_rank("runs", lines, status=None, host=socket.gethostname(), pid=2**22 + 1, wall_ns=time.time_ns())
    assert rankprof.load("runs").status == status


def terminated_after(*stalls):
    """Each rank stalled for 90 s before SIGTERM. A stall gives fields of its heartbeat, or is None if it wrote none."""
    now = time.time()
    for rank, stall in enumerate(stalls):
        beats = [] if stall is None else [Heartbeat(91 * 10**9, 90 * 10**9, [], "train", 9, "other", **stall)]
        header = {"rank": rank, "world_size": len(stalls), "wall_ns": time.time_ns() - 92 * 10**9}
        path = write_rank("runs", [*iterations([5] * 9), *beats], status=None, **header)
        os.utime(path, (now - 90 * (stall is None),) * 2)
        note = path.with_suffix(schema.SIGTERM_SUFFIX)
        file, function = ("torch/distributed/distributed_c10d.py", "barrier") if rank == 2 else ("train.py", "step")
        note.write_text(f'Stack:\n  File "{file}", line 3 in {function}\n')
        os.utime(note, (now, now))
    return report(path.parent)["findings"]


@pytest.mark.parametrize(
    ("stalls", "blamed"),
    [
        (({}, None), [1]),
        (({"device_idle": True}, None), [0]),
        (({}, None, {"device_idle": True}), [1]),  # rank 2 waits on its host, for a peer
        ((None, None), []),
    ],
)
def test_a_hang_shows_though_ranks_could_write_nothing_until_they_were_stopped(stalls, blamed):
    assert [(each["kind"], each["ranks"]) for each in terminated_after(*stalls)] == [("hang", blamed)]
