"""The keys of `rankprof report --json`."""

from typing import Annotated, Optional, TypedDict

from rankprof.exporters.json_types.common import (
    STATUSES,
    Config,
    Location,
    Notes,
    RunId,
    Status,
    Version,
    WallTime,
    WorldSize,
    about,
)
from rankprof.exporters.json_types.findings import Finding
from rankprof.exporters.json_types.kernels import KernelKeys

Verdict = Annotated[str, about("The conclusion with which the report opens.")]
Findings = Annotated[list[Finding], about("What is wrong. Failures come first, and then the costliest.")]


class IterationTimes(TypedDict):
    """Each iteration counts with its time on the rank that took longest."""

    median: Annotated[Optional[float], about("The median, in ms.")]
    mean: Annotated[Optional[float], about("The mean, in ms.")]
    min: Annotated[Optional[float], about("The shortest, in ms.")]
    p90: Annotated[Optional[float], about("The 90th percentile, in ms.")]
    max: Annotated[Optional[float], about("The longest, in ms.")]


class Account(TypedDict):
    """What the device did in an iteration, as a mean over the iterations and the ranks."""

    computing: Annotated[Optional[float], about("The time in which it had work queued, in ms.")]
    waiting: Annotated[Optional[float], about("The time in which it waited for a transfer, in ms.")]
    idle: Annotated[float, about("The time in which its host had given it nothing, in ms. On the CPU it is 0.")]


class Function(TypedDict):
    """A function in which the host spends time outside the model."""

    location: Annotated[Optional[Location], about("Its costliest line in your own code.")]
    inside: Annotated[Optional[Location], about("The library function that this line was in, if any.")]
    ms: Annotated[float, about("What it costs an iteration, in ms.")]


class Gap(TypedDict):
    """The time of the part `other` that lies between two parts."""

    after: Annotated[str, about("The part that it follows.")]
    before: Annotated[str, about("The part that follows it, which may be in the next iteration.")]
    ms: Annotated[float, about("Its time in an iteration, in ms.")]


class Breakdown(TypedDict):
    account_ms: Annotated[Optional[Account], about("What the device did in an iteration, in ms.")]
    account_by_part_ms: Annotated[Optional[dict[str, Account]], about("The same for each part, in ms.")]
    idle_is_upper_bound: Annotated[
        Optional[bool], about("If true, short kernels may fill much of the idle time, and computing is a lower bound.")
    ]
    idle_by_cause_ms: Annotated[Optional[dict[str, float]], about("Idle time by cause, such as `data`, in ms.")]
    functions: Annotated[Optional[list[Function]], about("The functions that fill the part `other`, costliest first.")]
    other_gaps: Annotated[
        Optional[list[Gap]], about("Where the part `other` lies, longest first, if the device computes much in it.")
    ]


class PhaseTimes(TypedDict):
    iterations: Annotated[int, about("The number of iterations after warm-up that every rank timed.")]
    step_time_ms: Annotated[Optional[float], about("The largest of the ranks' mean iteration times, in ms.")]
    iteration_ms: Annotated[IterationTimes, about("The spread of the iterations' times, in ms.")]
    parts_ms: Annotated[dict[str, float], about("Each part's mean time, in ms. They sum to the step time.")]
    waiting_ms: Annotated[Optional[float], about("The ranks' mean wait for transfers in an iteration, in ms.")]


class Phase(PhaseTimes, Breakdown):
    """The figures of one phase, such as `train`. If a rank is missing, the iteration times and the rates are null."""

    tokens_per_s: Annotated[Optional[float], about("The whole job's tokens per second.")]
    flops_per_s: Annotated[Optional[float], about("The whole job's model FLOPs per second.")]
    samples_per_s: Annotated[Optional[float], about("The whole job's samples per second.")]
    generated_tokens_per_s: Annotated[Optional[float], about("The whole job's generated tokens per second.")]
    mfu: Annotated[Optional[float], about("Model FLOP/s as a share of the devices' peak. 0.4 is 40%.")]
    hfu: Annotated[Optional[float], about("The same share, with the FLOPs of recomputation.")]
    steps: Annotated[Optional[float], about("The mean number of generation or denoising steps in an iteration.")]
    ms_per_step: Annotated[Optional[float], about("The mean time of such a step, in ms.")]
    time_to_first_token_ms: Annotated[Optional[float], about("The mean time to the first generated token, in ms.")]


class Replay(TypedDict):
    """The iterations that were replayed to work out the slowdowns."""

    iterations: Annotated[int, about("The number of those iterations.")]
    measured_ms: Annotated[float, about("Their mean time as it was measured, in ms.")]
    replayed_ms: Annotated[float, about("Their mean time in a replay with nothing changed, in ms.")]


class ExpertLayer(TypedDict):
    """One mixture-of-experts layer."""

    layer: Annotated[str, about("The layer's name.")]
    sent: Annotated[dict[str, float], about("The tokens that each rank sends in an iteration, by rank.")]
    received: Annotated[dict[str, float], about("The tokens that each rank receives in an iteration, by rank.")]


class RingStep(TypedDict):
    """One step of the main ring. Each time is the median of the ranks' means."""

    direction: Annotated[str, about("The pass: `fwd` or `bwd`.")]
    step: Annotated[int, about("The step's number, counted from 0.")]
    comm_ms: Annotated[Optional[float], about("The time of the step's transfers, in ms.")]
    compute_ms: Annotated[Optional[float], about("The time of its computation, in ms.")]
    wait_ms: Annotated[Optional[float], about("The time in which it waits for a transfer, in ms.")]
    total_ms: Annotated[Optional[float], about("The whole step's time, in ms.")]


class EarlierAttempt(TypedDict):
    """A run of the same job before a restart."""

    run_id: RunId
    status: Status


class Role(TypedDict):
    """The processes that do one kind of work, such as training or generating rollouts."""

    role: Annotated[str, about("The role's name.")]
    processes: Annotated[int, about("The number of its processes. One that was started again counts once.")]
    run_ids: Annotated[list[str], about("The ids of the runs that they recorded.")]
    status: Annotated[str, about("The worst status among those runs.", *STATUSES)]
    busy: Annotated[Optional[float], about("The mean share of the time, from 0 to 1, in which they work.")]
    idle: Annotated[Optional[float], about("The remaining share.")]


class RunFigures(TypedDict):
    version: Version
    run_id: RunId
    status: Status
    world_size: WorldSize
    config: Config
    verdict: Verdict
    slowdown: Annotated[Optional[float], about("The iteration time over that with work shared evenly, at most.")]
    findings: Findings
    phases: Annotated[dict[str, Phase], about("The figures of each phase, by its name.")]
    replay: Annotated[Optional[Replay], about("How well the replay matches the measurement.")]
    peak_bytes: Annotated[dict[str, Optional[int]], about("The peak of allocated memory by rank, in bytes.")]
    peak_bytes_by_device: Annotated[
        dict[str, dict[str, int]], about("The peak by rank and device, in bytes, for ranks that use several devices.")
    ]
    experts: Annotated[list[ExpertLayer], about("The load on each mixture-of-experts layer.")]
    ring_steps: Annotated[list[RingStep], about("The steps of the main ring.")]
    earlier_attempts: Annotated[list[EarlierAttempt], about("The job's earlier attempts, oldest first.")]
    roles: Annotated[list[Role], about("The job's roles, busiest first. It is empty unless there are several.")]
    bounding_role: Annotated[Optional[str], about("The role that sets the job's pace, if any role's model does.")]
    missing_ranks: Annotated[list[int], about("The ranks that have no record.")]
    notes: Notes


class RunReport(RunFigures, WallTime, KernelKeys):
    """What `rankprof report --json` prints for a run."""


class TraceFigures(TypedDict):
    version: Version
    world_size: Annotated[Optional[int], about("The number of ranks in the job, if the files say so.")]
    config: Annotated[str, about("The label of the traces, which is their folder's name.")]
    verdict: Verdict
    findings: Findings
    missing_ranks: Annotated[list[int], about("The ranks that have no trace or dump.")]
    notes: Notes


class TraceReport(TraceFigures, KernelKeys):
    """What `rankprof report --json` prints for kernel traces or Flight Recorder dumps."""
