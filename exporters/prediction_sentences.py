"""What the terminal and the page both say about a prediction."""

from __future__ import annotations

from rankprof.analysis.predicting.results import Predicted, Prediction
from rankprof.analysis.wording import counted, size_text


def fits(layout: Predicted) -> str:
    if layout.fits is None or layout.ran_out:
        return "no, it ran out" if layout.ran_out else "-"
    return (("no", "yes"), ("probably not", "probably"))[layout.is_near_limit][layout.fits]


def verdict(prediction: Prediction, fitting: list[Predicted]) -> str:
    within = "" if prediction.limit_bytes is None else f" within {size_text(prediction.limit_bytes)}"
    learnt = f"Memory was learnt from {counted(prediction.memory_configs, 'config')}"
    learnt = learnt if prediction.memory_configs else "Memory is uncalibrated"
    if not fitting:
        return f"No layout is predicted to fit{within}. {learnt}."
    best, *others = fitting
    if best.iteration_ns is None or not prediction.time_configs:
        smallest = min(fitting, key=lambda each: each.peak_bytes.value)
        count = f"{counted(len(fitting), 'layout')} should fit{within}. " if within else ""
        return f"{count}Predicted smallest: {smallest.config}. {learnt}."
    rivals = sum(each.iteration_ns is not None and each.iteration_ns.least < best.iteration_ns.most for each in others)
    doubt = f" Its interval overlaps that of {counted(rivals, 'other')}." if rivals else ""
    time = "time from" if prediction.memory_configs else "time was learnt from"
    learnt += f", and {time} {counted(prediction.time_configs, 'config')}"
    return f"Predicted fastest{within}: {best.config}.{doubt}\n{learnt}."
