"""What is read from the bytecode of a training loop."""

import dis

import pytest

from rankprof.hooks.core.bytecode import flows, loop_around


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
