"""What the general mechanism cannot know about a ring library: above all, which blocks each step computes."""

from __future__ import annotations

from rankprof.hooks.rings.libraries import context_parallel, flash, mindspeed, transformer_engine
from rankprof.hooks.rings.libraries.library import Library

LIBRARIES = (flash.LIBRARY, context_parallel.LIBRARY, mindspeed.LIBRARY, transformer_engine.LIBRARY)
_UNKNOWN = Library(())


def library_of(module: str) -> Library:
    return next((each for each in LIBRARIES if f"{module}.".startswith(tuple(f"{x}." for x in each.modules))), _UNKNOWN)
