"""Tells the user's own frames from those of Python, PyTorch and frameworks."""

from __future__ import annotations

import collections
import functools
import re
from collections.abc import Iterable, Sequence

from rankprof.analysis.report import Site
from rankprof.schema import Frame

_PYTHON = re.compile(r"^<(?!stdin|ipython)|/lib(64)?/python3[.\dt]*/(?!.*-packages/)|/torchinductor_")
# Many an environment or project is named torch. Outside site-packages, PyTorch is known by its own folders and files.
_TORCH = re.compile(
    r"(^|-packages/)torch(_npu)?/|/torch(_npu)?/(?!.*-packages/)"
    r"(_\w+|(functional|serialization|library|overrides)\.py"
    r"|(nn|autograd|optim|utils|distributed|cuda|npu|amp|profiler|fx|jit|multiprocessing|accelerator)/)"
)
# Some frameworks run from a checkout.
_LIBRARY = re.compile(
    r"-packages/|(^|/)(megatron/(core|training|legacy)|mindspeed\w*/\w+|src/(transformers|accelerate|peft|trl))/"
)
_TEXT = re.compile(r"(.*):(\d{1,9}) in (.*)", re.DOTALL)
_OWN, _OF_A_LIBRARY, _OF_PYTHON_OR_TORCH = range(3)


def is_torch_file(file: str) -> bool:
    return _TORCH.search(file) is not None


@functools.lru_cache(maxsize=4096)
def _owner(file: str) -> int:
    if is_torch_file(file) or _PYTHON.search(file):
        return _OF_PYTHON_OR_TORCH
    return _OF_A_LIBRARY if _LIBRARY.search(file) else _OWN


def frames_from(texts: Iterable[str]) -> tuple[Frame, ...]:
    """From `file:line in function`."""
    return tuple(Frame(found[1], int(found[2]), found[3]) for text in texts if (found := _TEXT.fullmatch(text)))


def site_of(stack: Sequence[Frame]) -> Site:
    """A user's own code may be installed, so without other frames, those of any package but torch will do."""
    owners = [_owner(frame.file) for frame in stack]
    if not owners:
        return Site(None, None)
    place = len(owners) - 1 - owners[::-1].index(min(owners))
    called = list(zip(stack[place + 1 :], owners[place + 1 :]))
    of_libraries = [frame for frame, owner in called if owner == _OF_A_LIBRARY]
    # Of torch's frames, the first that has a telling name is the function that was called.
    named = (frame for frame, _ in called if not re.search("wrap|^_|^inner$|^<|decorate", frame.function))
    return Site(stack[place], of_libraries[-1] if of_libraries else next(named, None))


def own_frames(stack: Sequence[Frame]) -> list[Frame]:
    """The last of them is the location that `site_of` gives."""
    closest = min((_owner(frame.file) for frame in stack), default=_OWN)
    return [frame for frame in stack if _owner(frame.file) == closest]


def location_in(texts: Iterable[str]) -> Frame | None:
    return site_of(frames_from(texts)).location


def counts_by_site(stacks: Iterable[tuple[Sequence[str], int]]) -> collections.Counter[Site]:
    """What is counted inside torch goes to the line that called it."""
    counts = collections.Counter[Site]()
    for texts, count in stacks:
        location, inside = site_of(frames_from(texts))
        counts[Site(location, inside if inside and _owner(inside.file) == _OF_A_LIBRARY else None)] += count
    return counts
