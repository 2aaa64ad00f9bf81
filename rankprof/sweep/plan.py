"""What a sweep file asks for. `docs/deciding.md` gives its keys."""

from __future__ import annotations

import itertools
import math
import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from rankprof.analysis.runs.layout import AXES, Layout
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
_GRID = (*AXES, "recompute")
_MODEL = {"layers": "pp", "heads": "tp", "experts": "ep", "sequence": "cp"}  # each with the axis that must divide it
_FIELDS = (*_GRID, "ranks", "config")
_FIELD = re.compile(r"(?<!\$)\{(\w+)\}")
_SHELL_WORDS = {"|", "||", "&&", "&", ";", ">", ">>", "<", "2>&1"}
_MOST_LAYOUTS = 100_000


class Config(NamedTuple):
    layout: Layout
    command: list[str]
    env: dict[str, str]


class Plan(NamedTuple):
    folder: Path  # in which the command runs
    configs: list[Config]
    skipped: dict[str, str]  # why, by label
    iterations: int
    max_iterations: int  # for leaders that are too close to call
    time_limit_s: float
    memory_limit_bytes: int | None
    capture: bool = False  # each config's kernels, after its timed iterations


def parse_size(text: str) -> int:
    found = re.fullmatch(r"\s*(\d{1,15}(?:\.\d+)?)\s*([kmgt])(i?)b\s*", text, re.IGNORECASE)
    if found is None:
        raise ValueError(f'{text!r} is not a size with its unit, such as "60 GiB"')
    unit: int = (1024 if found[3] else 1000) ** (1 + "kmgt".index(found[2].lower()))
    return round(float(found[1]) * unit)


def read_plan(path: Path) -> Plan:
    file = TomlFile(path)
    places = {
        **dict.fromkeys(_TOP, "above the first [table]"),
        **dict.fromkeys(_GRID, "under [grid]"),
        **dict.fromkeys(_MODEL, "under [model]"),
    }
    top = file.table("", file.content, _TOP, places)
    for key in ("command", "grid"):
        if key not in top:
            raise file.error(key, f"it has no {key}")
    grid = {key: _choices(file, key, value) for key, value in file.table("grid", top["grid"], _GRID, places).items()}
    model = {
        key: _count(file, key, value)
        for key, value in file.table("model", top.get("model", {}), list(_MODEL), places).items()
    }
    ranks = _count(file, "ranks", top["ranks"]) if "ranks" in top else None
    command, extra = (_arguments(file, key, top.get(key, [])) for key in ("command", "recompute_arguments"))
    env = _env(file, top.get("env", {}))
    _check_used(file, grid, command, extra, env)
    configs, skipped = {}, {}
    for layout in _layouts(grid, ranks):
        if reason := _impossible(layout, ranks, model):
            skipped[layout.label] = reason
        else:
            values = {"ep": 1, **layout.sizes, "ranks": layout.ranks(), "config": layout.label}
            values["recompute"] = int(bool(layout.recomputes))
            arguments = [_filled(each, values) for each in command + extra * bool(layout.recomputes)]
            configs[layout] = Config(layout, arguments, {name: _filled(value, values) for name, value in env.items()})
    if not configs:
        raise file.error("grid", "no layout of the grid is possible; {}: {}".format(*next(iter(skipped.items()))))
    defaults = {"iterations": 5, "max_iterations": 80, "time_limit_s": 900}
    iterations, most, limit_s = (_count(file, key, top.get(key, usual)) for key, usual in defaults.items())
    try:
        limit_bytes = parse_size(str(top["memory_limit"])) if "memory_limit" in top else None
    except ValueError as error:
        raise file.error("memory_limit", str(error)) from None
    if type(capture := top.get("capture", False)) is not bool:
        raise file.error("capture", f"capture must be true or false, not {capture!r}")
    return Plan(path.resolve().parent, list(configs.values()), skipped, iterations, most, limit_s, limit_bytes, capture)


def _count(file: TomlFile, key: str, value: Any) -> int:
    if isinstance(value, str) and re.fullmatch(r"\s*[0-9]{1,9}\s*", value):
        value = int(value)
    if type(value) not in (int, float) or not 1 <= value <= 10**9 or value != int(value):
        raise file.error(key, f"{key} must be a whole number from 1 up, not {value!r}")
    return int(value)


def _choices(file: TomlFile, key: str, value: Any) -> list[int]:
    values = value if isinstance(value, list) else [value]
    if not values:
        raise file.error(key, f"{key} has no values")
    if key != "recompute":
        return list(dict.fromkeys(_count(file, key, each) for each in values))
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


def _check_used(
    file: TomlFile, grid: dict[str, list[int]], command: list[str], extra: list[str], env: dict[str, str]
) -> None:
    """Otherwise one job would run under many labels. A job takes whichever ranks are left for dp."""
    if math.prod(map(len, grid.values())) > _MOST_LAYOUTS:
        raise file.error("grid", f"the grid has over {_MOST_LAYOUTS:,} layouts")
    used = {name.lower() for text in (*command, *env.values()) for name in _FIELD.findall(text)}
    used |= {"dp", *(["recompute"] if extra else [])}
    for key, values in grid.items():
        if len(values) > 1 and not used & {key, "config"}:
            also = ", and there are no recompute_arguments" if key == "recompute" else ""
            raise file.error(key, f"{key} varies, but the command has no {{{key}}}{also}")


def _filled(text: str, values: dict[str, Any]) -> str:
    return _FIELD.sub(lambda found: str(values[found[1].lower()]), text)


def _layouts(grid: dict[str, list[int]], ranks: int | None) -> Iterator[Layout]:
    """A label has `ep` only if the grid has."""
    axes = [axis for axis in AXES if axis != "ep" or axis in grid]
    for *sizes, recomputes in itertools.product(*(grid.get(axis, [1]) for axis in axes), grid.get("recompute", [0])):
        layout = Layout.of(dict(zip(axes, sizes)), bool(recomputes))
        yield layout if "dp" in grid or ranks is None else layout._replace(dp=max(1, ranks // layout.ranks()))


def _impossible(layout: Layout, ranks: int | None, model: dict[str, int]) -> str | None:
    if ranks is not None and layout.ranks() != ranks:
        return f"it needs {layout.ranks()} ranks, not {ranks}"
    uneven = (key for key, size in model.items() if size % layout.ranks((_MODEL[key],)))
    return next((f"{_MODEL[key]} does not divide {key} = {model[key]}" for key in uneven), None)
