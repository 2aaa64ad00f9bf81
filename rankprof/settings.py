"""Settings from arguments, where a bad one raises, and from variables, where a bad one warns."""

from __future__ import annotations

import difflib
import math
import numbers
import operator
import os
import re
from collections.abc import Mapping
from typing import Any, Callable, NamedTuple

from rankprof.schema import MAX_CAPTURED
from rankprof.text import encodable, say_once

SWITCH = "RANKPROF"
DEFAULT_DIR = "rankprof-runs"
_MAX_COUNT = 10**15
_MAX_META_DEPTH = 16
_TRUTH = {"1": True, "true": True, "yes": True, "on": True, "0": False, "false": False, "no": False, "off": False}


class Settings(NamedTuple):
    """Each field but `meta` has a variable: `RANKPROF_` and its name in capitals."""

    dir: str = DEFAULT_DIR
    config: str | None = None
    warmup: int = 2
    barrier: bool = False
    ring: bool = True
    module_depth: int = 0
    markers: bool = False
    capture: tuple[int, int] | None = None  # the first and last iteration
    prometheus: str | None = None
    meta: Mapping[str, Any] = {}


def check_text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, not {type(value).__name__}")
    if not value:
        raise ValueError(f"{name} must not be empty")
    return value


def check_count(name: str, value: Any, least: int = 0) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    if not least <= value <= _MAX_COUNT:
        raise ValueError(f"{name} must be from {least} to {_MAX_COUNT:.0e}, not {value!r}")
    return operator.index(value)


def check_amount(name: str, value: Any) -> Any:
    """Whole floats, such as 8e3, become integers."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} must be finite and not negative, not {value!r}")
    return int(float(value)) if float(value).is_integer() else value


def check_flag(name: str, value: object) -> bool:
    if value not in (True, False):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def check_meta(meta: object) -> dict[str, Any]:
    """Returns a copy that JSON can hold. Values of other types, such as a dtype, become their text."""
    if not isinstance(meta, Mapping):
        raise TypeError(f"meta must be a mapping, not {type(meta).__name__}")
    plain = {encodable(check_text("a key of meta", key)): _plain(value, 0) for key, value in meta.items()}
    if "pp_size" in meta:
        plain["pp_size"] = check_count('meta["pp_size"]', meta["pp_size"], least=1)
    return plain


def _plain(value: Any, depth: int) -> Any:
    if depth > _MAX_META_DEPTH:
        raise ValueError(f"meta is nested more than {_MAX_META_DEPTH} deep")
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, int) and abs(value) < 2**63:
        return int(value)
    if isinstance(value, float) and math.isfinite(value):
        return float(value)
    if isinstance(value, (list, tuple)):
        return [_plain(item, depth + 1) for item in value]
    if isinstance(value, Mapping):
        return {encodable(str(key)): _plain(item, depth + 1) for key, item in value.items()}
    if type(value).__module__ == "numpy" and hasattr(value, "tolist"):
        return _plain(value.tolist(), depth + 1)
    return encodable(str(value))


def _parse_flag(text: str) -> bool:
    word = text.lower()
    if word in _TRUTH:
        return _TRUTH[word]
    close = difflib.get_close_matches(word, _TRUTH, n=1, cutoff=0.5)
    raise ValueError(f"is neither 1 nor 0; the nearest valid value is {int(_TRUTH[close[0]]) if close else 1}")


def _parse_count(text: str) -> int:
    try:
        return check_count("", int(text))
    except ValueError:
        pass
    try:
        nearest = round(min(max(float(text), 0), _MAX_COUNT))
    except ValueError:
        nearest = 0
    raise ValueError(f"is not a whole number from 0 up; the nearest valid value is {nearest}")


def parse_range(text: str) -> tuple[int, int]:
    """`10-12`, or `10` alone. A dash may have come through a word processor."""
    found = re.fullmatch(r"\s*([0-9]{1,15})\s*(?:[-\u2010-\u2015\u2212]\s*([0-9]{1,15})\s*)?", text)
    numbers = sorted(map(int, re.findall(r"[0-9]{1,15}", text))) or [10, 12]
    if found is None or int(found[1]) > int(found[2] or found[1]):
        raise ValueError(f"is not a number or a rising range; the nearest valid value is {numbers[0]}-{numbers[-1]}")
    return numbers[0], numbers[-1]


def _parse_capture(text: str) -> tuple[int, int]:
    first, last = parse_range(text)
    if last > (most := first + MAX_CAPTURED - 1):
        raise ValueError(f"is over {MAX_CAPTURED} iterations; the nearest valid value is {first}-{most}")
    return first, last


_PARSERS: dict[str, Callable[[str], Any]] = {
    "dir": os.path.expanduser,
    "config": str,
    "warmup": _parse_count,
    "barrier": _parse_flag,
    "ring": _parse_flag,
    "module_depth": _parse_count,
    "markers": _parse_flag,
    "capture": _parse_capture,
    "prometheus": os.path.expanduser,
}
VARIABLES = {f"{SWITCH}_{field.upper()}": field for field in _PARSERS}


def _read(variable: str, parse: Callable[[str], Any]) -> Any:
    """Returns None for a variable that is unset, blank or bad."""
    text = os.environ.get(variable, "").strip()  # a launch script saved on Windows leaves a carriage return
    if not text:
        return None
    try:
        return parse(text)
    except ValueError as error:
        say_once(f"ignoring {variable}={text!r}, which {error}")
        return None


def switch() -> bool | None:
    """True under `RANKPROF=1`, False under `RANKPROF=0`, and otherwise None."""
    value: bool | None = _read(SWITCH, _parse_flag)
    return value


def with_variables(settings: Settings) -> Settings:
    """A variable wins over its argument, so that a launch can change a setting without an edit."""
    known = [SWITCH, *VARIABLES]
    for name in list(os.environ):
        if name.upper().startswith(SWITCH) and name not in known:
            nearest = difflib.get_close_matches(name.upper(), known, n=1, cutoff=0)[0]
            say_once(f"ignoring {name}, which is not a setting; the nearest is {nearest}")
    given = {field: _read(variable, _PARSERS[field]) for variable, field in VARIABLES.items()}
    return settings._replace(**{field: value for field, value in given.items() if value is not None})
