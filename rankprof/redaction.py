"""Keeps credentials out of the files that people share: records, reports, pages and a sweep's results."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator
from typing import Any

REDACTED = "<redacted>"

_SECRET_WORDS = r"token|secrets?|password|passwd|pwd|passphrase|credentials?|auth|authorization|cookie|signature|sig"
# Most words count only at a name's end, so `hf_token` holds a secret, and `tokenizer` and `max_tokens` do not.
_SECRET_NAME = re.compile(
    rf"(^|_)({_SECRET_WORDS}|pass|pat|dsn|\w*_key|(api|access|secret|private)?key)$|token$|passw(or)?d|webhook"
    r"|(^|_)(secret|(hf|auth|access|api)_token|(api|access)_?keys?)(_|$)"
)
_HARMLESS_NAME = re.compile(r"(^|_)(pad|eos|bos|unk|sep|cls|mask|eod)_token$|^(old)?pwd$")
# What comes before a value: `name=`, `"name": "`, `--name ` or `'--name', '`. "Missing key: x" is only prose.
_BEFORE_VALUE = re.compile(
    r"""(?<![\w-])(?:(?i:(?<=api[ ])|(?<=access[ ])|(?<=secret[ ]))|(?!key:[ ]|pass:[ ]))(?:
          (?P<option>--[\w-]{1,100})(?:[ ]+|["'],[ ]?["'])(?!-)
        | (?P<name>[\w-]{1,100})["']?[ ]?[=:][ ]?(?:b?["'])?(?:(?:Bearer|Basic|Token)[ ])?
        )""",
    re.VERBOSE,
)
_VALUE = re.compile(r"""(?<=["'])[^"'\n]+|[^\s"'&,;]+""")
_KNOWN_FORMS = re.compile(
    r"""(?<=://)(?:[^\s/@:]{1,99}:(?![0-9]+/)[^\s"']{1,999}|[^\s/@]{1,999})(?=@)   # a URL's user and password
      | (?<=Bearer[ ])[\w.~+/=-]{8,}
      | (?<![A-Za-z0-9])(?:
            (?:hf|gh[pousr]|github_pat|wandb_v1|npm|[sr]k_live)_\w{16,}
          | (?:sk|glpat|xox[abprs]|pypi|nvapi)-[\w-]{16,}
          | (?:AKIA|ASIA|LTAI)[A-Za-z0-9]{12,} | AIza[\w-]{30,}
          | (?<![_-])eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*               # a JSON web token
        )
      | -----BEGIN[ A-Z]*PRIVATE[ ]KEY-----[^-]*""",
    re.VERBOSE,
)
# How `subprocess` words its errors. Any argument may be a credential, so only the program's name is kept.
_COMMAND = re.compile(
    r"""Command '[\[(]?(?:\w+\()?["']?(?:\w+=\S*\s+)*(?P<program>[^\s"',]*).*?"""
    r"""(?:' (?=returned non-zero|died with|timed out after)|\Z)""",
    re.DOTALL,
)
_LONG_WORD = re.compile(r"[A-Za-z0-9]{20,}")
_SYLLABLE = re.compile(r"[A-Z]?[a-z]+|[A-Z]|[0-9]+")
_SHORTEST_SECRET = 6  # characters; a shorter value would also be found where it means something else
_MAX_MESSAGE_LENGTH = 20_000


def is_secret_name(name: str) -> bool:
    words = re.sub(r"[^a-z0-9]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()).strip("_0123456789")
    return _SECRET_NAME.search(words) is not None and _HARMLESS_NAME.search(words) is None


def _named_values(text: str) -> Iterator[re.Match[str]]:
    """The values that follow a secret's name, as in `token=...` or `--api-key ...`."""
    end = 0
    for before in _BEFORE_VALUE.finditer(text):
        if before.end() >= end and is_secret_name(before["option"] or before["name"]):
            value = _VALUE.match(text, before.end())
            if value is not None:
                end = value.end()
                yield value


def secrets_in(variables: dict[str, str], arguments: list[str]) -> list[str]:
    """The values that a process was given under a secret's name."""
    values = [value.strip() for name, value in variables.items() if is_secret_name(name)]
    values += (found[0] for found in _named_values(" ".join(arguments)))
    return [value for value in values if len(value) >= _SHORTEST_SECRET]


def own_secrets() -> list[str]:
    return secrets_in(dict(os.environ), sys.argv)


def redact_text(text: str, secrets: list[str]) -> str:
    """Takes out the given values, and whatever is named or formed like a credential."""
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, REDACTED)
    text = _KNOWN_FORMS.sub(REDACTED, text)
    edges = [0, *(edge for value in _named_values(text) for edge in value.span()), len(text)]
    return REDACTED.join(text[start:end] for start, end in zip(edges[::2], edges[1::2]))


def redact_message(message: str, secrets: list[str]) -> str:
    """An error's text can hold anything, so it also loses commands' arguments and random-looking words."""
    message = _COMMAND.sub(r"Command '\g<program> ...' ", message[:_MAX_MESSAGE_LENGTH])
    return _LONG_WORD.sub(_unless_readable, redact_text(message, secrets))


def _unless_readable(word: re.Match[str]) -> str:
    """A class's name, such as `Wav2Vec2ForSequenceClassification`, has longer syllables than a random word."""
    readable = len(word[0]) > 3.2 * len(_SYLLABLE.findall(word[0])) and not re.fullmatch("[0-9a-f]{32,}", word[0])
    return word[0] if readable else REDACTED


def redact_meta(value: Any, secrets: list[str], name: str = "") -> Any:
    """For plain JSON values. Numbers such as `loss_per_token=0.1` stay, unless the name is that of a password."""
    if value and is_secret_name(name) and (type(value) not in (bool, int, float) or "passw" in name.lower()):
        return REDACTED
    if isinstance(value, dict):
        return {key: redact_meta(item, secrets, key) for key, item in value.items()}
    if isinstance(value, list):
        after = ["", *(item if isinstance(item, str) and item.startswith("--") else "" for item in value)]
        return [redact_meta(item, secrets, option) for item, option in zip(value, after)]
    return redact_text(value, secrets) if isinstance(value, str) else value


def error_text(message: str) -> str:
    """A message for the record. A long one keeps its end too, where a worker's traceback has the cause."""
    text = redact_message(message, own_secrets())
    return text if len(text) <= 2000 else f"{text[:1000]}\n...\n{text[-995:]}"
