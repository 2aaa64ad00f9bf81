"""ring-flash-attn, and yunchang's rings, which come from it."""

from __future__ import annotations

from rankprof.hooks.rings.libraries.library import Blocks, Library, Observed, in_turn


def _blocks(observed: Observed) -> Blocks:
    name = observed.name.lower()
    if name.startswith(("zigzag", "stripe")):
        return in_turn(observed)
    causal = observed.argument("is_causal" if observed.name == "RingAttentionFunc" else "causal")
    # llama3's steps are groups of heads, and have no blocks.
    return in_turn(observed, skips_later_ranks=causal) if name.startswith("ring") and type(causal) is bool else None


LIBRARY = Library(("ring_flash_attn", "yunchang"), _blocks)
