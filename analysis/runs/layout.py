"""How a job is spread over its ranks."""

from __future__ import annotations

import math
import re
from typing import NamedTuple

AXES = ("dp", "tp", "ep", "pp", "cp")


class Layout(NamedTuple):
    """What is not known is None."""

    dp: int | None = None
    tp: int | None = None
    ep: int | None = None
    pp: int | None = None
    cp: int | None = None
    recomputes: bool | None = None

    @classmethod
    def named_in(cls, label: str) -> Layout:
        """As much as a label that a user wrote says."""
        named = dict(re.findall(rf"(?<![a-z])({'|'.join(AXES)})([1-9][0-9]{{0,8}})(?![0-9])", label.lower()))
        ending = re.search(r"(?<![A-Za-z])(no)?RC(?![A-Za-z])", label)
        return cls.of({axis: int(size) for axis, size in named.items()}, None if ending is None else not ending[1])

    @classmethod
    def of(cls, sizes: dict[str, int], recomputes: bool | None) -> Layout:
        return cls._make([*map(sizes.get, AXES), recomputes])

    @property
    def sizes(self) -> dict[str, int]:
        """Of the axes that are known."""
        return {axis: size for axis, size in zip(AXES, self) if size is not None}

    def ranks(self, axes: tuple[str, ...] = AXES) -> int:
        return math.prod(self.sizes.get(axis, 1) for axis in axes)

    @property
    def label(self) -> str:
        ending = [] if self.recomputes is None else ["RC" if self.recomputes else "noRC"]
        return "-".join([*(f"{axis}{size}" for axis, size in self.sizes.items()), *ending])
