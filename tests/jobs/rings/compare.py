"""Runs each case of one library's job bare, then in a profile that holds no other call."""

import importlib
import sys

import planted

import rankprof

cases = importlib.import_module(sys.argv[1]).CASES
planted.start()
if "transformer_engine" not in sys.argv[1]:  # that job keeps its device busy, so it must get its detail unaided
    planted.keep_early_detail()
for name, case in cases.items():
    bare = case()
    with rankprof.profile(name):
        planted.tell(**{name: [bare, case()]})
planted.finish()
