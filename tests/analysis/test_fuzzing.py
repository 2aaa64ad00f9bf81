"""Any input gives each command a result or a clear error, and input past a limit is refused."""

import json
import random
import shutil
from pathlib import Path

import pytest
from harness import ROOT, SLOW
from json_schemas import parsed
from records import write_rank

from rankprof import schema
from rankprof.cli import main

ODD = [None, -1, 0, 1, 5, 2**31, 2**62, 2**63, 2**64 - 1, -(2**63), 1.5, 1e300, "", "x", [], [[]], [0] * 20, {}, True]
COMMANDS = [
    ["report", "run"],
    ["report", "run", "--json"],
    ["top", "run", "--once"],
    ["timeline", "run", "-o", "timeline.json"],
    ["compare", "whole", "run", "--json"],
    ["export", "run", "-o", "out", "--parquet"],
]


def mangled(value, chance):
    if isinstance(value, (list, dict)) and value and chance.random() < 0.9:
        key = chance.choice(range(len(value)) if isinstance(value, list) else list(value))
        value[key] = mangled(value[key], chance)
        return value
    return chance.choice(ODD)


def mutate(lines, chance):
    which, how = chance.randrange(len(lines)), chance.random()
    if how < 0.8:
        fields = mangled(json.loads(lines[which]), chance)
        lines[which] = json.dumps(fields, separators=(",", ":")).encode() + b"\n"
    elif how < 0.9:
        lines.insert(chance.randrange(len(lines)), lines.pop(which) if how < 0.85 else lines[which])
    else:
        del lines[which : None if how < 0.95 else which + 1]


@pytest.mark.filterwarnings("error")
def test_a_mangled_run_gives_every_command_a_result_or_a_clear_error(capsys):
    recorded = ROOT / "tests/recorded/format-1"
    shutil.copytree(recorded, "whole")
    originals, statuses = {path.name: path.read_bytes() for path in recorded.glob("*.jsonl")}, set()
    for seed in range(600 if SLOW else 30):
        chance = random.Random(seed)
        for folder in ("run", "out"):
            shutil.rmtree(folder, ignore_errors=True)
        Path("run").mkdir()
        for name, content in originals.items():
            lines = content.splitlines(keepends=True)
            for _ in range(chance.choice([0, 1, 3, 10])):
                if lines:
                    mutate(lines, chance)
            Path("run", name).write_bytes(b"".join(lines))
        for command in COMMANDS:
            print(seed, command)
            status, said = main(command), capsys.readouterr()
            assert status != 2 or "error: " in said.err
            if "--json" in command and status != 2:
                parsed(command[0], said.out.partition("\n")[2])
            statuses.add(status)
    assert {0, 2} <= statuses


def define(of, number, value):
    return json.dumps({"type": "define", "of": of, "id": number, "value": value}).encode() + b"\n"


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        (lambda: b"x" * (schema.MAX_LINE_BYTES + 1), "is over 64 MiB long"),
        (lambda: define("fact", "meta", json.loads("[" * 40 + "]" * 40)), "nested over 32 deep"),
        (lambda: b"[" * 100_000 + b"\n", "is damaged at line"),
        (lambda: b"".join(define("name", number, "") for number in range(100_001)), "defines over 100,000 names"),
        (lambda: b"".join(define("fact", str(number), 0) for number in range(1001)), "over 1,000 facts"),
        (lambda: b"junk\n" * 1_000_000, "over 10,000 of its lines are damaged"),
    ],
)
def test_past_a_limit_the_reader_stops_and_says_which(more, cause, capsys):
    path = write_rank("runs")
    path.write_bytes(path.read_bytes() + more())
    assert main(["export", "runs", "-o", "out"]) == 2
    assert cause in capsys.readouterr().err


def test_a_run_of_too_many_ranks_is_refused(capsys):
    assert main(["report", str(write_rank("runs", world_size=schema.MAX_RANKS + 1))]) == 2
    assert "over 1,000,000 ranks" in capsys.readouterr().err
