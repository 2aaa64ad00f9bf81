"""`rankprof demo --case` shows each kind of finding."""

import ast
import re
import sys

import pytest
from harness import KIND, ON_CPU, ROOT, run, slow, timing
from outputs import report_json

from rankprof.cli import main
from rankprof.demo.cases import CASES

ON_ACCELERATORS = [name for name, case in CASES.items() if case.needs_accelerators]


def kinds_in_the_code():
    """What each finder's `kind` is set to, or returns."""
    kinds = {"out_of_memory"}  # which the record's schema names
    for node in (
        node for path in (ROOT / "analysis/findings").glob("*.py") for node in ast.walk(ast.parse(path.read_text()))
    ):
        if isinstance(node, ast.Assign) and re.match(r"\(?kind\b", ast.unparse(node.targets[0])):
            kinds.update(re.findall(r"^\(?'(\w+)'", ast.unparse(node.value)))
        elif isinstance(node, ast.FunctionDef) and node.name == "kind":
            kinds.update(re.findall(r"'(\w+)'", ast.unparse(node.body[-1])))
    return kinds


def test_every_kind_of_finding_has_a_case_and_a_section_in_the_reference():
    sections = re.findall(r"^### `(\w+)`", (ROOT / "docs/findings.md").read_text(), re.MULTILINE)
    assert set(CASES) == kinds_in_the_code() == set(sections)


def test_a_wrong_name_lists_the_cases(capsys):
    assert main(["demo", "--case", "slow"]) == 2
    first, *listed = capsys.readouterr().err.splitlines()
    assert ("there is no case 'slow'" in first, [line.split()[0] for line in listed]) == (True, list(CASES))


@pytest.mark.skipif(KIND != "cpu", reason="needs a machine with no accelerator")
@pytest.mark.parametrize("name", ON_ACCELERATORS)
def test_without_an_accelerator_a_recorded_run_is_shown_and_labelled(name, capsys):
    assert main(["demo", "--case", name.replace("_", "-"), "-o", "demo runs"]) == 0
    said, report = " ".join(capsys.readouterr().out.split()), report_json("demo runs")
    assert "cannot run here" in said and "recorded on a simulated device" in said
    assert report["findings"][0]["kind"] == name and report["verdict"] in said


@pytest.mark.parametrize("name", [each if each == "crash" else pytest.param(each, marks=slow) for each in CASES])
@timing
def test_a_case_runs_a_job_whose_first_finding_is_of_its_kind(name):
    if KIND == "cpu" and name in ON_ACCELERATORS:
        pytest.skip("needs an accelerator, real or simulated")
    command = [sys.executable, "-m", "rankprof", "demo", "--case", name, "-o", "demo runs"]
    job, report = run(command, env={} if name in ON_ACCELERATORS else ON_CPU), report_json("demo runs")
    assert job.stdout.startswith("Running a job of ")
    assert report["findings"][0]["kind"] == name and report["verdict"] in " ".join(job.stdout.split())
