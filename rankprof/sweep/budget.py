"""`sweep --budget`: learns from each run, and chooses the next."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from rankprof.analysis.predicting.budget import next_pick, smallest_by_layout
from rankprof.analysis.predicting.from_runs import measurement_of
from rankprof.analysis.predicting.job import NEEDED, Choice, Refusal
from rankprof.analysis.predicting.measurement import Measurement
from rankprof.analysis.predicting.predictor import Predictor
from rankprof.analysis.runs.folders import find_runs
from rankprof.analysis.wording import size_text, time_text
from rankprof.commands import BadInput
from rankprof.schema import OUT_OF_MEMORY
from rankprof.sweep.plan import Config, Plan
from rankprof.sweep.trial import OK, Trial
from rankprof.text import say


class Budget:
    """`trials` is the sweep's own, by label. Those from before count, so a resumed sweep keeps to the same budget."""

    def __init__(self, plan: Plan, folder: Path, limit_bytes: int | None, trials: dict[str, Trial]) -> None:
        self._grid, self._folder, self._limit_bytes, self._trials = plan.grid, folder, limit_bytes, trials
        self._configs = {config.layout: config for config in plan.configs}
        self._measured: dict[str, Measurement | None] = {}

    def configs(self, most: int) -> Iterator[Config]:
        """The caller runs each, and adds its trial, before it asks for the next."""
        while (left := min(most, len(self._configs)) - len(self._trials)) > 0:
            tried = {choice for choice in self._configs if choice.label in self._trials}
            try:
                predictor = self._predictor()
            except Refusal as error:
                kept = "; the sweep goes on from the configs that ran, with a budget or without" * bool(tried)
                raise BadInput(f"--budget cannot choose a config, as {error}{kept}") from None
            if predictor is None:
                pick = smallest_by_layout([choice for choice in self._configs if choice not in tried])
            elif (found := next_pick(predictor, self._grid.choices, tried, left)) is not None:
                pick = found
            else:
                say("stopping under the budget, as no other config is both safe to run and likely to win")
                return
            say(f"{pick.choice.label} {pick.why}")
            yield self._configs[pick.choice]

    def reasons(self) -> dict[str, str]:
        """For each config that was not run, what is predicted of it."""
        left: list[Choice] = [choice for choice in self._configs if choice.label not in self._trials]
        try:
            predictor = self._predictor() if left else None
        except Refusal as error:  # the budget is spent, and what it measured still stands
            say(f"nothing is predicted of the other configs, as {error}")
            return {}
        if predictor is None:
            return {}
        reasons = {choice.label: reason for choice in left if (reason := predictor.why_not(choice))}
        possible = [choice for choice in left if choice.label not in reasons]
        for each in predictor.predict(possible).layouts if possible else ():
            time = "" if each.iteration_ns is None else f"{time_text(each.iteration_ns.value)} and "
            doubt = ", which may not fit" if each.is_near_limit else ", which does not fit" * (each.fits is False)
            reasons[each.config] = f"predicted: {time}{size_text(each.peak_bytes.value)}{doubt}"
        return reasons

    def _predictor(self) -> Predictor | None:
        """None as long as a run may yet tell the model's shape."""
        for label, trial in self._trials.items():
            if label not in self._measured:
                self._measured[label] = self._measurement(label, trial)
        measurements = [each for each in self._measured.values() if each is not None]
        # The job is what its records say that it is.
        said = {key for each in measurements for key in each.described}
        given = {key: value for key, value in self._grid.model.items() if key not in said}
        has_trained = any(trial.status == OK for trial in self._trials.values())
        if not has_trained and not said.union(given).issuperset(NEEDED):
            return None
        return Predictor(given, measurements, self._limit_bytes)

    def _measurement(self, label: str, trial: Trial) -> Measurement | None:
        is_of_use = trial.run is not None and trial.status in (OK, OUT_OF_MEMORY)
        for run in find_runs([self._folder / label / str(trial.run)]).runs if is_of_use else ():
            try:
                return measurement_of(run)
            except Refusal as error:
                say(f"nothing is learnt from {label}, as {error}")
        return None
