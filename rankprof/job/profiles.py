"""A profile is one `with rankprof.profile():` block, or a process under `RANKPROF=1`. It records one run or several."""

from __future__ import annotations

import enum
import os
import time
import weakref
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rankprof.schema import CLOSED_FOLDER
from rankprof.settings import Settings

if TYPE_CHECKING:
    from rankprof.loading import LoadedRun

_OTHER_RANKS_WAIT_S = 5.0


class Cause(enum.Enum):
    """Why a run ends."""

    END_OF_BLOCK = enum.auto()  # of a `profile()`, or of a notebook's cell
    EXIT = enum.auto()
    TAKEN_OVER = enum.auto()  # by a `profile()`
    NEW_RUN = enum.auto()


class Profile:
    def __init__(self, settings: Settings, automatic: bool) -> None:
        self.settings, self.automatic = settings, automatic
        self.watched: list[tuple[weakref.ref[Any], str | None]] = []
        self.ended: list[tuple[Path, int]] = []  # each run's folder and world size
        self.root: Path | None = None  # of its first run. The job may change directory before the next, as under Hydra
        self.is_running = False
        self.runs_begun = self.short_runs_in_a_row = 0


class Results:
    """What `with rankprof.profile() as run` gives. After the block, it has the attributes of its last run."""

    def __init__(self, profile: Profile) -> None:
        self._profile = profile
        self._runs: dict[Path, LoadedRun] = {}

    @property
    def folder(self) -> Path:
        return self._ended()[-1][0]

    @property
    def runs(self) -> list[LoadedRun]:
        """There are several if the block trained several models, one after another."""
        return [self._load(*each) for each in self._ended()]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._load(*self._ended()[-1]), name)

    def __repr__(self) -> str:
        has_results = self._profile.ended and not self._profile.is_running
        return repr(self._load(*self._ended()[-1])) if has_results else "<rankprof profile with no results>"

    def _ended(self) -> list[tuple[Path, int]]:
        if self._profile.is_running:
            raise ValueError("a profile has results only after its block; inside it, use rankprof.metrics()")
        if not self._profile.ended:
            raise ValueError("this profile recorded nothing: it was off, inside another, or could not write")
        return self._profile.ended

    def _load(self, folder: Path, world_size: int) -> LoadedRun:
        from rankprof.loading import load_one

        if folder not in self._runs:
            deadline = time.monotonic() + _OTHER_RANKS_WAIT_S
            while len(os.listdir(folder / CLOSED_FOLDER)) < world_size and time.monotonic() < deadline:
                time.sleep(0.02)
            self._runs[folder] = load_one([folder])
        return self._runs[folder]
