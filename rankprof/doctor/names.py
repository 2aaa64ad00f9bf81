"""Prints the state of the table of private names. It imports every framework that is installed, so it runs apart."""

from __future__ import annotations

import collections
import contextlib
import importlib
import io
import sys
from collections.abc import Iterator

from rankprof.exporters.terminal.console import lines_of, table
from rankprof.hooks.core.upstream import MISSING, NOT_LOADED, ON_OBJECTS, PRESENT, TABLE, losses


def _import_all() -> None:
    for module in dict.fromkeys(name.module for name in TABLE):
        # A framework may fail to import in any way, and print much. Its names then count as not loaded.
        with contextlib.suppress(Exception), contextlib.redirect_stdout(io.StringIO()):
            importlib.import_module(module)


def _summary() -> Iterator[str]:
    counts: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for name in TABLE:
        if name.package not in ("sys", "threading") and name.state != NOT_LOADED:
            counts[name.package][name.state] += 1
    rows = [["private names in", "present", "missing", "checked in the job"]]
    rows += [
        [package, *(str(own[state]) for state in (PRESENT, MISSING, ON_OBJECTS))] for package, own in counts.items()
    ]
    yield from lines_of([table(rows[0], rows[1:])])
    yield from (f"{MISSING}: rankprof cannot record {feature}, as {cause}" for feature, cause in losses().items())


def _every_name() -> list[str]:
    rows = [["state", "rankprof", "name", "seen in", "needed for"]]
    for name in TABLE:
        rows.append([name.state, "patches" if name.patched else "uses", name.text, " ".join(name.seen), name.feature])
    return lines_of([table(rows[0], rows[1:], left=range(5))])


if __name__ == "__main__":
    _import_all()
    print("\n".join(_every_name() if sys.argv[1:] else _summary()))
