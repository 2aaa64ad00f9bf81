"""Which lines of a loop make the model's input."""

import pytest

from rankprof.hooks.core.bytecode import flows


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
