"""A collective is described by its operation, its size and the innermost line outside torch."""

import random
import sys

import torch

from rankprof.hooks.comms.calls import Calls


def test_each_call_has_its_own_line_at_whatever_depth_the_last_one_had():
    def direct(tensor):
        return calls.add("all_reduce", tensor) or sys._getframe().f_lineno

    def through_torch(tensor):
        return torch.no_grad()(calls.add)("all_reduce", [tensor]) or sys._getframe().f_lineno

    def nested(tensor):
        return through_torch(tensor)

    firsts, chance = [], random.Random(0)
    calls = Calls(firsts.append)
    for number in range(200):
        size = chance.choice((1, 5))
        line = chance.choice((direct, through_torch, nested))(torch.ones(size))
        latest = calls.latest[-1]
        assert (calls.count, latest.elements, latest.dtype) == (number + 1, size, "float32")
        assert f"test_calls.py:{line} in " in latest.site
    assert len(firsts) == 4
