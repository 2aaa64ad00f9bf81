"""Which line is charged for a sample that finds a thread just after a long step."""

import sys

import pytest

from rankprof.hooks.core.models import Models
from rankprof.hooks.stacks.causes import Causes
from rankprof.schema import OTHER


def described(source, is_late):
    """The function and line that are charged, for a sample at the start of `innocent`."""
    fields = []

    def note(frame, event, _):
        if event == "call" and frame.f_code.co_name == "innocent":
            for each in (frame, frame.f_back):
                fields.extend((each.f_code, each.f_lineno, each.f_lasti, "job"))

    code = compile(f"def innocent(*_): pass\nrows = [1]\n{source}", "job.py", "exec")
    sys.setprofile(note)
    try:
        exec(code, {})
    finally:
        sys.setprofile(None)
    innermost = Causes(Models()).describe(tuple(fields), OTHER, is_late).stack[-1]
    return innermost.function, innermost.line


@pytest.mark.parametrize(
    ("source", "is_late", "expected"),
    [
        ("found = 2 in rows\ncount = 0\ninnocent()", False, ("<module>", 3)),
        ("if 2 not in rows:\n    rows.append(2)\ninnocent()", False, ("<module>", 3)),
        ("found = 2 in rows\nrows = sorted(rows)\ninnocent()", False, ("innocent", 1)),
        ("rows = None\ninnocent()", True, ("<module>", 3)),
        ("rows = None\ninnocent()", False, ("innocent", 1)),
        ("keys = [innocent]\nsorted(rows, key=keys.pop())", True, ("<module>", 4)),
    ],
)
def test_a_function_that_has_yet_to_run_is_not_charged_for_the_step_before_it(source, is_late, expected):
    assert described(source, is_late) == expected
