"""Takes folders, users' names, hosts' names and addresses out of a report's text, so that it can be shared.

A run may come from another machine and another user, so the names are learnt from the run as well as from this process.
"""

from __future__ import annotations

import contextlib
import getpass
import ipaddress
import os
import re
import socket
from collections.abc import Iterable
from pathlib import Path

_FOLDER = r"""[^\s/\\:,;"'`()\[\]<>|=]+"""
_FOLDER_WITH_SPACES = rf"{_FOLDER}(?:[ ]{_FOLDER}){{0,3}}"
_SOURCE = r"\.(?:py|pyx|ipynb|cc|cpp|cu|cuh|c|h|hpp)\b"
_PATH = re.compile(
    rf"""(?<![\w.~/\\)\]-])(?:
          (?:~[\w.-]*|\.{{0,3}}|[A-Za-z]:|[a-z0-9]+:/)[/\\]+(?:{_FOLDER_WITH_SPACES}[/\\]+)*(?:{_FOLDER})?  # or a URL
        | (?:{_FOLDER}[/\\])+{_FOLDER}(?:{_SOURCE}|\.(?:jsonl?|gz)\b)  # relative
        )""",
    re.VERBOSE,
)
_SHOWN_FILE = re.compile(rf"(?:.*{_SOURCE}|rank-\d+\.jsonl)")
_LIBRARY = re.compile(r"(?:^|-packages/)((?:torch|torch_npu|transformers|deepspeed|rankprof)/.*)")
_USER = re.compile(
    rf"(?:[/\\](?i:homes?\d*|users?|u|people|scratch)[/\\]+|torchinductor_|pytest-of-|(?<![\w/])~(?=[a-z][\w.-]*/))"
    rf"({_FOLDER_WITH_SPACES}(?=[/\\])|{_FOLDER})"
)
_COMMON_FOLDERS = {"code", "data", "model", "models", "runs", "shared", "tmp", "train", "training", "work"}
# As torch.profiler's handler and Ascend's profiler name their files: the host, and then the process id.
_HOST_OF_TRACE = re.compile(r"(.+?)_\d+(?:\.\d+\.pt\.trace\.json|_\d{14,}_ascend_pt)")
_ADDRESS = re.compile(
    r"""(?<![\w.-])(?:
          [\w.-]+@[\w.-]+\w
        | \d{1,3}(?:\.\d{1,3}){3}(?!\w|\.\d)
        | [a-z][a-z0-9-]*(?:\.[a-z0-9-]+)*\.(?:local|internal|lan|localdomain)(?!\w|\.\w)
        | [a-z][a-z0-9-]*(?:\.[a-z][a-z0-9-]*)+\.(?:com|org|net|edu|gov|io|ai|cn|uk|de|fr|ch|jp)(?!\w|\.\w)
        | (?<=\()[a-z][\w.-]*(?=,[ ]\d{4,5}\))        # as torch's store gives its server
        | (?<=\[)[a-z][\w.-]*(?=\]:\d)                # as gloo gives a peer
        | (?![\w.-]*SOURCE)[a-z][\w.-]*(?=:\d{4,5}\b)  # before a port
        )""".replace("SOURCE", _SOURCE),
    re.VERBOSE,
)
_IPV6 = re.compile(r"(?<![\w:])[0-9a-fA-F]{0,4}(?::[0-9a-fA-F]{0,4}){2,7}(?![\w:])")
_SHORTEST_INSIDE_A_WORD = 5  # a shorter name is taken out only where it stands by itself
_HEAD_BYTES = 1 << 20
_MOST_CHARACTERS = 4000


def head_of(path: Path) -> str:
    """The start of a record, which has the job's settings and the paths of its code."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        return file.read(_HEAD_BYTES).decode(errors="replace")
    return ""


class Anonymiser:
    def __init__(self, hosts: Iterable[str], run_ids: Iterable[str], paths: Iterable[Path], texts: Iterable[str]):
        """`paths` are the files that were read. Users' names are looked for in those, and in `texts`."""
        paths = list(paths)
        self._paths = _any_of(text for path in paths for text in (str(path), path.name) if not _is_plain(text))
        self._runs = _any_of(run_ids, "(?<=run )(?:{})(?!\\w)")
        of_traces = (found[1] for path in paths for part in path.parts if (found := _HOST_OF_TRACE.match(part)))
        numbered = enumerate(dict.fromkeys([*hosts, *of_traces, socket.gethostname()]), 1)
        self._names = {
            name.lower(): f"HOST{number}" for number, host in numbered for name in (host, host.partition(".")[0])
        }
        homes = [os.path.expanduser("~"), *(str(path.absolute()) for path in paths), *texts]
        users = {found[1] for text in homes for found in _USER.finditer(text)} - _COMMON_FOLDERS
        with contextlib.suppress(KeyError, OSError):  # in a container, the user may have no name
            users.add(getpass.getuser())
        for name in (name for user in users for name in (user, *user.split())):
            self._names.setdefault(name.lower(), "USER")
        # A name that is a number would match figures.
        patterns = {_pattern_of(name) for name in sorted(self._names) if re.search(r"[^\W\d]", name)}
        self._name = re.compile("|".join(sorted(patterns, key=lambda each: (-len(each), each))) or "(?!)", re.I)

    def __call__(self, text: str) -> str:
        text = self._runs.sub("RUN", self._paths.sub(_file_only, text)[:_MOST_CHARACTERS])
        text = _PATH.sub(_file_only, text)
        text = _ADDRESS.sub(lambda found: self._names.get(found[0].lower(), "ADDRESS"), _IPV6.sub(_unless_ipv6, text))
        return self._name.sub(lambda found: self._names.get(found[0].lower(), "NAME"), text)


def _is_plain(path: str) -> bool:
    """Such a word may also be one of the report's."""
    return re.fullmatch(r"[a-zA-Z]*|[\d.]*", path) is not None


def _any_of(texts: Iterable[str], form: str = r"(?<![\w/.-])(?:{})(?![\w/])") -> re.Pattern[str]:
    return re.compile(form.format("|".join(map(re.escape, sorted(set(texts), key=len, reverse=True))) or "(?!)"))


def _pattern_of(name: str) -> str:
    """A name with a number stands for its neighbours too, such as the host of a rank that left no record."""
    pattern = re.sub(r"\d+", r"\\d+", re.escape(name))
    return pattern if len(name) >= _SHORTEST_INSIDE_A_WORD else rf"(?<![^\W_]){pattern}(?![^\W\d_])"


def _file_only(path: re.Match[str]) -> str:
    """Source code keeps its file's name, and a well-known library's its place in the package."""
    text = path[0].rstrip(".")
    name, stop = re.split(r"[/\\]", text)[-1], path[0][len(text) :]
    if not text.strip("/\\"):
        return path[0]
    if not _SHOWN_FILE.fullmatch(name):
        return f"PATH{stop}"
    return (name if (inside := _LIBRARY.search(text)) is None else inside[1]) + stop


def _unless_ipv6(found: re.Match[str]) -> str:
    try:
        return found[0] if ipaddress.IPv6Address(found[0]).is_unspecified else "ADDRESS"
    except ValueError:
        return found[0]
