"""A collective is described by its operation, its size and the innermost line outside torch."""

import random
import sys

import torch

from rankprof.hooks.comms.calls import Calls, GlooCalls
from rankprof.schema import REDUCTION


def test_each_call_has_its_own_line_at_whatever_depth_the_last_one_had():
    def direct(tensor):
        return calls.add("all_reduce", tensor) or sys._getframe().f_lineno

    def through_torch(tensor):
        return torch.no_grad()(calls.add)("all_reduce", [tensor]) or sys._getframe().f_lineno

    def nested(tensor):
        return through_torch(tensor)

    calls, chance = Calls(), random.Random(0)
    for number in range(200):
        size = chance.choice((1, 5))
        line = chance.choice((direct, through_torch, nested))(torch.ones(size))
        latest = calls.latest[-1]
        assert (calls.count, latest.elements, latest.dtype) == (number + 1, size, "float32")
        assert f"test_calls.py:{line} in " in latest.site
    assert len(set(calls.latest)) == 4


def test_on_gloo_a_call_is_written_if_it_is_new_or_comes_in_a_new_order():
    written = []
    calls = GlooCalls(lambda call: written.append((call.elements, call.first)) or True)
    for reductions in (2, 2, 2, 2, 1, 2):
        for _ in range(reductions):
            calls.add_unseen(REDUCTION)
        calls.add("all_reduce", torch.ones(3))
    assert written == [(3, 2), (3, 5), (3, 13)]
