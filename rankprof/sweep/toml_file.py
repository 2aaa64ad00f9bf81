"""Reads a TOML file, and says on which line a mistake is."""

from __future__ import annotations

import difflib
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rankprof.commands import BadInput

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_MAX_CHARACTERS = 1 << 20
_HINTS = {
    r"[\u201c\u201d\u2018\u2019]": "it has curly quotes; use straight ones",
    r"\xa0": "it has a non-breaking space, as text from a web page may; type a plain one",
    r"[=\[,]\s*(?!true\b|false\b)(?i:true|false|yes|no|on|off)\b": "write true or false, in lower case",
    r'"[^"]*\\[^"btnfr\\]': "a backslash in double quotes starts an escape; use single quotes",
    r"^\s*[\w-]+\s*:": "write = in place of :",
    r"=\s*\d+\s*,": "put a list in square brackets",
    r"=\s*(\d+\s*)?[A-Za-z{]": "put text in quotes",
}


def _folded(key: str) -> str:
    return re.sub(r"[\s-]+", "_", key.strip().lower())


class TomlFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with path.open(encoding="utf-8-sig") as file:
                text = file.read(_MAX_CHARACTERS + 1)
        except OSError as error:
            raise BadInput(f"{path} cannot be read: {error.strerror}") from None
        except UnicodeDecodeError:
            raise BadInput(f"{path} is not UTF-8; save it as that") from None
        if len(text) > _MAX_CHARACTERS:
            raise BadInput(f"{path} is over {_MAX_CHARACTERS >> 20} MiB, so it is no sweep file")
        self._lines = text.split("\n")
        try:
            self.content: dict[str, Any] = tomllib.loads(text)
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            raise self._syntax_error(str(error)) from None

    def _syntax_error(self, message: str) -> BadInput:
        found = re.search(r" \(at (?:line (\d+).*|end of document)\)", message)
        number = int(found[1]) if found and found[1] else len("\n".join(self._lines).rstrip().split("\n"))
        line, cause = self._lines[number - 1], message[: found.start()] if found else message
        hint = next((f": {hint}" for pattern, hint in _HINTS.items() if re.search(pattern, line)), "")
        return BadInput(f"{self.path}, line {number}: this is not TOML ({cause[:100].lower()}){hint}")

    def error(self, key: str, cause: str, last: bool = False) -> BadInput:
        name = "[-_ ]+".join(map(re.escape, _folded(key).split("_")))
        pattern = re.compile(rf"""^[^#]*?(^|[\[{{,.])\s*["']?{name}["']?\s*[=\].]""", re.IGNORECASE)
        numbers = [number for number, line in enumerate(self._lines, 1) if pattern.search(line)]
        return BadInput(f"{self.path}{f', line {numbers[-last]}' if numbers else ''}: {cause}")

    def count(self, key: str, value: Any) -> int:
        if isinstance(value, str) and re.fullmatch(r"\s*[0-9]{1,9}\s*", value):
            value = int(value)
        if type(value) not in (int, float) or not 1 <= value <= 10**9 or value != int(value):
            raise self.error(key, f"{key} must be a whole number from 1 up, not {value!r}")
        return int(value)

    def table(self, name: str, content: Any, keys: Sequence[str], elsewhere: Mapping[str, str]) -> dict[str, Any]:
        """With its keys in lower case. `elsewhere` says where other keys belong."""
        if not isinstance(content, dict):
            raise self.error(name, f"{name} must be a table, headed [{name}]")
        table: dict[str, Any] = {}
        for written, value in content.items():
            key = _folded(written)
            if key in table:
                raise self.error(written, f"{key} is given twice", last=True)
            if key not in keys:
                nearest = difflib.get_close_matches(key, [*keys, *elsewhere], n=1, cutoff=0.5)
                advice = f"did you mean {nearest[0]}?" if nearest else f"choose from {', '.join(keys)}"
                cause = (
                    f"{written} belongs {elsewhere[key]}"
                    if key in elsewhere
                    else f"there is no key {written}; {advice}"
                )
                raise self.error(written, cause)
            table[key] = value
        return table
