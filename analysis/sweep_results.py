"""Which of several configs is the fastest that fits."""

from __future__ import annotations

from typing import NamedTuple

from rankprof.analysis.results import Results
from rankprof.analysis.timings import main_phase


class Standing(NamedTuple):
    config: str
    status: str
    reason: str
    iteration_ns: float | None = None
    tokens_per_s: float | None = None
    peak_bytes: int | None = None

    def fits(self, limit_bytes: int | None) -> bool:
        within = limit_bytes is None or (self.peak_bytes is not None and self.peak_bytes <= limit_bytes)
        return self.iteration_ns is not None and within


def measured(standing: Standing, results: Results) -> Standing:
    main, peaks = main_phase(results.phases), results.peak_bytes
    return standing._replace(
        iteration_ns=results.iteration_ns,
        tokens_per_s=None if main is None else results.throughput[main.name].tokens_per_s,
        peak_bytes=max(peaks.values()) if len(peaks) == results.run.world_size else None,
    )


def by_tokens(standings: list[Standing]) -> bool:
    """Configs may have different batches, so tokens decide if all have counted them."""
    return all(each.tokens_per_s for each in standings if each.iteration_ns is not None)


def winner(standings: list[Standing], limit_bytes: int | None) -> Standing | None:
    fitting = [each for each in standings if each.fits(limit_bytes)]
    if by_tokens(standings):
        return max(fitting, key=lambda each: each.tokens_per_s or 0, default=None)
    return min(fitting, key=lambda each: each.iteration_ns or 0, default=None)
