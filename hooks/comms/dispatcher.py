"""Sees collectives that C++ issues: DDP's, and the Works inside functional collectives.

A Python kernel costs tens of microseconds for each call, so an operator is hooked only once a job is seen to need it.
"""

from __future__ import annotations

import inspect
from typing import Any, Callable, NamedTuple

import torch
import torch.distributed as dist

from rankprof.hooks.comms.work import PendingWork
from rankprof.hooks.core.guard import skip_dynamo
from rankprof.hooks.core.patches import Patches
from rankprof.hooks.core.upstream import BUCKETS, has


class OperatorHook(NamedTuple):
    before: Callable[[tuple[Any, ...]], PendingWork | None]  # it gets the operator's arguments
    after: Callable[[PendingWork, Any], None]  # it gets what that returned, unless None, and the Work


def can_hook_operators() -> bool:
    takes_keys = "with_keyset" in inspect.signature(torch.library.Library.impl).parameters
    return has(BUCKETS) and takes_keys and hasattr(dist.Work, "unbox") and hasattr(torch.library.Library, "_destroy")


class Dispatcher:
    def __init__(self, patches: Patches) -> None:
        self._libraries: dict[str, Any] = {}  # None for an operator that cannot be hooked
        self._can_hook = can_hook_operators()
        patches.on_undo(self._unhook_all)

    def hook(self, name: str, hook: OperatorHook) -> bool:
        """Returns whether the operator is hooked."""
        if name not in self._libraries:
            self._libraries[name] = self._register(name, hook) if self._can_hook else None
        return self._libraries[name] is not None

    def unhook(self, name: str) -> None:
        if (library := self._libraries.pop(name)) is not None:
            library._destroy()

    def _unhook_all(self) -> None:
        for name in list(self._libraries):
            self.unhook(name)

    def _register(self, name: str, hook: OperatorHook) -> Any:
        if torch._C._dispatch_has_kernel_for_dispatch_key(f"c10d::{name}", "BackendSelect"):
            return None  # another tool has a kernel there
        operator = getattr(torch.ops.c10d, name).default
        below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)

        @skip_dynamo
        def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
            issue = hook.before(args)
            result = operator.redispatch(keys & below, *args, **kwargs)
            if issue is not None:
                boxed = result[-1] if isinstance(result, tuple) else result
                hook.after(issue, dist.Work.unbox(boxed) if isinstance(boxed, torch.ScriptObject) else None)
            return result

        library = torch.library.Library("c10d", "IMPL")
        library.impl(name, kernel, "BackendSelect", with_keyset=True)
        return library
