"""The keys of `rankprof compare --json`."""

from typing import Annotated, Any, Optional, TypedDict

from rankprof.exporters.json_types.common import Config, RunId, Status, Version, about
from rankprof.exporters.json_types.kernels import KernelComparison

Outcome = Annotated[str, about("The verdict, for programs.", "regression", "no_regression", "undecided")]
InWords = Annotated[str, about("The verdict, in words.")]


class Verdict(TypedDict):
    """The verdict on time alone, or on memory alone."""

    outcome: Outcome
    text: InWords


class ComparedRun(TypedDict):
    """One side of a comparison."""

    run_id: RunId
    config: Config
    status: Status
    iterations: Annotated[int, about("The number of its iterations that were compared.")]


class Change(TypedDict):
    """One figure in both runs."""

    name: Annotated[str, about("The figure's name.")]
    unit: Annotated[str, about("The unit of `base`, `new` and `interval`.", "ms", "bytes", "per_s")]
    base: Annotated[float, about("Its value in the base run, in that unit.")]
    new: Annotated[float, about("Its value in the new run, in that unit.")]
    percent: Annotated[Optional[float], about("The change, in percent of `base`. It is null if `base` is 0.")]
    interval: Annotated[Optional[list[float]], about("The two ends of the 95% interval of `new` less `base`.")]


class Difference(TypedDict):
    """Something in which the runs' set-ups differ."""

    what: Annotated[str, about("What differs, such as `world size` or `torch`.")]
    base: Annotated[Any, about("Its value in the base run.")]
    new: Annotated[Any, about("Its value in the new run.")]


class RunComparison(TypedDict):
    """What `rankprof compare --json` prints for two runs."""

    version: Version
    outcome: Outcome
    verdict: InWords
    time: Annotated[Verdict, about("The verdict on time.")]
    memory: Annotated[Verdict, about("The verdict on peak memory.")]
    threshold_percent: Annotated[float, about("By how much time or memory may grow, in percent.")]
    phase: Annotated[Optional[str], about("The phase that was compared. It is null if the runs have none in common.")]
    base: Annotated[ComparedRun, about("The base run.")]
    new: Annotated[ComparedRun, about("The new run.")]
    changes: Annotated[list[Change], about("The changes in iteration time, throughput and peak memory.")]
    places: Annotated[list[Change], about("Where the time changed, such as in a part, a module or a ring step.")]
    differences: Annotated[list[Difference], about("How the runs' set-ups differ.")]
    kernels: Annotated[Optional[KernelComparison], about("The changes in kernels, if both runs have captures.")]


class TraceComparison(TypedDict):
    """What `rankprof compare --json` prints if either side is kernel traces."""

    version: Version
    outcome: Outcome
    verdict: InWords
    kernels: Annotated[KernelComparison, about("The changes in kernels.")]
