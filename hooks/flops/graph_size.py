"""Notices a change in what an iteration runs, such as unfrozen layers or a penalty that comes now and then.

The sizes of the inputs do not show that. The numbers of autograd's nodes and of its runs do, and they cost nothing.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch

NODES, BACKWARDS = "nodes", "backwards"
_LEAST_CHANGE = 0.02


class GraphSize:
    """Of one iteration. Autograd numbers each thread's nodes apart, so only the training thread may call it."""

    def __init__(self) -> None:
        self._counts = {NODES: 0, BACKWARDS: 0}
        self._forwards = self._elements = 0
        self._first_node: int | None = None  # since the last backward

    def saw_forward(self, elements: int) -> None:
        """Call this for a forward that has gradients, with the size of its input."""
        self._forwards, self._elements = self._forwards + 1, self._elements + elements
        if self._first_node is None:
            self._first_node = torch._C._autograd._get_sequence_nr()

    def saw_backward(self) -> None:
        self._counts[BACKWARDS] += 1
        if self._first_node is not None:
            self._counts[NODES] += torch._C._autograd._get_sequence_nr() - self._first_node
        self._first_node = None

    def changes_since(self, first: GraphSize) -> Iterator[tuple[str, float]]:
        """Gives features for a fit."""
        for name in self._counts if self._forwards else ():
            now, before = (each._counts[name] / max(each._forwards, 1) for each in (self, first))
            if abs(now - before) > _LEAST_CHANGE * before:
                yield name, (now - before) * self._elements
