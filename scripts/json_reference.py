"""Writes the tables of docs/json.md from the types in exporters/json_types. The text above them stays.

$(scripts/environment cpu)/python scripts/json_reference.py
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rankprof.exporters.files.json_schema import OUTPUTS, schema_of

PAGE = Path(__file__).resolve().parents[1] / "docs" / "json.md"
MARK = "<!-- scripts/json_reference.py writes the rest of this page. -->\n"

Schema = dict[str, Any]


def type_text(schema: Schema) -> str:
    if "enum" in schema:
        return " or ".join(f"`{json.dumps(each)}`" for each in schema["enum"])
    if "$ref" in schema:
        name = schema["$ref"].rpartition("/")[2]
        return f"[{name}](#{name.lower()})"
    if "anyOf" in schema:
        return " or ".join(sorted(map(type_text, schema["anyOf"]), key=lambda text: text == "null"))
    if schema.get("type") == "array":
        return f"list of {type_text(schema['items'])}"
    if schema.get("type") == "object":
        inner = type_text(schema["additionalProperties"])
        return f"map to ({inner})" if " or " in inner else f"map to {inner}"
    return str(schema.get("type", "any"))


def section(name: str, definitions: dict[str, Schema], written: set[str]) -> Iterator[str]:
    """An object's table, and then those of the objects inside it that have none yet."""
    if name in written:
        return
    written.add(name)
    definition, rows = definitions[name], []
    for key, value in definition["properties"].items():
        optional = "" if key in definition["required"] else " (optional)"
        rows.append(f"| `{key}`{optional} | {type_text(value)} | {value['description']} |")
    yield f"### {name}"
    yield definition["description"]
    yield "\n".join(["| Key | Type | Meaning |", "|---|---|---|", *rows])
    for inner in re.findall(r"#/\$defs/(\w+)", json.dumps(definition)):
        yield from section(inner, definitions, written)


def page() -> str:
    blocks: list[str] = []
    written: set[str] = set()
    for command, forms in OUTPUTS.items():
        blocks.append(f"## rankprof {command}")
        for form in forms:
            blocks += section(form.__name__, schema_of(command)["$defs"], written)
    return PAGE.read_text().partition(MARK)[0] + "\n\n".join([MARK.strip(), *blocks]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
