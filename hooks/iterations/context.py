"""The objects that one profile's hooks share. Each owns one piece of the profile's state."""

from __future__ import annotations

from rankprof.hooks.core.errors import JobErrors
from rankprof.hooks.core.models import Models
from rankprof.hooks.core.optimizers import Optimizers
from rankprof.hooks.core.patches import Patches
from rankprof.hooks.iterations.captures import Captures
from rankprof.hooks.iterations.detection import Detection
from rankprof.hooks.iterations.garbage import GarbageCollections
from rankprof.hooks.iterations.generation import Generation
from rankprof.hooks.iterations.loaders import Loaders
from rankprof.hooks.iterations.marked import MarkedIterations
from rankprof.hooks.iterations.parts import Parts
from rankprof.hooks.iterations.peaks import Peaks
from rankprof.hooks.iterations.spans import Spans
from rankprof.hooks.iterations.tracker import IterationTracker
from rankprof.hooks.iterations.work_counter import WorkCounter
from rankprof.hooks.record.recorder import Recorder


class Context:
    def __init__(self, recorder: Recorder, patches: Patches) -> None:
        self.recorder, self.patches = recorder, patches
        self.errors, self.models, self.optimizers = JobErrors(), Models(), Optimizers()
        self.loaders = Loaders()
        tracker = self.tracker = IterationTracker(recorder)
        self.detection = Detection(tracker, self.models, self.optimizers)
        self.marked = MarkedIterations(tracker, self.detection)
        self.captures = Captures(tracker, patches)
        self.peaks = Peaks(tracker, self.models, self.optimizers, self.errors)
        self.parts, self.spans = Parts(tracker, self.peaks), Spans(tracker, self.peaks, self.errors)
        GarbageCollections(tracker, self.parts, patches)
        self.counter = WorkCounter(tracker, self.models, self.detection.batches)
        self.generation = Generation(tracker, self.detection, self.parts)
        self.detection.inference.on_discard += self.counter.forget_model, self.peaks.calls_taken_back
