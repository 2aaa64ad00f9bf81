"""Sees collectives that C++ issues: DDP's, and the Works inside functional collectives.

A Python kernel costs tens of microseconds for each call, so an operator is tapped only once a job is seen to need it.
"""

from __future__ import annotations

import inspect
from typing import Any, Callable, NamedTuple

import torch
import torch.distributed as dist

from rankprof.hooks.comms.issue import Issue
from rankprof.hooks.guard import hidden
from rankprof.hooks.patches import Patches
from rankprof.hooks.upstream import BUCKETS, has


class Tap(NamedTuple):
    before: Callable[[tuple[Any, ...]], Issue | None]  # it gets the operator's arguments
    after: Callable[[Issue, Any], None]  # it gets what that returned, unless None, and the Work


def can_tap() -> bool:
    takes_keys = "with_keyset" in inspect.signature(torch.library.Library.impl).parameters
    return has(BUCKETS) and takes_keys and hasattr(dist.Work, "unbox") and hasattr(torch.library.Library, "_destroy")


class Dispatcher:
    def __init__(self, patches: Patches) -> None:
        self._libraries: dict[str, Any] = {}  # None for an operator that cannot be tapped
        self._can_tap = can_tap()
        patches.on_undo(self._untap_all)

    def tap(self, name: str, tap: Tap) -> bool:
        """Returns whether the operator is tapped."""
        if name not in self._libraries:
            self._libraries[name] = self._register(name, tap) if self._can_tap else None
        return self._libraries[name] is not None

    def untap(self, name: str) -> None:
        if (library := self._libraries.pop(name)) is not None:
            library._destroy()

    def _untap_all(self) -> None:
        for name in list(self._libraries):
            self.untap(name)

    def _register(self, name: str, tap: Tap) -> Any:
        if torch._C._dispatch_has_kernel_for_dispatch_key(f"c10d::{name}", "BackendSelect"):
            return None  # another tool's
        operator = getattr(torch.ops.c10d, name).default
        below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)

        @hidden
        def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
            issue = tap.before(args)
            result = operator.redispatch(keys & below, *args, **kwargs)
            if issue is not None:
                boxed = result[-1] if isinstance(result, tuple) else result
                tap.after(issue, dist.Work.unbox(boxed) if isinstance(boxed, torch.ScriptObject) else None)
            return result

        library = torch.library.Library("c10d", "IMPL")
        library.impl(name, kernel, "BackendSelect", with_keyset=True)
        return library
