"""A small job, and a machine whose constants are known, for the tests of predictions."""

import itertools

import numpy as np

from rankprof.analysis.predicting import memory, timing
from rankprof.analysis.predicting.cases import Cases
from rankprof.analysis.predicting.job import job_from
from rankprof.analysis.predicting.measurement import Measurement, choice_named

MODEL = {
    **{"layers": 16, "hidden": 2048, "heads": 16, "kv_heads": 8, "ffn": 8192, "vocabulary": 32000},
    **{"sequence": 4096, "micro_batch": 1, "global_batch": 32},
}
LABELS = [
    f"dp{8 // (tp * pp)}-tp{tp}-pp{pp}-cp1-{ending}"
    for tp, pp, ending in itertools.product((1, 2, 4), (1, 2, 4), ("noRC", "RC"))
    if tp * pp <= 8
]
FILE = "ranks = 8\n\n[grid]\ntp = [1, 2, 4]\npp = [1, 2, 4]\nrecompute = [false, true]\n\n[model]\n" + "".join(
    f"{key} = {value}\n" for key, value in MODEL.items()
)


def constants(priors, seed=None, **values):
    """One draw from the priors; without a seed, their medians."""
    normals = np.zeros(len(priors)) if seed is None else np.random.default_rng(seed).normal(0, 0.8, len(priors))
    drawn = {name: prior(np.full((1, 1, 1), each)) for (name, prior), each in zip(priors.items(), normals)}
    return {**drawn, **{name: np.full((1, 1, 1), float(value)) for name, value in values.items()}}


def cases(label, **model):
    return Cases([(job_from({**MODEL, **model}), choice_named(label, None))])


def memory_of(label, **model):
    """With a column for every stage."""
    one = cases(label, **model)
    return memory.Memory(one, np.arange(one.pp.item())[None])


def measured(label, seed=None, **model):
    """What the machine of that seed would show."""
    peaks = memory_of(label, **model).peak_bytes(constants(memory.PRIORS, seed)).ravel().round()
    seconds = timing.Timing(cases(label, **model)).times(constants(timing.PRIORS, seed)).whole.item()
    return Measurement(choice_named(label, None), label, dict(enumerate(peaks.tolist())), round(seconds * 1e9))
