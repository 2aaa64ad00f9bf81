"""What a line of the job's code does, read from its bytecode. A stack does not show the C function that it is in."""

from __future__ import annotations

import collections
import dis
import functools
import re
from collections.abc import Iterable, Iterator
from types import CodeType

_NAMED = {*dis.hasname, *dis.haslocal, *dis.hasfree}
_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_TESTS_A_VALUE = ("POP_JUMP", "JUMP_IF", "TO_BOOL", "UNARY_NOT")
_INDEXES = ("BINARY_SUBSCR", "STORE_SUBSCR")
_REMAINDER, _AUGMENTED_OPERATORS = 6, range(13, 26)  # as the argument of `BINARY_OP`
_FILLS = ("append", "extend", "copy_")
_CASTS, _CONSTRUCTORS = {"float", "int", "bool"}, {"tensor", "as_tensor"}
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_A_DTYPE, _A_DEVICE = re.compile(r"dtype|^(b?float|u?int)\d*$|^(half|long|bool)$"), re.compile(r"device|cpu|cuda|^npu")
_MOST_HOPS = 4  # assignments between a value and its use


def by_line(code: CodeType) -> Iterator[tuple[int | None, dis.Instruction]]:
    starts, line = dict(dis.findlinestarts(code)), None
    for instruction in dis.get_instructions(code):
        line = starts.get(instruction.offset, line)
        yield line, instruction


def names_of(instruction: dis.Instruction) -> tuple[str, ...]:
    """From Python 3.13 on, one instruction can name two variables."""
    if instruction.opcode not in _NAMED:
        return ()
    return instruction.argval if type(instruction.argval) is tuple else (instruction.argval,)


@functools.lru_cache(maxsize=4096)
def names_before(code: CodeType, line: int, offset: int) -> frozenset[str]:
    """The names that a line has used by the instruction at that offset. One of them is what that instruction calls.

    Numpy's functions are left out, and so are casts such as `x.float()` and `x.to(dtype)`. They are only named like
    calls that wait for a device. A `torch.tensor` that is given a device copies to it, so it also counts as `to`.
    """
    used = [each for own, each in by_line(code) if own == line and each.offset <= offset]
    names = {name for each in _without_numpy(used) if each.opcode in dis.hasname for name in names_of(each)}
    words = [each.argval for each in used if type(each.argval) is str]
    names -= _CASTS - {each.argval for each in used if each.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    if names & _CONSTRUCTORS and _may_give_a_device(code, used[0].offset, offset):
        return frozenset(names | {"to"})
    is_a_cast = any(map(_A_DTYPE.search, words)) and not any(map(_A_DEVICE.search, words))
    return frozenset(names - {"to"} if is_a_cast else names)


def _without_numpy(instructions: list[dis.Instruction]) -> Iterator[dis.Instruction]:
    in_numpy = False
    for each in instructions:
        in_numpy = in_numpy if each.opname in _ATTRIBUTES else each.argval in ("np", "numpy")
        if not in_numpy:
            yield each


def _may_give_a_device(code: CodeType, first_offset: int, last_offset: int) -> bool:
    """Whether those instructions have `device=` or `**keywords`. They may be on several lines."""
    between = [each for each in dis.get_instructions(code) if first_offset <= each.offset <= last_offset]
    return _has_keyword(code, between, "device") or any(each.opname == "CALL_FUNCTION_EX" for each in between)


def _has_keyword(code: CodeType, instructions: Iterable[dis.Instruction], keyword: str) -> bool:
    """A call's keywords are kept as a tuple of their names."""
    tuples = {at for at, each in enumerate(code.co_consts) if type(each) is tuple and keyword in each}
    return bool(tuples) and any(each.opcode in dis.hasconst and each.arg in tuples for each in instructions)


def tests_or_indexes(code: CodeType, offset: int) -> bool:
    """Whether the instruction is like `if x` or `x[y]`. Python changes threads there only if C code lets it."""
    name = dis.opname[code.co_code[offset]]
    return name in _INDEXES or (name.startswith(_TESTS_A_VALUE) and "BACKWARD" not in name and "NONE" not in name)


def formats_or_searches(code: CodeType, offset: int) -> bool:
    """Whether the instruction is `x % y` or `x in y`, which may turn a tensor into a number."""
    name, argument = dis.opname[code.co_code[offset]], code.co_code[offset + 1]
    return name in ("BINARY_MODULO", "CONTAINS_OP") or (name == "BINARY_OP" and argument == _REMAINDER)


def enters_a_block(code: CodeType, offset: int) -> bool:
    """Whether the instruction is `with x`. Python changes threads there only if C code lets it, as a lock does."""
    return dis.opname[code.co_code[offset]] in ("SETUP_WITH", "BEFORE_WITH")


def works_in_place(code: CodeType, line: int, offset: int) -> bool:
    """Whether the instruction is like `x += y`, or its line has by then used `out=` or a method like `x.add_`."""
    name, argument = dis.opname[code.co_code[offset]], code.co_code[offset + 1]
    if name.startswith("INPLACE") or (name == "BINARY_OP" and argument in _AUGMENTED_OPERATORS):
        return True
    if _has_keyword(code, (each for own, each in by_line(code) if own == line and each.offset <= offset), "out"):
        return True
    methods = {each for each in code.co_names if each.endswith("_") and not each.endswith("__")}
    return bool(methods and methods & names_before(code, line, offset))


@functools.lru_cache(maxsize=1024)
def flows(code: CodeType, source_line: int, callee: CodeType | None, use_line: int, use_offset: int) -> bool:
    """Whether what one line assigns reaches the arguments of a call, directly or through other assignments.

    The line also assigns to a container that it fills, and to the attributes that the function which it calls sets.
    """
    loads: dict[int | None, set[str]] = collections.defaultdict(set)
    stores: dict[int | None, set[str]] = collections.defaultdict(set)
    arguments: set[str] = set()
    since_call: list[str] = []  # the names that this line has used since its last call
    last_line, call_offset = None, _start_of_call(code, use_offset)
    for line, each in by_line(code):
        if line != last_line or each.opname.startswith("CALL"):
            since_call, last_line = [], line
        if each.opname == "STORE_SUBSCR":
            stores[line].update([name for name in since_call if name != "self"][:1])
        if names := names_of(each):
            stores[line].update(since_call[-1:] if names[0] in _FILLS else ())
            (stores if each.opname.startswith("STORE") else loads)[line].update(names[:1])
            (stores if each.opname.endswith("STORE_FAST") else loads)[line].update(names[1:])
            since_call += names
            if (
                line is not None
                and line >= use_line
                and call_offset <= each.offset < use_offset
                and "LOAD" in each.opname
            ):
                arguments.update(names)
    instructions = () if callee is None or callee.co_name == "__init__" else dis.get_instructions(callee)
    reached = stores[source_line] | {each.argval for each in instructions if each.opname == "STORE_ATTR"}
    for _ in range(_MOST_HOPS):
        reached.update(*(stores[line] for line in loads if line != use_line and loads[line] & reached))
    return not reached.isdisjoint(arguments)


def _start_of_call(code: CodeType, offset: int) -> int:
    """The offset at which a call's expression begins. In `losses.append(step(x))`, `step` is not given `losses`."""
    before, pushed = [each for each in dis.get_instructions(code) if each.offset <= offset], 0
    for each in reversed(before if before[-1].opname.startswith("CALL") else []):
        # That jump skips the other value of a conditional expression.
        pushed += -1 if each.opname == "JUMP_FORWARD" else dis.stack_effect(each.opcode, each.arg, jump=False)
        if pushed > 0:
            return int(each.offset)
    return 0


def loop_around(code: CodeType, first_offset: int, last_offset: int) -> tuple[int, int] | None:
    """The first and the last line of the outermost loop that holds both instructions."""
    every = list(by_line(code))
    jumps = [(each.argval, each.offset) for _, each in every if each.opcode in _JUMPS]
    start = min((target for target, at in jumps if target <= first_offset and at >= last_offset), default=None)
    if start is None:
        return None
    end = max(at for target, at in jumps if target == start)
    lines = [line for line, each in every if line and start <= each.offset <= end]
    return min(lines), max(lines)


def line_before(code: CodeType, offset: int) -> int:
    """For an instruction that has no line, such as the jump that ends a loop. Threads often switch at that jump."""
    lines = (line for start, line in dis.findlinestarts(code) if start <= offset and line)
    return [code.co_firstlineno, *lines][-1]
