"""CSV cells that stay text."""

from __future__ import annotations

_FORMULA_STARTS = ("=", "+", "-", "@", "\uff1d", "\uff0b", "\uff0d", "\uff20")


def cell(text: str) -> str:
    """A leading apostrophe keeps a spreadsheet from running the text as a formula."""
    if text.lstrip().startswith(_FORMULA_STARTS) or text.startswith(("\t", "\r")):
        text = f"'{text}"
    # The csv module leaves a carriage return unquoted in a file with LF line ends, before Python 3.13.
    if any(char in text for char in ',"\r\n'):
        text = '"{}"'.format(text.replace('"', '""'))
    return text
