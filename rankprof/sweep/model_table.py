"""A sweep file's `[model]`, with the Hugging Face `config.json` that it may name."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from rankprof.analysis.predicting.hugging_face import shape_in
from rankprof.analysis.predicting.job import BATCHES, SWITCHES, WORDS, Job, contradictions
from rankprof.commands import BadInput
from rankprof.sweep.toml_file import TomlFile

KEYS = (*Job._fields, "config")
_MOST_BYTES = 16 << 20


def read_model(file: TomlFile, table: dict[str, Any]) -> dict[str, Any]:
    """The table's own keys go before the config's."""
    model = {key: _value(file, key, value) for key, value in table.items() if key != "config"}
    if all(key in model for key in BATCHES):
        raise file.error("micro_batches", "give global_batch or micro_batches, not both")
    for key, cause in contradictions(model):
        raise file.error(key, cause)
    if "config" not in table:
        return model
    if not isinstance(table["config"], str) or "\0" in table["config"]:
        raise file.error("config", "config must be the path of a config.json, in quotes")
    try:
        return {**read_config(file.path.parent / os.path.expanduser(table["config"])), **model}
    except BadInput as error:
        raise file.error("config", str(error)) from None


def read_config(path: Path) -> dict[str, Any]:
    """The path may be that of the model's folder."""
    try:
        path = path / "config.json" if path.is_dir() else path
        with path.open("rb") as file:
            if len(content := file.read(_MOST_BYTES + 1)) > _MOST_BYTES:
                raise BadInput(f"{path} is over {_MOST_BYTES >> 20} MiB, so it is no config.json")
        config = json.loads(content)
    except OSError as error:
        raise BadInput(f"{path} cannot be read: {error.strerror}") from None
    except json.JSONDecodeError as error:
        raise BadInput(f"{path}, line {error.lineno}: this is not JSON ({error.msg.lower()})") from None
    except (ValueError, RecursionError):
        raise BadInput(f"{path} is not JSON in UTF-8") from None
    if not isinstance(config, dict) or "model_type" not in config:
        raise BadInput(f"{path} has no model_type, so it is no Hugging Face config.json")
    return shape_in(config)


def _value(file: TomlFile, key: str, value: Any) -> Any:
    word = str(value).strip().lower()
    if key in SWITCHES:
        if word not in ("true", "false"):
            raise file.error(key, f"{key} takes true or false, not {value!r}")
        return word == "true"
    if key in WORDS:
        if word not in WORDS[key]:
            raise file.error(key, f"{key} cannot be {value!r}; choose from {', '.join(WORDS[key])}")
        return word
    return file.count(key, value)
