import collections
from pathlib import Path

import pytest
from records import write_run
from synthetic import write_ddp
from trace_format import Trace

from rankprof.cli import main

HOSTILE = '"</script>\n\\ 名前'


@pytest.fixture
def folder():
    def header(rank):
        return {"host": f"node{rank}", "wall_ns": 10**18 + (-1) ** rank * rank * 7 * 10**9}

    def clock(rank, ns):
        return ns + (-1) ** rank * ns // 20_000

    options = {"sampled": True, "header": header, "clock": clock, "span": HOSTILE}
    return write_ddp("runs", 4, 200, lambda rank, _: {"backward": 30 * (rank == 2)}, **options)


def test_ranks_stay_aligned_when_their_hosts_clocks_differ_by_seconds_and_drift(folder, capsys):
    trace, ends, starts = Trace(folder), collections.defaultdict(list), collections.defaultdict(list)
    for event in trace.slices:
        if event["name"] == "all_reduce":
            ends[event["args"]["sequence"]].append(event["ts"] + event["dur"])
        elif event["cat"] == "iteration":
            starts[event["name"]].append(event["ts"])
    assert (len(starts), {len(each) for each in (*ends.values(), *starts.values())}) == (200, {4})
    assert max(max(each) - min(each) for each in (*ends.values(), *starts.values())) < 600
    assert HOSTILE in {event["name"] for event in trace.slices}
    assert {event["args"]["name"] for event in trace.events if event["name"] == "thread_name"} == {
        *("compute", "spans and modules", "waiting", "transfers")
    }
    assert {event["args"]["allocated"] for event in trace.events if event["ph"] == "C"} == {1024}
    assert "clocks" not in capsys.readouterr().err


def test_ranks_and_iterations_can_be_chosen(folder):
    trace = Trace(folder, "--ranks", "1, 3", "--iterations", "4-5,9")
    assert {(event["pid"] - 1, event["name"]) for event in trace.slices if event["cat"] == "iteration"} == {
        (rank, f"train {number}") for rank in (1, 3) for number in (4, 5, 9)
    }


def test_ranks_that_nothing_ties_together_are_named(capsys):
    Trace(write_run("runs", [[5] * 3] * 2))
    assert "rank 1: placed by their hosts' clocks" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--ranks", "4"], "there is no rank 4"),
        (["--iterations", "900"], "no record of those iterations"),
        (["-o", "runs"], "cannot write runs: Is a directory"),
        (["-o", "runs/rankprof-latest/rank-00000.jsonl"], "never overwritten"),
    ],
)
def test_bad_input_names_its_cause_and_writes_nothing(folder, options, cause, capsys):
    assert main(["timeline", "runs", *options]) == 2
    assert cause in capsys.readouterr().err
    assert [path.name for path in Path().iterdir()] == ["runs"]
