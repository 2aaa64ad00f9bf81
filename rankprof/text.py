"""Keeps users' text as text, and says things on standard error."""

from __future__ import annotations

import contextlib
import sys
import unicodedata


def encodable(text: str) -> str:
    """Spells out lone surrogates, which UTF-8 cannot hold."""
    return text.encode("utf-8", "backslashreplace").decode()


def one_line(text: str) -> str:
    """Spells out whatever would break a line or command a terminal."""
    if text.isprintable():
        return text
    return "".join(ascii(char)[1:-1] if _commands(char) else char for char in text)


def _commands(char: str) -> bool:
    reorders = "\u202a" <= char <= "\u202e" or "\u2066" <= char <= "\u2069"
    return reorders or unicodedata.category(char) in ("Cc", "Cs", "Zl", "Zp")


def say(*lines: str) -> None:
    """Writes one message. It is no `warnings.warn`, which a job's filters could turn into an error."""
    with contextlib.suppress(OSError, ValueError, AttributeError):  # standard error may be closed, or None
        sys.stderr.write("rankprof: " + "\n".join(map(one_line, lines)) + "\n")
        sys.stderr.flush()


_said: set[str] = set()


def say_once(message: str) -> None:
    if message not in _said:
        _said.add(message)
        say(message)
