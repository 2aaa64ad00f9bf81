"""`rankprof predict --json`, with a line for each layout."""

from __future__ import annotations

import json
from collections.abc import Iterator

from rankprof.analysis.predicting.results import Predicted, Prediction
from rankprof.exporters.json_types.prediction import LayoutFigures, PredictionBasis


def render(prediction: Prediction) -> Iterator[str]:
    about: PredictionBasis = {
        "calibrated": prediction.memory_configs > 0,
        "learnt_from": {"memory": prediction.memory_configs, "time": prediction.time_configs},
        "limit_bytes": prediction.limit_bytes,
        "notes": prediction.notes,
    }
    yield json.dumps(about)[:-1] + ',\n "layouts": ['
    for place, layout in enumerate(prediction.layouts):
        yield ",\n  " if place else "\n  "
        yield from _layout(layout)
    yield f'],\n "refused": {json.dumps(prediction.refused)}}}\n'


def _layout(layout: Predicted) -> Iterator[str]:
    time, parts_ns = layout.iteration_ns, layout.parts_ns
    entries: LayoutFigures = {
        "config": layout.config,
        "measured": layout.memory_is_measured and (layout.time_is_measured or time is None),
        "fits": layout.fits,
        "near_limit": layout.is_near_limit,
        "ran_out": layout.ran_out,
        "iteration_ms": None if time is None else round(time.value) / 1e6,
        "iteration_ms_interval": None if time is None else [round(time.least) / 1e6, round(time.most) / 1e6],
        "parts_ms": None if parts_ns is None else {name: round(ns) / 1e6 for name, ns in parts_ns.items()},
        "parts_bytes": {name: round(size) for name, size in layout.parts_bytes.items()},
    }
    yield json.dumps(entries)[:-1]
    # A large grid has millions of ranks. Those of a stage are alike, so their text is made once and repeated.
    peaks = [f"{peak:.0f}," * layout.ranks_per_stage for peak, _, _ in layout.stages_bytes]
    intervals = [f"[{least:.0f},{most:.0f}]," * layout.ranks_per_stage for _, least, most in layout.stages_bytes]
    for key, stages in (("peak_bytes", peaks), ("peak_bytes_interval", intervals)):
        yield from (f', "{key}": [', *stages[:-1], stages[-1][:-1], "]")
    yield "}"
