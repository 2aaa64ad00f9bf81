"""torch's `context_parallel`. Its loops are plain functions, and with all-gather rotation most steps send nothing."""

from __future__ import annotations

from typing import Any

from rankprof.hooks.core.upstream import loaded
from rankprof.hooks.rings.libraries.library import Blocks, Library, LoopHooks, Observed, in_turn

_MODULES = (
    "torch.distributed.tensor.experimental._context_parallel._attention",
    "torch.distributed.tensor.experimental._attention",
)


def _module() -> Any:
    return next(filter(None, map(loaded, _MODULES)), None)


def _attach(finder: LoopHooks) -> None:
    module = _module()
    if module is not None:
        finder.wrap_loop(module, "_templated_ring_attention", "fwd")
        finder.wrap_loop(module, "_templated_ring_attention_backward", "bwd")
        finder.wrap_step_end(getattr(module, "_AllGatherRotater", None), "next_buffer")


def _blocks(observed: Observed) -> Blocks:
    balanced = getattr(getattr(_module(), "_cp_options", None), "enable_load_balance", None)
    return None if balanced is None else in_turn(observed, bool(observed.argument("is_causal")) and not balanced)


LIBRARY = Library(_MODULES, _blocks, _attach)
