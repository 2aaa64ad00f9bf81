"""Which datasets gave the latest batch, and which phase each dataset feeds. A dataset is known by its id."""

from __future__ import annotations

import collections

from rankprof.hooks.timing.marks import Mark
from rankprof.schema import EVAL, TRAIN

_MAX_DATASETS = 1000
_NO_LOADER = 0


class Passes:
    """How many batches a dataset has given in its current pass, and in the last that it finished."""

    given = last_length = 0
    has_ended = False

    def note(self, new_pass: bool, exhausted: bool) -> None:
        if new_pass or (self.has_ended and not exhausted):
            self.given = 0
        self.given += not (new_pass or exhausted)
        self.has_ended = exhausted
        if exhausted:
            self.last_length = self.given


class Batches:
    def __init__(self) -> None:
        self.phase_of: dict[int, str] = {}
        self._sources: dict[int, Mark | None] = {}  # of the latest batch, each with the mark at which it was asked
        self._used = False  # a model has run since the latest fetch
        self._unused: dict[int, int] = {}  # batches that a loader's current pass has given, and no model has run on
        self._prefetched: set[int] = set()  # the job fetches from these before it has used their last batch
        self.latest = _NO_LOADER  # the dataset that was last fetched from
        self._training_batch_waits = False  # it has been fetched, and no model has trained since
        self._follows_training = False  # a model trained on the batch before it, in the same pass
        self._passes: dict[int, Passes] = collections.defaultdict(Passes)
        self._trained_on: int | None = None  # the dataset of the latest training forward

    @property
    def progress(self) -> tuple[int | None, bool]:
        """A heartbeat's `batches` and `data_ended`. Any thread may ask."""
        passes = None if self._trained_on is None else self._passes.get(self._trained_on)
        return (None, False) if passes is None else (max(passes.given, passes.last_length), passes.has_ended)

    def fetched(self, dataset: int, began: Mark | None, new_pass: bool, exhausted: bool) -> None:
        if self._used:
            self._sources, self._used, self._follows_training = {}, False, not self._training_batch_waits
        self._follows_training &= not new_pass
        if len(self._unused) > _MAX_DATASETS:
            self.phase_of, self._unused, self._prefetched = {}, {}, set()
            self._passes.clear()
        self._passes[dataset].note(new_pass, exhausted)
        self.latest = dataset
        self._training_batch_waits |= not (new_pass or exhausted) and self.phase_of.get(dataset) == TRAIN
        self._unused[dataset] = 0 if new_pass else self._unused.get(dataset, 0) + (not exhausted)
        if self._unused[dataset] > 1:
            self._prefetched.add(dataset)
        elif new_pass:
            self._prefetched.discard(dataset)
        # A job that fetches ahead has yet to evaluate its last batch when the pass ends.
        if exhausted and self.phase_of.get(dataset) == EVAL and not self._unused[dataset]:
            self._sources.pop(dataset, None)
        elif len(self._sources) < _MAX_DATASETS:
            self._sources[dataset] = self._sources.pop(dataset, began)

    def given_directly(self) -> None:
        """Call this for an item of `iterate`, whose loader we do not watch."""
        self.latest, self._unused[_NO_LOADER] = _NO_LOADER, 1
        self._passes[_NO_LOADER].note(new_pass=False, exhausted=False)

    def ended_directly(self) -> None:
        """Call this when `iterate` has no item left."""
        self._passes[_NO_LOADER].note(new_pass=False, exhausted=True)

    @property
    def latest_is_current(self) -> bool:
        """Whether the batch that was fetched last is the only one that the next forward can be given."""
        return self.latest not in self._prefetched and len(self._sources) < 2

    @property
    def has_several(self) -> bool:
        """Whether the latest batch came from several datasets."""
        return sum(not self._passes[each].has_ended for each in self._sources) > 1

    def take(self) -> bool:
        """Returns whether the job is starting on a batch that it fetched for now, or one fetch ago."""
        unused = self._unused.get(self.latest, 0)
        self._unused[self.latest] = max(0, unused - 1)
        return unused == 1 or (unused == 2 and not self._passes[self.latest].has_ended)

    def give_back(self) -> None:
        """Undoes `take`."""
        self._unused[self.latest] = self._unused.get(self.latest, 0) + 1

    @property
    def is_held_out(self) -> bool:
        """Whether the latest batch is from a dataset that no model has trained on."""
        return bool(self._sources) and self.phase_of.get(next(reversed(self._sources))) != TRAIN

    @property
    def is_fresh(self) -> bool:
        """Whether a batch has been fetched since a model last ran. The fetch that ends a pass gives none."""
        return not self._used and any(map(self._unused.get, self._sources))

    @property
    def may_be_evaluated(self) -> bool:
        """A training batch that was fetched ahead is not what an evaluation is given."""
        return self.is_held_out or self.is_fresh

    @property
    def continues_training(self) -> bool:
        """Whether the latest batch has yet to be trained on, in a pass that has been training."""
        return self._training_batch_waits and self._follows_training and not self.is_held_out

    @property
    def is_used(self) -> bool:
        """Whether a model has run since the latest fetch."""
        return self._used

    @property
    def is_all_there_is_to_train_on(self) -> bool:
        """Whether the latest batch is fresh, and a training forward with no further fetch would have to be on it."""
        is_the_only = self._trained_on in self._passes and not self._training_batch_waits
        return self.is_fresh and (is_the_only or not self.is_held_out)

    def forget_an_early_evaluation(self) -> None:
        """Call this before a model first trains, if it has run already. The latest batch may be what it ran on then."""
        if len(self._passes) > len(self._sources) == 1 and (self._used or self._passes[self.latest].has_ended):
            self._sources, self.latest = {}, _NO_LOADER
            self._unused = {dataset: max(0, count - 1) for dataset, count in self._unused.items()}

    def used(self, in_training: bool) -> None:
        self._used = True
        if in_training:
            for dataset in list(self._sources):
                # A job may fetch a training batch, evaluate on a few others, and only then train.
                is_over = self._training_batch_waits or self._passes[dataset].has_ended
                if not (is_over and self.phase_of.get(dataset) == EVAL):
                    self.phase_of[dataset] = TRAIN
            if self.phase_of.get(self.latest) == EVAL and self._trained_on is not None:
                self.latest = self._trained_on
            self._trained_on, self._training_batch_waits = self.latest, False

    def claim_for_evaluation(self) -> Mark | None:
        """Returns the mark at which the latest batch was asked for, unless a model has used that batch already."""
        if self._used or not self._sources:
            return None
        dataset = next(reversed(self._sources))
        self.phase_of.setdefault(dataset, EVAL)
        return self._sources[dataset]
