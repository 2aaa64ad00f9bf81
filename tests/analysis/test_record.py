"""Whatever the writer writes, the reader reads; and bad input gives a result or a clear error."""

import json
import os
import random
import time
from pathlib import Path

import pytest
from campaign import report
from hypothesis import given
from hypothesis import strategies as st
from records import export, iterations, ring_iteration, ring_schedule, write_rank

import rankprof
from rankprof import schema
from rankprof.analysis.readers.record import Record
from rankprof.hooks.record.encoder import MAX_NAMES, OTHER_NAMES, Encoder
from rankprof.schema import Detail, End, Fact, Group, Header, Heartbeat, Incident, Issued, Iteration, Row, StepPlan

sizes = st.integers(0, 2**53)
maybe = st.none() | sizes
whole_us = st.integers(0, 2**40).map(lambda us: us * 1000)
names = st.text(max_size=12)
texts = st.lists(names, max_size=2).map(tuple)
groups = st.builds(Group, names, st.lists(sizes, max_size=3).map(tuple))
calls = st.builds(schema.Call, names, maybe, st.none() | names, st.none() | names, sizes, maybe)
issued = st.builds(Issued, groups, names, maybe, sizes, texts, st.lists(st.none() | calls, max_size=2).map(tuple))
operations = st.lists(issued, max_size=2).map(tuple)
frames = st.builds(schema.Frame, names, sizes, names)
samples = st.builds(
    schema.StackSample,
    st.lists(frames, max_size=3).map(tuple),
    *(names, st.sampled_from(schema.CAUSES), st.just(2**40 * 1000), st.none() | whole_us, st.none() | whole_us),
    whole_us,
)
plans = st.builds(
    StepPlan,
    st.lists(st.tuples(names, sizes), max_size=2).map(tuple),
    st.lists(st.tuples(st.integers(-9, 9), sizes), max_size=2).map(tuple),
    st.lists(st.tuples(st.lists(names, max_size=2).map(tuple), sizes), max_size=2).map(tuple),
)


@st.composite
def row_lists(draw):
    rows = []
    for position, kind in enumerate(draw(st.lists(st.sampled_from(schema.KINDS), max_size=6))):
        earlier = st.sampled_from([None, *range(position)])
        row = Row(kind, *draw(st.tuples(names, earlier, maybe, sizes, maybe, maybe, maybe)))
        if kind == schema.WAIT:
            row = row._replace(transfer=draw(earlier))
        elif kind == schema.FORWARD:
            row = row._replace(size_bytes=draw(st.none() | st.integers(-(2**40), 2**40)))
        elif kind == schema.TRANSFER:
            row = Row(*row[:8], position, *draw(st.tuples(st.none() | groups, maybe, maybe, maybe, st.none() | names)))
            row = row._replace(
                splits=draw(st.none() | st.builds(schema.Splits, sizes, sizes, st.none() | st.just("moe"))),
                site=draw(st.none() | st.just("train.py:12 in step")),
            )
        elif kind == schema.RING:
            row = row._replace(schedule=tuple(draw(st.lists(plans, max_size=2))), recomputed=draw(st.booleans()))
            row = row._replace(method=draw(names))
        rows.append(row)
    return rows


summaries = st.builds(
    Iteration,
    *(st.sampled_from(["train", "eval"]), sizes, whole_us, sizes, maybe, st.integers(0, 15), maybe, maybe, maybe),
    st.none() | st.tuples(*[whole_us] * len(schema.PARTS)),
    *(maybe, st.sampled_from([None, 0.5, 1e-7, 3e14, 1.234567e20]), maybe, maybe, maybe),
    *(st.sampled_from([None, 0.5, 4e14]), maybe, maybe, maybe),
)
HEADER = Header("run", 0, 1, "host", 1, "cpu", {}, {}, 0)


def read_back(*written):
    Path("record").write_bytes(b"".join(map(Encoder().encode, [HEADER, *written])))
    record = Record(Path("record"), HEADER)
    assert record.damage is None
    return record


@given(summaries, row_lists(), sizes, maybe)
def test_an_iteration_and_its_detail_read_back_as_they_were_written(iteration, rows, dropped, stream):
    detail = Detail(iteration.phase, iteration.number, rows, dropped, stream)
    assert list(read_back(iteration, detail).details()) == [(iteration, detail)]


@given(
    st.builds(Fact, names, st.none() | names | st.dictionaries(names, st.lists(sizes, max_size=2), max_size=2)),
    st.builds(
        Heartbeat,
        sizes,
        sizes,
        texts.map(list),
        st.none() | names,
        maybe,
        names,
        operations,
        texts,
        maybe,
        st.booleans(),
    ),
    st.builds(Incident, sizes, names, st.text("ab \n", max_size=9)),
    st.builds(End, sizes, names, maybe),
)
def test_the_other_lines_read_back_as_they_were_written(fact, heartbeat, incident, end):
    record = read_back(fact, heartbeat, incident, end)
    assert record.fact(fact.key, object) == fact.value
    assert (record.heartbeat, record.incidents, record.end) == (heartbeat, [incident], end)


@given(
    st.builds(
        schema.Stacks,
        names,
        sizes,
        st.booleans(),
        st.lists(samples, max_size=4),
        st.dictionaries(names, whole_us, max_size=2),
    )
)
def test_stack_samples_read_back_as_they_were_written(stacks):
    stacks = stacks._replace(samples=stacks.samples * 2)  # stacks that are the same share their frames
    assert list(read_back(stacks).stacks(stacks.phase, [stacks.number])) == [stacks]


@given(st.lists(summaries, max_size=6, unique_by=lambda each: each.number), st.randoms())
def test_a_file_that_is_read_as_it_grows_gives_its_iterations_in_order(written, chance):
    written.sort(key=lambda each: each.number)
    whole, path = b"".join(map(Encoder().encode, [HEADER, *written])), Path("growing")
    path.write_bytes(whole[: whole.index(b"\n") + 1])
    record = Record(path, HEADER)
    for length in (*sorted(chance.randint(path.stat().st_size, len(whole)) for _ in range(3)), len(whole)):
        path.write_bytes(whole[:length])
        record.read_on()
    assert (list(record.iterations()), record.damage) == (written, None)


def test_endless_names_share_one_entry():
    rows = [Row(schema.SPAN, f"batch {number}", None, None, 0, 1, 0, 1) for number in range(MAX_NAMES + 5)]
    ((_, detail),) = read_back(*iterations([1]), Detail("train", 0, rows)).details()
    assert [row.name for row in detail.rows[-6:]] == [f"batch {MAX_NAMES - 1}"] + [OTHER_NAMES] * 5


def test_an_iterations_line_takes_at_most_250_bytes():
    year_ns, hour_ns, terabyte = 366 * 86400 * 10**9, 3600 * 10**9, 10**12 - 1
    worst = Iteration("a long name for a phase" * 20, 10**8, year_ns, hour_ns, hour_ns, 15, *[terabyte] * 3)
    worst = worst._replace(parts_ns=(hour_ns // 8,) * 8, tokens=10**9, flops=9.87654321e15)
    assert len(Encoder().encode(worst).splitlines(keepends=True)[-1]) <= 250


@pytest.fixture
def record():
    passes = [("fwd", ring_schedule(2), [(1, 1, 1, 2)] * 2)]
    return write_rank("runs", [line for number in range(3) for line in ring_iteration(number, passes)])


def test_every_prefix_opens_and_a_torn_line_loses_only_itself(record):
    whole = record.read_bytes()
    for length in range(whole.index(b"\n"), len(whole)):
        record.write_bytes(whole[:length])
        kept = whole[: whole.rindex(b"\n", 0, length + 1)]
        run = rankprof.load("runs")
        assert len(run.table("iterations")["rank"]) == kept.count(b'"iteration"')
        assert len(run.table("ring_steps")["rank"]) == 2 * kept.count(b'"detail"')
        assert run.records[0].damage is None


def test_unknown_types_fields_and_kinds_are_skipped(record):
    before = rankprof.load("runs").table("ring_steps")
    edited = [json.loads(line) for line in record.read_text().splitlines()]
    for line in edited:
        line["from the future"] = [1]
        for row in line.get("rows", []):
            lacks_its_site = row[0] == schema.KINDS.index(schema.TRANSFER)
            row += [None] * lacks_its_site + ["more"]
        line.get("rows", []).append([99, 0, None, 0, 0, 1, 0, 1])
    edited[2:2] = {"type": "weather"}, {"type": "define", "of": "colour", "id": 0, "value": 1}
    record.write_text("\r\n".join(map(json.dumps, edited)) + "\r\n\r\n")
    run = rankprof.load("runs")
    assert (run.table("ring_steps"), run.records[0].damage) == (before, None)


def test_a_mangled_record_gives_a_result_or_a_clear_error(record, capsys):
    chance, originals = random.Random(0), record.read_text().splitlines()

    def mangle(value):
        if isinstance(value, (list, dict)) and value and chance.random() < 0.85:
            key = chance.choice(range(len(value)) if isinstance(value, list) else list(value))
            value[key] = mangle(value[key])
            return value
        return chance.choice([None, -1, 0, 5, 2**63, 1.5, "", "x", [], [[]], {}, True])

    statuses = set()
    for attempt in range(600):
        edited, which = list(originals), chance.randrange(len(originals))
        edited[which] = json.dumps(mangle(json.loads(edited[which])))
        record.write_text("\n".join(edited) + "\n")
        status = export(record, "-o", f"out{attempt}")
        assert (status == 2) == (f"error: {record}" in capsys.readouterr().err)
        statuses.add(status)
    assert statuses == {0, 2}


@pytest.mark.parametrize("name", ["format-1", "format-1-basic", "format-2"])
def test_a_recorded_run_opens_whole(name, tmp_path):
    recorded = Path(__file__).parents[1] / "recorded" / name
    assert export(recorded, "-o", tmp_path) == 0
    expected = {path.name: path.read_bytes() for path in (recorded / "exports").iterdir()}
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == expected
    assert len(expected) == 5
    findings = [(each["kind"], each["ranks"], each["evidence"][1]) for each in report(recorded)["findings"]]
    assert findings == [("slow_rank", [1], "Most of the extra time is in span augment.")] * (name == "format-1")


def test_a_record_whose_header_lists_other_parts_and_counts_opens_whole():
    header = Header("run", 0, 1, "host", 1, "cpu", {}, {}, 0, None, ("offload", "backward"), ("images", "samples"))
    lines = [
        b'{"type":"define","of":"phase","id":0,"value":"train"}',
        b'{"type":"iteration","v":[0,0,0,0,9000,9000,1,1,1,[2,3],7,5]}',
    ]
    Path("run").mkdir()
    Path("run/rank-00000.jsonl").write_bytes(Encoder().encode(header) + b"\n".join(lines) + b"\n")
    run = rankprof.load("run")
    row = {name: values[0] for name, values in run.table("iterations").items()}
    assert (run.damage, row["backward_ms"], row["other_ms"], row["samples"], row["tokens"]) == (
        [],
        0.003,
        0.006,
        5,
        None,
    )


def beat(idle_s, number=3, **more):
    return Heartbeat(100 * 10**9, idle_s * 10**9, more.pop("open", []), "train", number, **more)


@pytest.mark.parametrize(
    ("ends", "lines", "age_s", "status"),
    [
        (["finished", "finished"], [], 0, "finished"),
        (["finished", "crashed"], [], 0, "crashed"),
        (["stopped", "stopped"], [], 0, "stopped"),
        (["crashed", "out_of_memory"], [], 0, "out_of_memory"),
        (["finished", None], [*iterations([5]), beat(3)], 0, "running"),
        ([None, None], [*iterations([999]), beat(19)], 0, "running"),
        ([None, None], [*iterations([999]), beat(21)], 0, "hung"),
        ([None, None], [*iterations([90_000], flags=schema.WARMUP), *iterations([999], first=1), beat(21)], 0, "hung"),
        ([None, None], [*iterations([9000]), beat(89)], 0, "running"),
        ([None, None], [*iterations([9000]), beat(91)], 0, "hung"),
        ([None, None], [beat(99, number=0)], 0, "running"),
        ([None, None], [beat(1801, number=0)], 0, "hung"),
        ([None, None], [*iterations([5]), beat(99, open=["save model"])], 0, "running"),
        ([None, None], [*iterations([5]), beat(99, stack=("torch/_inductor/a.py:1 in compile_fx",))], 0, "running"),
        ([None, None], [*iterations([5]), beat(99, stack=("my/profiler/a.py:1 in compile_wrapper",))], 0, "hung"),
        ([None, None], [*iterations([5]), beat(99, stack=("torch/utils/checkpoint.py:1 in checkpoint",))], 0, "hung"),
        ([None, None], [*iterations([5]), beat(3)], 600, "crashed"),
    ],
)
def test_status_follows_from_the_ranks_ends_and_signs_of_life_whatever_their_clocks(ends, lines, age_s, status):
    for rank, end in enumerate(ends):
        began_ns = time.time_ns() + (3600 if rank else -3600) * 10**9
        path = write_rank("runs", lines, rank=rank, world_size=2, status=end, wall_ns=began_ns)
        os.utime(path, (time.time() - age_s,) * 2)
    assert rankprof.load("runs").status == status
