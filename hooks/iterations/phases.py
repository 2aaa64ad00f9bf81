"""The phases of a run, such as `train` and `eval`, and the facts that are recorded about each."""

from __future__ import annotations

import itertools

from rankprof.hooks.core.guard import guarded
from rankprof.hooks.record.recorder import Recorder
from rankprof.hooks.timing.iteration import Phase
from rankprof.schema import OTHER_PHASES

MAX_PHASES = 256


class Phases:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.by_name: dict[str, Phase] = {}
        self._facts: dict[str, dict[str, object]] = {}

    def get(self, name: str, in_background: bool = False) -> Phase:
        """A phase's iterations are written in order, so the training thread shares no phase with other threads."""
        phase = self.by_name.get(name)
        if phase is None:
            name = name if len(self.by_name) < MAX_PHASES else OTHER_PHASES
            return self.by_name.setdefault(name, Phase(name, self._recorder.settings.warmup, in_background))
        if phase.in_background == in_background or name == OTHER_PHASES:
            return phase
        return self.get(f"{name} ({'other threads' if in_background else 'training thread'})", in_background)

    @guarded
    def unused_name(self, name: str) -> str:
        """The name, or a numbered form of it if the run has such a phase already."""
        numbered = (f"{name}#{number}" for number in itertools.count(2))
        unused = next(each for each in itertools.chain([name], numbered) if each not in self.by_name)
        if unused != name:
            self.set_fact(unused, "name", name)
        return unused

    def discard(self, name: str) -> None:
        if (phase := self.by_name.pop(name, None)) is not None:
            phase.is_discarded = True
            self._facts = {other: facts for other, facts in self._facts.items() if other != name}
            self._recorder.set_fact("phases", self._facts)

    def set_fact(self, name: str, key: str, value: object) -> None:
        if name in self.by_name or len(self.by_name) < MAX_PHASES:
            self._facts = {**self._facts, name: {**self._facts.get(name, {}), key: value}}
            self._recorder.set_fact("phases", self._facts)
