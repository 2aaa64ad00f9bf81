"""TransformerEngine. Its forward alternates between two streams, and its backward goes round the other way."""

from __future__ import annotations

from rankprof.hooks.rings.libraries.library import Blocks, Library, Observed, in_turn


def _blocks(observed: Observed) -> Blocks:
    ring = observed.name == "AttnFuncWithCPAndKVP2P"
    return in_turn(observed, backwards=observed.direction == "bwd") if ring else None


LIBRARY = Library(("transformer_engine",), _blocks, one_lane=True, several_streams=True)
