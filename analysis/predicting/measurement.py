"""What was measured of one config."""

from __future__ import annotations

import dataclasses
import re
from typing import Any

from rankprof.analysis.predicting.job import Choice
from rankprof.analysis.runs.layout import AXES, Layout

_WORD = re.compile(rf"({'|'.join(AXES)}|mb)([1-9][0-9]{{0,5}})|(no)?rc")


@dataclasses.dataclass
class Measurement:
    """Sizes are by pipeline stage. A table gives only the peaks and the iteration's time."""

    choice: Choice
    source: str  # a run's folder, or a file and a line
    peaks_bytes: dict[int, float] = dataclasses.field(default_factory=dict)
    iteration_ns: float | None = None
    described: dict[str, Any] = dataclasses.field(default_factory=dict)  # what the record says, by keys of `[model]`
    ran_out: bool = False
    needed_bytes: dict[int, float] = dataclasses.field(default_factory=dict)  # when it ran out of memory
    # Weights, gradients and the optimizer's state.
    state_bytes: dict[int, tuple[int | None, ...]] = dataclasses.field(default_factory=dict)
    reserved_bytes: int | None = None  # the most on any rank
    capacity_bytes: int | None = None  # that the allocator could reserve
    # Means over the ranks.
    working_ns: float | None = None  # in the model and the optimizer, without waits for transfers
    optimizer_ns: float | None = None
    on_wire_ns: float | None = None


def choice_named(label: str, ranks: int | None) -> Choice:
    """Raises ValueError. An axis that is left out has size 1, but `dp` then takes the rest of the `ranks`."""
    sizes: dict[str, int] = {}
    for word in re.split(r"[-_\u2010-\u2015]", label.lower()):
        if (found := _WORD.fullmatch(word)) is None:
            raise ValueError(f"{word[:40]!r} is no part of a label such as dp2-tp1-pp4-cp1-RC")
        if (name := found[1] or "RC") in sizes:
            raise ValueError(f"it has {name} twice")
        sizes[name] = int(found[2]) if found[1] else not found[3]
    if "RC" not in sizes:
        raise ValueError("it has neither RC nor noRC, so it does not say whether the job recomputed")
    layout = Layout.of({"tp": 1, "pp": 1, "cp": 1, **sizes}, bool(sizes["RC"]))
    if layout.dp is None:
        if ranks is None or ranks % layout.ranks():
            raise ValueError("it has no dp, and the sweep file's ranks do not settle that")
        layout = layout._replace(dp=ranks // layout.ranks())
    return Choice(layout, sizes.get("mb"))
