"""Traces of real jobs give their published diagnoses."""

import random
import sys

import pyarrow
import pyarrow.parquet
import pytest
from campaign import report
from harness import ROOT, run
from records import SHARED, needs_shared


def imported(path, check=True):
    return run([sys.executable, ROOT / "scripts/import_trace.py", path, "runs"], check=check)


@needs_shared
@pytest.mark.parametrize(
    ("name", "kind", "ranks", "slowdown", "relabelled"),
    [("AR", "slow_rank", [0], 1.973, True), *(("ST", "slow_stage", [6, 7], 1.179, each) for each in (False, True))],
)
def test_the_published_culprit_comes_first(name, kind, ranks, slowdown, relabelled):
    table = pyarrow.parquet.read_table(SHARED / f"stragglers/trace-{name}.parquet")
    old = sorted(set(table["rank"].to_pylist()))
    new = dict(zip(old, random.Random(0).sample(old, len(old)) if relabelled else old))
    column = pyarrow.array([new[rank] for rank in table["rank"].to_pylist()])
    pyarrow.parquet.write_table(table.set_column(table.column_names.index("rank"), "rank", column), "trace.parquet")
    imported("trace.parquet")
    result = report("runs")
    assert [(each["kind"], each["ranks"]) for each in result["findings"]] == [(kind, sorted(map(new.get, ranks)))]
    assert result["findings"][0]["stage"] == (3 if name == "ST" else 0)
    assert result["slowdown"] == pytest.approx(slowdown, rel=0.03)
    assert result["replay"]["replayed_ms"] == pytest.approx(result["replay"]["measured_ms"], rel=0.02)


def interleaved_trace(lengths):
    """Two replicas of two stages, each with two chunks. Sends do not block, and the ends' are recorded but not made."""
    rows = []
    for step, replica in ((step, replica) for step in range(12) for replica in range(2)):
        at, counts = 0.01, {}

        def add(stage, optype, start, length, chunk=-1, step=step, replica=replica, counts=counts):
            sequence = counts[stage, optype] = counts.get((stage, optype), -1) + 1
            rows.append((2 * stage + replica, replica, stage, step, optype, start, length, sequence, chunk))

        free = [at, at]
        for direction, chunks, cost in (("forward", range(4), 1), ("backward", range(3, -1, -1), 2)):
            for chunk in chunks:
                stage, length, first = chunk % 2, cost * lengths(step, replica), chunk == chunks[0]
                add(stage, f"{direction}-recv", free[stage], 0 if first else at - free[stage])
                add(stage, f"{direction}-compute", at, length, chunk)
                add(stage, f"{direction}-send", at + length, 0.001 * (chunk != chunks[-1]))
                at = free[stage] = at + length + 0.001 * (chunk != chunks[-1])
        over = 0.018 + 12 * max(lengths(step, each) for each in range(2))
        for stage in range(2):
            add(stage, "params-all-gather", 0, 0.01)
            add(stage, "optimizer-clip-main-grad", free[stage], over - free[stage])
            add(stage, "optimizer", over, 0.01)
    names = "rank", "dp_rank", "stage", "step", "optype", "start_ts", "duration", "seq_id", "gmc"
    pyarrow.parquet.write_table(pyarrow.table(dict(zip(names, map(list, zip(*rows))))), "trace.parquet")


def test_uneven_sequences_are_found_without_token_counts_in_an_interleaved_pipeline():
    def lengths(step, replica):
        return 0.1 + 0.1 * random.Random(f"{step} {replica}").random()

    interleaved_trace(lengths)
    imported("trace.parquet")
    result = report("runs")
    assert [(each["kind"], each["ranks"]) for each in result["findings"]] == [("uneven_work", [])]
    pairs = [(lengths(step, 0), lengths(step, 1)) for step in range(12)]
    assert result["slowdown"] == pytest.approx(sum(map(max, pairs)) / (sum(map(sum, pairs)) / 2), rel=0.01)
    assert result["replay"]["replayed_ms"] == pytest.approx(result["replay"]["measured_ms"], rel=0.005)


def test_a_bad_trace_gets_an_error_that_names_the_cause(tmp_path):
    pyarrow.parquet.write_table(pyarrow.table({"rank": [0]}), "narrow.parquet")
    (tmp_path / "text.parquet").write_text("rank,step")
    for name, cause in (
        ("narrow", "the column dp_rank"),
        ("text", "cannot be read as Parquet"),
        ("no", "does not exist"),
    ):
        job = imported(f"{name}.parquet", check=False)
        assert (job.status, cause in job.stderr, job.stderr.count("\n")) == (2, True, 1)
    assert not (tmp_path / "runs").exists()
