"""Settings from arguments, where a bad one raises, and from variables, where a bad one warns."""

from __future__ import annotations

import contextlib
import difflib
import math
import numbers
import operator
import os
import re
from collections.abc import Mapping
from typing import Any, Callable, NamedTuple

from rankprof.redaction import own_secrets, redact_meta
from rankprof.schema import CAPTURE_EXTRAS, MAX_CAPTURED
from rankprof.text import encodable, say_once

SWITCH = "RANKPROF"
DEFAULT_DIR = "rankprof-runs"
AUTO_CAPTURE = ()  # no iterations are chosen beforehand
_MAX_COUNT = 10**15
_MAX_META_DEPTH = 16
_MAX_META_SIZE = 1_000_000  # characters of text, where any other value counts as ten
_ON, _OFF = ("1", "true", "yes", "on"), ("0", "false", "no", "off")


class Settings(NamedTuple):
    """Each field but `meta` has a variable: `RANKPROF_` and its name in capitals."""

    dir: str = DEFAULT_DIR
    config: str | None = None
    warmup: int = 2
    barrier: bool = False
    ring: bool = True
    module_depth: int = 0
    markers: bool = False
    capture: tuple[int, ...] | None = None  # the first and last iteration, or `AUTO_CAPTURE`
    capture_with: tuple[str, ...] = ()
    prometheus: str | None = None
    stacks: bool = True
    memory_history: bool = False
    peak_tflops: float | None = None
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
    """Returns a copy that JSON can hold, without secrets. Values of other types, such as a dtype, become their text."""
    if not isinstance(meta, Mapping):
        raise TypeError(f"meta must be a mapping, not {type(meta).__name__}")
    for key in meta:
        check_text("a key of meta", key)
    plain: dict[str, Any] = redact_meta(_MetaCopier().copy(meta, 0), own_secrets())
    if "pp_size" in meta:
        plain["pp_size"] = check_count('meta["pp_size"]', meta["pp_size"], least=1)
    return plain


class _MetaCopier:
    """It counts as it copies, so that a huge value is refused before it is read whole."""

    def __init__(self) -> None:
        self._size = 0

    def _count(self, size: int) -> None:
        self._size += size
        if self._size > _MAX_META_SIZE:
            raise ValueError(f"meta is too large: it may hold {_MAX_META_SIZE:,} characters, or a tenth as many values")

    def copy(self, value: Any, depth: int) -> Any:
        if depth > _MAX_META_DEPTH + 1:
            raise ValueError(f"meta is nested more than {_MAX_META_DEPTH} deep")
        if isinstance(value, Mapping):
            self._count(10 * len(value))
            return {self.copy(str(key), depth): self.copy(item, depth + 1) for key, item in value.items()}
        if isinstance(value, (list, tuple)):
            self._count(10 * len(value))
            return [self.copy(item, depth + 1) for item in value]
        if type(value).__module__ == "numpy" and hasattr(value, "tolist"):
            self._count(value.size)
            return self.copy(value.tolist(), depth + 1)
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, int) and abs(value) < 2**63:
            return int(value)
        if isinstance(value, float) and math.isfinite(value):
            return float(value)
        text = str(value)
        self._count(len(text))
        return encodable(text)


def _parse_flag(text: str) -> bool:
    if text.lower() not in (*_ON, *_OFF):
        raise ValueError(f"must be one of {', '.join(_ON)} to turn it on, or one of {', '.join(_OFF)} to turn it off")
    return text.lower() in _ON


def _parse_count(text: str) -> int:
    with contextlib.suppress(ValueError):
        return check_count("", int(text))
    raise ValueError("must be a whole number from 0 up")


def _parse_tflops(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 1e-6 <= float(text) <= 1e6:
            return float(text)
    raise ValueError("must be one device's peak in TFLOP/s, as a plain number such as 312")


def parse_range(text: str) -> tuple[int, int]:
    """`10-12`, or `10` alone. A dash may have come through a word processor."""
    found = re.fullmatch(r"\s*([0-9]{1,15})\s*(?:[-\u2010-\u2015\u2212]\s*([0-9]{1,15})\s*)?", text)
    if found is None or int(found[1]) > int(found[2] or found[1]):
        raise ValueError("must be a number or a rising range, such as 10 or 10-12")
    return int(found[1]), int(found[2] or found[1])


def _means_nothing(text: str) -> bool:
    """Whether a word that stands for a range or a folder says that the user wants none."""
    return text.lower() in ("false", "no", "off", "none", "null", "disable", "disabled")


def _parse_extras(text: str) -> tuple[str, ...]:
    words = set() if _means_nothing(text) else set(text.lower().replace(",", " ").split())
    if not words <= set(CAPTURE_EXTRAS):
        raise ValueError("must be shapes, stacks or shapes,stacks")
    return tuple(sorted(words))


def _parse_capture(text: str) -> tuple[int, ...] | None:
    if _means_nothing(text):
        return None
    if text.lower() == "auto":
        return AUTO_CAPTURE
    try:
        first, last = parse_range(text)
    except ValueError as error:
        raise ValueError(f"{error}, or auto") from None
    if last - first >= MAX_CAPTURED:
        raise ValueError(f"must span at most {MAX_CAPTURED} iterations")
    return first, last


def _parse_folder(text: str) -> str:
    if _means_nothing(text) or text.lower() in (*_ON[1:], "enable", "enabled"):
        raise ValueError(f"must name a folder; for one that has this name, write ./{text}")
    return os.path.expanduser(text)


def _parse_prometheus(text: str) -> str | None:
    if text == "1":
        raise ValueError("must name a folder; for one that has this name, write ./1")
    return None if text == "0" or _means_nothing(text) else _parse_folder(text)


_PARSERS: dict[str, Callable[[str], Any]] = {
    "dir": _parse_folder,
    "config": str,
    "warmup": _parse_count,
    "barrier": _parse_flag,
    "ring": _parse_flag,
    "module_depth": _parse_count,
    "markers": _parse_flag,
    "capture": _parse_capture,
    "capture_with": _parse_extras,
    "prometheus": _parse_prometheus,
    "stacks": _parse_flag,
    "memory_history": _parse_flag,
    "peak_tflops": _parse_tflops,
}
VARIABLES = {f"{SWITCH}_{field.upper()}": field for field in _PARSERS}
ROLE = f"{SWITCH}_ROLE"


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


def peak_tflops() -> float | None:
    """For a command, which may be given the peak that a job was not."""
    value: float | None = _read(f"{SWITCH}_PEAK_TFLOPS", _parse_tflops)
    return value


def role() -> str | None:
    """It is no setting of a profile, since a script may set it late, once it knows its rank."""
    value: str | None = _read(ROLE, lambda text: encodable(text[:100]))
    return value


def with_variables(settings: Settings) -> Settings:
    """A variable wins over its argument, so that a launch can change a setting without an edit."""
    known = [SWITCH, ROLE, *VARIABLES]
    for name in list(os.environ):
        if name.upper().startswith(SWITCH) and name not in known:
            nearest = difflib.get_close_matches(name.upper(), known, n=1, cutoff=0)[0]
            say_once(f"ignoring {name}, which is not a setting; the nearest is {nearest}")
    given = {field: _read(variable, _PARSERS[field]) for variable, field in VARIABLES.items()}
    return settings._replace(**{field: value for field, value in given.items() if value is not None})
