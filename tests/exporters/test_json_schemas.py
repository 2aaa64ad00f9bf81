"""Each `--json` follows its schema. The helpers in `tests/support` also check what other tests read."""

import argparse
import json
import re
import runpy
from pathlib import Path

import jsonschema
import pytest
from harness import ROOT
from json_schemas import parsed
from kernel_traces import entry, step, write_dumps, write_trace
from outputs import as_json, printed
from predicting import FILE
from records import write_rank
from synthetic import write_ddp

from rankprof import cli
from rankprof.analysis import diagnosis  # noqa: F401 - it loads every finder
from rankprof.analysis.findings.candidate import Candidate
from rankprof.commands.schema import NAMES
from rankprof.exporters.files.json_schema import OUTPUTS
from rankprof.schema import CRASHED, Iteration

RECORDED = ROOT / "tests/recorded"


def schema(name):
    return json.loads(printed("schema", name))


def slow_run(root="runs"):
    return write_ddp(root, extra=lambda rank, _: {"backward": 25} if rank == 2 else None)


def traces(folder, gemm_us=300):
    for rank in range(2):
        events = [each for number in range(2) for each in step(number, gemm_us if rank else 100)]
        write_trace(f"{folder}/{rank}.json", events, rank)
    return folder


def restarted_job():
    for number in range(2):
        lines = [Iteration("train", each, each * 10**9, 10**9, 10**9) for each in range(5)]
        write_rank("runs", lines, run_id=f"attempt{number}", status=CRASHED, wall_ns=10**18 + number * 10**10)
    return "runs"


def sweep_file(*options):
    Path("s.toml").write_text(FILE)
    Path("step_time_summary.csv").write_text("optimization_config,iteration_time_ms\ndp8-tp1-pp1-cp1-RC,1234.5\n")
    return "s.toml", *options


def hang():
    return write_dumps("dumps", [[entry("0", 1), entry("0", 2)], [entry("0", 1, state="completed")]], {"0": [0, 1]})


# Each has the command's arguments, and a key that the case is there to fill.
CASES = {
    "slow rank": (lambda: ["report", slow_run()], "findings"),
    "format 1": (lambda: ["report", RECORDED / "format-1"], "ring_steps"),
    "format 2": (lambda: ["report", RECORDED / "format-2"], "ring_steps"),
    "restart": (lambda: ["report", restarted_job()], "earlier_attempts"),
    "traces": (lambda: ["report", traces("traces")], "kernel_straggler"),
    "dumps": (lambda: ["report", hang()], "findings"),
    "two runs": (lambda: ["compare", write_ddp("base", 3), slow_run()], "differences"),
    "two traces": (lambda: ["compare", traces("base"), traces("new", 500)], "kernels"),
    "shape alone": (lambda: ["predict", *sweep_file()], "layouts"),
    "measured": (lambda: ["predict", *sweep_file("--from", ".", "--memory-limit", "9GiB")], "limit_bytes"),
    "goodput": (lambda: ["goodput", restarted_job()], "shares"),
    "list": (lambda: ["list", restarted_job()], "runs"),
}


def objects_in(value):
    """Of a list, only the first item is looked into."""
    if isinstance(value, dict):
        yield value
    for each in value.values() if isinstance(value, dict) else value[:1] if isinstance(value, list) else ():
        yield from objects_in(each)


@pytest.mark.parametrize("case", CASES)
def test_real_output_is_valid_and_a_stray_key_in_any_of_its_objects_is_not(case):
    make, key = CASES[case]
    command, *arguments = make()
    found, validator = as_json(command, *arguments), jsonschema.Draft202012Validator(schema(command))
    assert found[key]
    validator.validate(found)
    for each in objects_in(found):
        each["stray"] = [[]]
        assert not validator.is_valid(found), each
        del each["stray"]


@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [
        (lambda found: found["findings"][0].update(ranks=["2"]), r"findings\[0\].ranks\[0\]"),
        (lambda found: found["findings"][0].update(colour="red"), "colour"),
        (lambda found: found["findings"][0].pop("problem"), "problem"),
        (lambda found: found["phases"]["train"].update(iterations=1.5), "iterations"),
        (lambda found: found["phases"]["train"]["parts_ms"].update(data=None), "parts_ms.data"),
        (lambda found: found.update(status="fine"), "fine"),
        (lambda found: found.update(slowdown=float("nan")), "NaN"),
    ],
)
def test_the_check_in_the_shared_helpers_can_fail(spoil, complaint):
    found = as_json("report", slow_run())
    spoil(found)
    with pytest.raises((AssertionError, ValueError), match=complaint):
        parsed("report", json.dumps(found))


def test_every_command_with_json_has_a_schema_and_another_name_is_refused(capsys):
    (commands,) = (each.choices for each in cli._parser()._actions if isinstance(each, argparse._SubParsersAction))
    with_json = {name for name, parser in commands.items() if "--json" in parser._option_string_actions}
    assert with_json == set(NAMES) == set(OUTPUTS)
    with pytest.raises(SystemExit, match="2"):
        cli.main(["schema", "reprot"])
    assert re.search("reprot.*report.*compare", capsys.readouterr().err)


@pytest.mark.parametrize("name", NAMES)
def test_a_schema_is_valid_and_describes_every_key_with_its_unit(name):
    whole = schema(name)
    jsonschema.Draft202012Validator.check_schema(whole)
    units = {"ms": "in ms", "bytes": "in bytes", "per_s": "/s|per second", "s": r"in s\b|seconds", "percent": "percent"}
    for definition in whole["$defs"].values():
        assert definition["description"]
        for key, value in definition["properties"].items():
            unit = next((words for end, words in units.items() if re.search(rf"(^|_){end}(_|$)", key)), ".")
            assert re.search("/s" if key.endswith("bytes_per_s") else unit, value["description"]), key


def test_the_schema_has_every_key_that_a_finder_can_add():
    def kinds(base):
        return [each for child in base.__subclasses__() for each in (child, *kinds(child))]

    added = {key for kind in kinds(Candidate) for key in kind.json_keys}
    assert {"stage", "switch"} <= added <= set(schema("report")["$defs"]["Finding"]["properties"])


def test_the_tables_in_the_manual_are_current():
    page = runpy.run_path(str(ROOT / "scripts/json_reference.py"))["page"]()
    assert page == (ROOT / "docs/json.md").read_text(), "run scripts/json_reference.py"
