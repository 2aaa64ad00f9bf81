"""Describes each collective as it is issued, so that after a hang or a crash the ranks' calls can be compared."""

from __future__ import annotations

import collections
from sys import _getframe
from types import CodeType, FrameType
from typing import Any, Callable

import torch

from rankprof.hooks.core.guard import guarded, skip_dynamo
from rankprof.hooks.core.stacks import HOOKS_FOLDER, frame_text
from rankprof.schema import MAX_FIRST_CALLS, Call

# A host can run this many collectives ahead of the one in which its device is stuck, and we still know that one.
CALLS_KEPT = 64
_MAX_KNOWN = 1024
_PLAIN = (torch.Tensor, torch.nn.Parameter)
# In these, all ranks give a first tensor of one size. For the rest that holds only if it is not in a list.
_SAME_IN_A_LIST = ("all_reduce", "all_gather", "broadcast", "reduce")
_INNER_FOLDERS = f"{torch.__path__[0]}/", f"{torch.__path__[0]}_npu/", HOOKS_FOLDER


class Calls:
    """One group's collectives. A job makes the same few calls again and again, so each is described once.

    Walking the stack to a call's site is slow. So we first look at the depth where the last such call had its site.
    """

    def __init__(self) -> None:
        self.count = 0
        self.latest: collections.deque[Call] = collections.deque(maxlen=CALLS_KEPT)
        self._known: dict[object, Call] = {}
        self._codes: list[CodeType] = []  # they are held so that their ids stay their own
        self._depths: dict[str, int] = {}  # by the operation's name

    def site_of(self, place: int) -> str | None:
        """It is known for the latest call."""
        return self.latest[-1].site if self.latest and place == self.count - 1 else None

    def note_root(self, root: int) -> None:
        """It is that of the latest call. A job may broadcast from every rank, so it is no part of a call's key."""
        self.latest[-1] = self.latest[-1]._replace(root=root)

    def add_unseen(self, call: Call) -> None:
        self.latest.append(call)
        self.count += 1

    @skip_dynamo
    def add(self, name: str, data: Any) -> None:
        """This runs for every collective and outside the guard, so nothing in it can fail."""
        while type(data) is list and data and name in _SAME_IN_A_LIST:
            data = data[0]
        if type(data) in _PLAIN and name != "all_to_all":
            elements, dtype = data.numel(), data.dtype
        else:
            elements = dtype = None
        try:
            frame = _getframe(self._depths[name])
            call = self._known[name, elements, dtype, id(frame.f_code), frame.f_lasti]
        except (KeyError, ValueError):
            call = self._find_site(name, elements, dtype)
        self.latest.append(call)
        self.count += 1

    @skip_dynamo
    def _find_site(self, name: str, elements: int | None, dtype: object) -> Call:
        """On autograd's thread there may be no frame outside torch. The outermost then stands for the call."""
        frame, depth = _getframe(2), 1
        while (is_inner := frame.f_code.co_filename.startswith(_INNER_FOLDERS)) and frame.f_back is not None:
            frame, depth = frame.f_back, depth + 1
        self._depths[name] = depth
        key = name, elements, dtype, id(frame.f_code), frame.f_lasti
        return self._known.get(key) or self._first(key, frame, is_inner) or Call(name)

    @guarded
    def _first(self, key: tuple[Any, ...], frame: FrameType, is_inner: bool) -> Call:
        if len(self._known) >= _MAX_KNOWN:
            self._known, self._codes = {}, []
        (name, elements, dtype, _, _), code = key, frame.f_code
        site = None if is_inner else frame_text(code.co_filename, frame.f_lineno, code.co_name)
        call = self._known[key] = Call(name, elements, dtype and str(dtype).removeprefix("torch."), site, self.count)
        self._codes.append(code)
        return call


class GlooCalls(Calls):
    """gloo aborts a rank as soon as it is sent more than it expects, and that rank then writes nothing more.

    So a call is written before it is issued if it is new, or if it comes at a new place in the job's order of calls.
    """

    def __init__(self, write: Callable[[Call], bool]) -> None:
        super().__init__()
        self._write = write  # it returns whether it could
        self._written: set[Call] = set()
        self._orders: set[tuple[Call | None, int, Call]] = set()  # two calls, and how many of DDP's came between
        self._previous: Call | None = None
        self._previous_place = self._reordered = 0

    @skip_dynamo
    def add(self, name: str, data: Any) -> None:
        super().add(name, data)
        call, place = self.latest[-1], self.count - 1
        order = self._previous, place - self._previous_place, call
        self._previous, self._previous_place = call, place
        if call.elements is not None and order not in self._orders:
            self._write_if_allowed(order, call, place)

    @guarded
    def _write_if_allowed(self, order: tuple[Call | None, int, Call], call: Call, place: int) -> None:
        is_new = call not in self._written
        if (len(self._written) if is_new else self._reordered) < MAX_FIRST_CALLS and self._write(
            call._replace(first=place)
        ):
            self._written.add(call)
            self._orders.add(order)
            self._reordered += not is_new
