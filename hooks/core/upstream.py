"""Checks the table in `upstream.txt` against the packages that are loaded. It imports none of them."""

from __future__ import annotations

import functools
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

# The features that must ask before they start. Any other just never sees the call that it waits for.
ANYTHING = "anything"
MODULES_BACKWARD = "the backward time of modules"
STORE = "the run's id in the job's store"
TRANSFERS = "transfers, waits or ring steps"
BUCKETS = "each of DDP's buckets"
FUNCTIONAL = "functional collectives"
CAPTURES = "captures"
FLOPS = "FLOPs"

PRESENT, MISSING, NOT_LOADED = "present", "MISSING", "not loaded"
NOT_EXPECTED, ON_OBJECTS = "absent", "checked in the job"


def loaded(module: str, *attributes: str) -> Any:
    """Something in a module that the job has imported, or None. We import no framework ourselves."""
    found: Any = sys.modules.get(module)
    for attribute in attributes:
        found = getattr(found, attribute, None)
    return found


class Name(NamedTuple):
    feature: str
    patched: bool
    optional: bool
    seen: list[str]
    module: str
    paths: list[str]  # from the module; any one will do

    @property
    def package(self) -> str:
        return self.module.partition(".")[0]

    @property
    def text(self) -> str:
        return self.paths[0] if self.paths[0].startswith("torch.") else f"{self.module}.{self.paths[0]}"

    @property
    def state(self) -> str:
        if self._loaded is None or (self.paths[0].startswith("_cuda_") and not loaded("torch.version", "cuda")):
            return NOT_LOADED
        if "()" in self.paths[0]:
            return ON_OBJECTS
        if any(map(self._exists, self.paths)):
            return PRESENT
        older = self.package == "torch" and loaded("torch", "__version__") < self.seen[0]
        return NOT_EXPECTED if self.optional or older else MISSING

    @property
    def _loaded(self) -> Any:
        """MindSpeed fills `sys.modules` with empty stand-ins for TransformerEngine, and those have no loader."""
        module = "__main__" if loaded("__main__", "__spec__", "name") == self.module else self.module
        is_real = "._C" in module or module == "torch.ops" or loaded(module, "__spec__", "loader")
        return loaded(module) if is_real else None

    def _exists(self, path: str) -> bool:
        found = self._loaded
        for attribute in path.split("."):
            if not hasattr(found, attribute):
                return False
            found = getattr(found, attribute)
        return True


def _read_table() -> Iterator[Name]:
    feature = ""
    for line in Path(__file__).with_suffix(".txt").read_text().splitlines():
        if line.startswith(" "):
            how, seen, module, names = re.split(r"  +", line.strip())
            for name in names.split():
                owner, _, members = name.rstrip("}").partition("{")
                for each in [f"{owner}.{member}" for member in members.split(",")] if members else [name]:
                    yield Name(feature, "patches" in how, "?" in how, seen.split(), module, each.split("|"))
        elif line and not line.startswith("#"):
            feature = line


TABLE = tuple(_read_table())
PATCHED = {path.rpartition(".")[2] for name in TABLE if name.patched for path in name.paths}


@functools.cache
def has(feature: str) -> bool:
    """Ask only once the feature's packages are loaded."""
    return all(name.state != MISSING for name in TABLE if name.feature == feature)


def losses(feature: str | None = None) -> dict[str, str]:
    """Each feature that is off, with the cause."""
    missing = (name for name in TABLE if feature in (None, name.feature) and name.state == MISSING)
    return {name.feature: f"this {name.package} has no {name.text}" for name in missing}
