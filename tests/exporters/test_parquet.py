import re
from pathlib import Path

import pytest
from campaign import report
from harness import ROOT
from records import export
from synthetic import write_ddp

import rankprof
from rankprof.analysis.api_tables import TABLES

duckdb = pytest.importorskip("duckdb")


def test_duckdb_reads_every_table_as_the_api_gives_it():
    recorded = ROOT / "tests/recorded/format-1"
    assert export(recorded, "--parquet", "-o", "out") == 0
    run = rankprof.load(recorded)
    for name in TABLES:
        table = duckdb.sql(f"from 'out/{name}.parquet'")
        assert table.columns == ["run_id", "config", *run.table(name)]
        assert table.fetchall() == [(run.id, run.config, *row) for row in zip(*run.table(name).values())] != []


def test_the_query_in_the_docs_gives_the_reports_figures():
    def facts(rank):
        return {"captures": [{"request": 0, "phase": "train", "first": 9, "last": 9, "tool": "any", "done": True}]}

    folders = [
        write_ddp(
            name,
            extra=lambda rank, number: {"backward": rank * number},
            config=name,
            facts=facts,
            header=lambda _, name=name: {"run_id": name},
            noise=0.1,
        )
        for name in ("=a", "b")
    ]
    assert export(*folders, "--parquet", "-o", ".") == 0
    (query,) = re.findall(r"```sql\n(.*?)```", (ROOT / "docs/tables.md").read_text(), re.DOTALL)
    expected = []
    for folder in folders:
        train = report(folder)["phases"]["train"]
        figures = train["iterations"], train["iteration_ms"]["median"], train["parts_ms"]["backward"]
        expected.append((folder.name, "train", *(pytest.approx(each, abs=1e-3) for each in figures)))
    assert duckdb.sql(query).fetchall() == expected
    assert duckdb.sql("select typeof(any_value(comm_ms)) from 'ring_steps.parquet'").fetchall() == [("DOUBLE",)]
    assert len(list(Path().glob("*.parquet"))) == len(TABLES)
