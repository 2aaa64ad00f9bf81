"""The communication that the calling thread is in the middle of."""

from __future__ import annotations

import threading
from typing import Any


class CommThread(threading.local):
    """The passes of attention are objects from `rings/`. We tell them of each transfer and wait inside them."""

    marked_pass: Any = None
    loop_call: Any = None  # sends and receives outside any `autograd.Function`, which may turn out to be a ring
    batch: Any = None  # the `PendingWork` that is being coalesced
    in_wrapper = False  # a collective that the dispatcher sees now has been counted already

    def __init__(self) -> None:
        self.calls: list[Any] = []  # of Functions that may be passes of attention, outermost first

    @property
    def found_call(self) -> Any:
        """The innermost call that may be a pass, unless a marked pass is open, since markers win."""
        if self.marked_pass is not None:
            return None
        return self.calls[-1] if self.calls else self.loop_call if self.loop_call and self.loop_call.is_open else None
