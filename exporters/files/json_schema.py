"""`rankprof schema`: the JSON Schema of a command's `--json`, made from its types."""

from __future__ import annotations

from typing import Any

import msgspec

from rankprof.exporters.json_types import common, comparison, findings, jobs, kernels, prediction, report

OUTPUTS = {
    "report": (report.RunReport, report.TraceReport),
    "compare": (comparison.RunComparison, comparison.TraceComparison),
    "predict": (prediction.Prediction,),
    "goodput": (jobs.Goodput,),
    "list": (jobs.RunList,),
}
_TYPES = {
    name: each
    for module in (common, comparison, findings, jobs, kernels, prediction, report)
    for name, each in vars(module).items()
    if isinstance(each, type)
}


def schema_of(command: str) -> dict[str, Any]:
    forms, definitions = msgspec.json.schema_components(OUTPUTS[command])
    for name, definition in definitions.items():
        # msgspec sorts the keys of a TypedDict by name, and allows others beside them.
        definition["properties"] = {key: definition["properties"][key] for key in _TYPES[name].__annotations__}
        definition["additionalProperties"] = False
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": f"rankprof {command} --json",
        **(forms[0] if len(forms) == 1 else {"oneOf": list(forms)}),
        "$defs": definitions,
    }
