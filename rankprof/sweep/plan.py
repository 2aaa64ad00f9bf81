"""What a sweep file asks for. `docs/sweep.md` gives its keys."""

from __future__ import annotations

import itertools
import math
import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from rankprof.analysis.predicting.job import Choice
from rankprof.analysis.runs.layout import AXES, Layout
from rankprof.commands import BadInput
from rankprof.sweep.model_table import KEYS as MODEL_KEYS
from rankprof.sweep.model_table import read_model
from rankprof.sweep.toml_file import TomlFile

_TOP = (
    "command",
    "recompute_arguments",
    "ranks",
    "iterations",
    "max_iterations",
    "time_limit_s",
    "memory_limit",
    "capture",
    "grid",
    "model",
    "env",
)
_GRID = (*AXES, "recompute", "micro_batch")
_DIVIDED = {"layers": "pp", "heads": "tp", "experts": "ep", "sequence": "cp"}  # each with the axis that must divide it
_PLACES = {
    **dict.fromkeys(_TOP, "above the first [table]"),
    **dict.fromkeys(_GRID, "under [grid]"),
    **dict.fromkeys(MODEL_KEYS, "under [model]"),
}
_FIELDS = (*_GRID, "ranks", "config")
_FIELD = re.compile(r"(?<!\$)\{(\w+)\}")
_SHELL_WORDS = {"|", "||", "&&", "&", ";", ">", ">>", "<", "2>&1"}
_MOST_LAYOUTS = 100_000


class Grid(NamedTuple):
    choices: list[Choice]
    skipped: dict[str, str]  # why, by label
    ranks: int | None
    model: dict[str, Any]
    memory_limit_bytes: int | None


class Config(NamedTuple):
    layout: Choice
    command: list[str]
    env: dict[str, str]


class Plan(NamedTuple):
    folder: Path  # in which the command runs
    grid: Grid
    configs: list[Config]
    iterations: int
    max_iterations: int  # for leaders that are too close to call
    time_limit_s: float
    capture: bool = False  # each config's kernels, after its timed iterations


def parse_size(text: str) -> int:
    found = re.fullmatch(r"\s*(\d{1,15}(?:\.\d+)?)\s*([kmgt])(i?)b\s*", text, re.IGNORECASE)
    if found is None:
        raise ValueError(f'{text!r} is not a size with its unit, such as "60 GiB"')
    unit: int = (1024 if found[3] else 1000) ** (1 + "kmgt".index(found[2].lower()))
    return round(float(found[1]) * unit)


def limit_of(grid: Grid, option: str | None) -> int | None:
    """The text of `--memory-limit` goes before the file's limit."""
    try:
        return grid.memory_limit_bytes if option is None else parse_size(option)
    except ValueError as error:
        raise BadInput(f"--memory-limit: {error}") from None


def read_grid(path: Path) -> Grid:
    """For a prediction, which needs no command."""
    file = TomlFile(path)
    return _grid(file, _top(file, "grid"))[0]


def read_plan(path: Path) -> Plan:
    file = TomlFile(path)
    top = _top(file, "command", "grid")
    command, extra = (_arguments(file, key, top.get(key, [])) for key in ("command", "recompute_arguments"))
    env = _env(file, top.get("env", {}))
    grid, varied = _grid(file, top)
    _check_used(file, varied, command, extra, env)
    configs = []
    for choice in grid.choices:
        recomputes = int(bool(choice.layout.recomputes))
        values = {"ep": 1, **choice.layout.sizes, "ranks": choice.ranks(), "config": choice.label}
        values.update(recompute=recomputes, micro_batch=choice.micro_batch or grid.model.get("micro_batch", 1))
        arguments = [_filled(each, values) for each in command + extra * recomputes]
        configs.append(Config(choice, arguments, {name: _filled(value, values) for name, value in env.items()}))
    defaults = {"iterations": 5, "max_iterations": 80, "time_limit_s": 900}
    iterations, most, limit_s = (file.count(key, top.get(key, usual)) for key, usual in defaults.items())
    if type(capture := top.get("capture", False)) is not bool:
        raise file.error("capture", f"capture must be true or false, not {capture!r}")
    return Plan(path.resolve().parent, grid, configs, iterations, most, limit_s, capture)


def _top(file: TomlFile, *needed: str) -> dict[str, Any]:
    top = file.table("", file.content, _TOP, _PLACES)
    for key in needed:
        if key not in top:
            raise file.error(key, f"it has no {key}")
    return top


def _grid(file: TomlFile, top: dict[str, Any]) -> tuple[Grid, list[str]]:
    """With the keys that have several values."""
    grid = {key: _choices(file, key, value) for key, value in file.table("grid", top["grid"], _GRID, _PLACES).items()}
    model = read_model(file, file.table("model", top.get("model", {}), MODEL_KEYS, _PLACES))
    ranks = file.count("ranks", top["ranks"]) if "ranks" in top else None
    if math.prod(map(len, grid.values())) > _MOST_LAYOUTS:
        raise file.error("grid", f"the grid has over {_MOST_LAYOUTS:,} layouts")
    reasons = {choice: _impossible(choice, ranks, model) for choice in _points(grid, ranks)}
    skipped = {choice.label: reason for choice, reason in reasons.items() if reason}
    if len(skipped) == len(reasons):
        raise file.error("grid", "no layout of the grid is possible; {}: {}".format(*next(iter(skipped.items()))))
    try:
        limit_bytes = parse_size(str(top["memory_limit"])) if "memory_limit" in top else None
    except ValueError as error:
        raise file.error("memory_limit", str(error)) from None
    choices = [choice for choice, reason in reasons.items() if not reason]
    return Grid(choices, skipped, ranks, model, limit_bytes), [key for key, values in grid.items() if len(values) > 1]


def _choices(file: TomlFile, key: str, value: Any) -> list[int]:
    values = value if isinstance(value, list) else [value]
    if not values:
        raise file.error(key, f"{key} has no values")
    if key != "recompute":
        return list(dict.fromkeys(file.count(key, each) for each in values))
    words = {"true": 1, "rc": 1, "1": 1, "false": 0, "norc": 0, "0": 0}
    if bad := [each for each in values if str(each).lower() not in words]:
        raise file.error(key, f"recompute takes true and false, not {bad[0]!r}")
    return list(dict.fromkeys(words[str(each).lower()] for each in values))


def _arguments(file: TomlFile, key: str, value: Any) -> list[str]:
    if isinstance(value, str):
        try:
            value = shlex.split(value.replace("\\\n", " ").replace("\xa0", " "))
        except ValueError as error:
            raise file.error(key, f"{key} cannot be split into arguments: {str(error).lower()}") from None
        if word := next((each for each in value if each in _SHELL_WORDS), None):
            raise file.error(key, f"{key} is not run by a shell, so {word} cannot work; put that in a script")
    if not isinstance(value, list) or any(type(each) not in (str, int, float) for each in value):
        raise file.error(key, f"{key} must be a string or a list of strings")
    if key == "command" and not value:
        raise file.error(key, "command is empty")
    if key == "command" and re.match(r"\w+=", str(value[0])):
        raise file.error(key, "command must start with a program; variables belong under [env]")
    return [_checked(file, key, str(each)) for each in value]


def _env(file: TomlFile, table: Any) -> dict[str, str]:
    if not isinstance(table, dict):
        raise file.error("env", "env must be a table, headed [env]")
    for name, value in table.items():
        if name in _TOP:
            raise file.error(name, f"{name} belongs above the first [table]")
        if type(value) not in (str, int, float) or not re.fullmatch(r"[^=\0]+", name):
            raise file.error(name, f"the variable {name} must have a plain name, and a string or a number as its value")
    return {name: _checked(file, name, str(value)) for name, value in table.items()}


def _checked(file: TomlFile, key: str, text: str) -> str:
    if unknown := [name for name in _FIELD.findall(text) if name.lower() not in _FIELDS]:
        raise file.error(
            key, f"there is no {{{unknown[0]}}}; choose from {', '.join(f'{{{name}}}' for name in _FIELDS)}"
        )
    if "\0" in text:
        raise file.error(key, f"{key} holds a null character")
    return text


def _check_used(file: TomlFile, varied: list[str], command: list[str], extra: list[str], env: dict[str, str]) -> None:
    """Otherwise one job would run under many labels. A job takes whichever ranks are left for dp."""
    used = {name.lower() for text in (*command, *env.values()) for name in _FIELD.findall(text)}
    used |= {"dp", *(["recompute"] if extra else [])}
    for key in varied:
        if not used & {key, "config"}:
            also = ", and there are no recompute_arguments" if key == "recompute" else ""
            raise file.error(key, f"{key} varies, but the command has no {{{key}}}{also}")


def _filled(text: str, values: dict[str, Any]) -> str:
    return _FIELD.sub(lambda found: str(values[found[1].lower()]), text)


def _points(grid: dict[str, list[int]], ranks: int | None) -> Iterator[Choice]:
    """A label has `ep` and `mb` only if the grid has."""
    axes = [axis for axis in AXES if axis != "ep" or axis in grid]
    for *sizes, recomputes in itertools.product(*(grid.get(axis, [1]) for axis in axes), grid.get("recompute", [0])):
        layout = Layout.of(dict(zip(axes, sizes)), bool(recomputes))
        if "dp" not in grid and ranks is not None:
            layout = layout._replace(dp=max(1, ranks // layout.ranks()))
        yield from [Choice(layout, size) for size in grid.get("micro_batch", ())] or [Choice(layout)]


def _impossible(choice: Choice, ranks: int | None, model: dict[str, Any]) -> str | None:
    if ranks is not None and choice.ranks() != ranks:
        return f"it needs {choice.ranks()} ranks, not {ranks}"
    sizes = choice.layout.sizes
    uneven = (key for key, axis in _DIVIDED.items() if model.get(key, 0) % sizes.get(axis, 1))
    if key := next(uneven, None):
        return f"{_DIVIDED[key]} does not divide {key} = {model[key]}"
    at_once = choice.ranks(("dp", "ep")) * (choice.micro_batch or model.get("micro_batch", 1))
    if model.get("global_batch", 0) % at_once:
        return f"replicas x micro_batch does not divide global_batch = {model['global_batch']}"
    return None
