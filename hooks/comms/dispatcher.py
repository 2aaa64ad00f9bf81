"""Sees collectives that C++ issues: DDP's, and the Works inside functional collectives.

A Python kernel costs tens of microseconds for each call, so an operator is tapped only once a job is seen to need it.
"""

from __future__ import annotations

import inspect
from typing import Any, Callable

import torch
import torch.distributed as dist

from rankprof.hooks.comms.transfers import Transfers
from rankprof.hooks.guard import hidden
from rankprof.hooks.patches import Patches

# It gets the operator's arguments, and a function that runs the operator and returns its Work.
Tap = Callable[[tuple[Any, ...], Callable[[], Any]], None]


def can_tap() -> bool:
    return hasattr(dist.Work, "unbox") and "with_keyset" in inspect.signature(torch.library.Library.impl).parameters


class Dispatcher:
    def __init__(self, transfers: Transfers, patches: Patches) -> None:
        self._transfers, self._patches = transfers, patches
        self._tapped: dict[str, bool] = {}

    def tap(self, name: str, tap: Tap) -> bool:
        """Returns whether the operator is tapped."""
        if name not in self._tapped:
            self._tapped[name] = can_tap() and self._register(name, tap)
        return self._tapped[name]

    def _register(self, name: str, tap: Tap) -> bool:
        if torch._C._dispatch_has_kernel_for_dispatch_key(f"c10d::{name}", "BackendSelect"):
            return False  # another tool's
        operator = getattr(torch.ops.c10d, name).default
        below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)

        @hidden
        def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
            results = []

            @hidden
            def run() -> Any:
                results.append(operator.redispatch(keys & below, *args, **kwargs))
                boxed = results[0][-1] if isinstance(results[0], tuple) else results[0]
                return dist.Work.unbox(boxed) if isinstance(boxed, torch.ScriptObject) else None

            tap(args, run)
            return results.pop()

        library = torch.library.Library("c10d", "IMPL")
        library.impl(name, kernel, "BackendSelect", with_keyset=True)
        self._patches.on_undo(library._destroy)
        return True
