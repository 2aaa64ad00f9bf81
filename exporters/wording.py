"""Counts, lists, rates and times, as a sentence gives them."""

from __future__ import annotations

from collections.abc import Iterable

from rankprof.analysis.throughput import Throughput

_MOST_LISTED = 8


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def listed(items: list[str]) -> str:
    rest = len(items) - _MOST_LISTED
    return ", ".join(items[:_MOST_LISTED]) + (f" and {rest} more" if rest > 0 else "")


def numbered(noun: str, numbers: Iterable[int]) -> str:
    """`rank 3`, or `ranks 0-5, 8`."""
    ordered = sorted(set(numbers))
    runs: list[list[int]] = []
    for number in ordered:
        if runs and runs[-1][-1] == number - 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    texts = [f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs]
    return f"{noun}{'' if len(ordered) == 1 else 's'} {listed(texts)}"


def ranks(numbers: Iterable[int]) -> str:
    return numbered("rank", numbers)


def rates_text(rates: Throughput) -> str:
    """Empty if neither is known."""
    speeds = [] if rates.tokens_per_s is None else [f"{rates.tokens_per_s:,.0f} tokens/s"]
    speeds += [] if rates.flops_per_s is None else [f"{rates.flops_per_s:.3g} model FLOP/s"]
    return f"{' and '.join(speeds)} for the job" if speeds else ""


def time_text(ns: float) -> str:
    if ns >= 10e9:
        return f"{ns / 1e9:,.1f} s"
    return f"{ns / 1e6:,.{2 if ns < 10e6 else 1 if ns < 1e9 else 0}f} ms"
