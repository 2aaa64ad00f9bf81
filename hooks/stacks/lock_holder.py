"""Finds the line that took the time, where a thread is seen at an instruction that takes none.

Python hands its lock over only in calls and at the end of a loop's body. So after a long step that is no call, such as
`x in a_list` or freeing a large object, the thread is found at the next of those.
"""

from __future__ import annotations

import dis
from types import CodeType

from rankprof.hooks.core.bytecode import by_line, names_of

_MAY_TAKE_LONG = ("CONTAINS", "BINARY", "COMPARE", "STORE", "DELETE", "POP_TOP")  # the last three free objects
_QUICK_METHODS = {"append", "time", "perf_counter", "monotonic"}


def has_just_begun(code: CodeType, offset: int) -> bool:
    return offset < 0 or dis.opname[code.co_code[offset]] == "RESUME"


def earlier_step(code: CodeType, line: int, offset: int, callee: CodeType | None, is_late: bool) -> int | None:
    """That step's line, or None if the instruction at `offset` may have taken the time itself.

    `callee` has just begun. If the line does not name it, C code has called it. Unless the sample came late, only a
    search counts as long.
    """
    repeats_a_loop = "JUMP_BACKWARD" in dis.opname[code.co_code[offset]]
    may_be_quick = callee is not None or repeats_a_loop or not _QUICK_METHODS.isdisjoint(code.co_names)
    if not may_be_quick or not (is_late or dis.opmap["CONTAINS_OP"] in code.co_code[::2]):
        return None  # reading the bytecode would hold up the job
    every = [(own, each) for own, each in by_line(code) if own]
    if callee is not None:
        is_quick = any(callee.co_name in names_of(each) for own, each in every if own == line)
    else:
        is_quick = repeats_a_loop or _makes_one_quick_call(every, line)
    if not is_quick:
        return None
    nearest, before = None, [(own, each) for own, each in every if each.offset < offset]
    for own, each in before[::-1]:
        if each.opname == "CONTAINS_OP":
            return own
        if nearest is None and is_late and each.opname.startswith(_MAY_TAKE_LONG):
            nearest = own
        if each.opname.startswith("CALL") and own != line and not _makes_one_quick_call(every, own):
            break
    return nearest


def _makes_one_quick_call(every: list[tuple[int, dis.Instruction]], line: int) -> bool:
    own = [each for number, each in every if number == line]
    methods = {each.argval for each in own if each.opname in ("LOAD_METHOD", "LOAD_ATTR")}
    return sum(each.opname.startswith("CALL") for each in own) == 1 and bool(methods & _QUICK_METHODS)
