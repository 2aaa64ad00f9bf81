"""What is read from the bytecode of a training loop."""

import dis
import sys

import pytest

from rankprof.hooks.core.bytecode import flows, loop_around, names_before, works_in_place


class Trainer:
    def load(self):
        self.batch = 1

    def log(self):
        self.logged = 1


@pytest.mark.parametrize(
    ("source", "middle", "callee", "feeds"),
    [
        ("x = load()", "pass", None, True),
        ("rows.append(load())", "x = stack(rows)", None, True),
        ("x.copy_(load())", "pass", None, True),
        ("batch['ids'] = load()", "x = batch['ids']", None, True),
        ("self.batch[key] = load()", "x = self.batch", None, True),
        ("self.load()", "x = self.batch", Trainer.load, True),
        ("score = measure(x)", "pass", None, False),
        ("scores.append(measure(x))", "pass", None, False),
        ("self.scores[key] = measure(x)", "pass", None, False),
        ("self.log()", "x = self.batch", Trainer.log, False),
    ],
)
def test_a_line_loads_data_if_what_it_makes_reaches_the_model(source, middle, callee, feeds):
    scope = {}
    exec(f"def loop(self, x, rows, key):\n  {source}\n  {middle}\n  self.model(x)", scope)
    code = scope["loop"].__code__
    assert flows(code, 2, callee and callee.__code__, 4, len(code.co_code)) == feeds


def place_of_call(source):
    """Runs the body of a loop, and gives the code, line and offset at which it called `model`."""
    places, scope = [], {}

    def model(*args, **kwargs):
        places.append(((frame := sys._getframe(1)).f_code, frame.f_lineno, frame.f_lasti))
        return 0

    exec("def loop(model, load, x, kept):\n  " + source.replace("\n", "\n  "), scope)
    scope["loop"](model, lambda: 0, 0, [0])
    return places[0]


@pytest.mark.parametrize(
    ("source", "feeds"),
    [
        ("kept.append(load())\nkept.append(model(x))", False),
        ("kept[0] = load()\nkept[0] += model(x if x else 1, y=2 if x else 3)", False),
        ("x = load()\nx += model(kept)", False),
        ("x = load()\nkept.append(model(x))", True),
        ("x = load()\nkept.append(model(x, 1 if kept else 2, y=3 if kept else 4))", True),
        ("x = load()\nkept.append(model(x, [each for each in kept], kept or 1, *kept))", True),
    ],
)
def test_only_the_models_own_arguments_count(source, feeds):
    code, line, offset = place_of_call(source)
    assert flows(code, 2, None, line, offset) == feeds


@pytest.mark.parametrize(
    ("source", "reads"),
    [
        ("float(x)", {"float"}),
        ("x.to(device)", {"to"}),
        ("x.to('cpu', torch.float32)", {"to"}),
        ("x.to(there)", {"to"}),
        ("x.float().item()", {"item"}),
        ("x.to(torch.bfloat16)", set()),
        ("x.to(input_dtype) * y.bool()", set()),
        ("torch.tensor(rows, dtype=torch.long)", set()),
        ("torch.tensor(rows, dtype=torch.long, device=there)", {"to"}),
        ("torch.as_tensor(\n rows,\n device=there,\n)", {"to"}),
        ("torch.tensor(rows, **placement)", {"to"}),
        ("torch.where(x)", {"where"}),
        ("np.where(x)", set()),
        ("numpy.linalg.solve(x, y.numpy())", {"numpy"}),
    ],
)
def test_a_call_that_is_only_named_like_a_read_is_none(source, reads):
    code = compile(source, "job.py", "exec")
    waiting = {"float", "bool", "to", "item", "where", "solve", "numpy"}
    assert names_before(code, 1, len(code.co_code)) & waiting == reads


@pytest.mark.parametrize("head", ["for epoch in epochs", "while epochs", "while True"])
def test_the_training_loop_is_the_outermost_round_two_calls(head):
    lines = [
        "for _ in earlier: pass",
        f"{head}:",
        " for x in data:",
        "  forward()",
        " step()",
        " if x: break",
        "save()",
    ]
    code = compile("\n".join(lines), "job.py", "exec")
    at = {each.argval: each.offset for each in dis.get_instructions(code)}
    first, last = loop_around(code, at["forward"], at["step"])
    assert first in (2, 3) and last == 6
    assert loop_around(code, at["step"], at["save"]) is None


@pytest.mark.parametrize(
    ("source", "in_place"),
    [
        ("x.mul_(2)", True),
        ("x *= 2", True),
        ("x @= x", True),
        ("y = x * 2", False),
        ("x.__mul__(2)", False),
        ("x.__mul__(2, out=x)", True),
        ("x.__mul__(other=2)", False),
    ],
)
def test_a_call_works_in_place_if_it_is_spelled_so(source, in_place):
    class Operand:
        def __mul__(self, other, out=None):
            caller = sys._getframe(1)
            seen.append(works_in_place(caller.f_code, caller.f_lineno, caller.f_lasti))

        mul_ = __imul__ = __imatmul__ = __mul__

    seen = []
    exec(f"{source}\nif False: x.add_", {"x": Operand()})
    assert seen == [in_place]
