"""Holds what a command prints under `--json` to that command's schema."""

import functools
import importlib.util
import json

from rankprof.exporters.files.json_schema import schema_of


@functools.cache
def validator(command):
    import jsonschema

    return jsonschema.Draft202012Validator(schema_of(command))


def _refuse(constant):
    raise ValueError(f"{constant} is not JSON")


def parsed(command, text):
    """The environments of the frameworks lack jsonschema, so there the text is only parsed."""
    found = json.loads(text, parse_constant=_refuse)
    if importlib.util.find_spec("jsonschema") is not None:
        errors = [each for error in validator(command).iter_errors(found) for each in error.context or [error]]
        assert not errors, "\n".join(f"{each.json_path}: {each.message[:200]}" for each in errors)
    return found
