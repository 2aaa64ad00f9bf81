"""MindSpeed. Its backward goes round the ring the other way."""

from __future__ import annotations

from rankprof.hooks.rings.libraries.library import Blocks, Library, Observed, in_turn


def _blocks(observed: Observed) -> Blocks:
    single = observed.name == "AttentionWithCp" and observed.routes == 1
    return in_turn(observed, backwards=observed.direction == "bwd") if single else None


LIBRARY = Library(("mindspeed",), _blocks)
