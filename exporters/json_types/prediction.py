"""The keys of `rankprof predict --json`."""

from typing import Annotated, Optional, TypedDict

from rankprof.exporters.json_types.common import Config, Notes, about


class Evidence(TypedDict):
    """The measurements that the prediction learnt from."""

    memory: Annotated[int, about("The number of configs whose memory was measured.")]
    time: Annotated[int, about("The number of configs whose time was measured.")]


class LayoutFigures(TypedDict):
    config: Config
    measured: Annotated[bool, about("Whether its peaks, and its time if it has one, were all measured.")]
    fits: Annotated[Optional[bool], about("Whether it fits in memory. It is null if no limit is known.")]
    near_limit: Annotated[bool, about("Whether the peak's interval has both sizes that fit and sizes that do not.")]
    ran_out: Annotated[bool, about("Whether a run of this layout ran out of memory.")]
    iteration_ms: Annotated[Optional[float], about("The time of an iteration, in ms.")]
    iteration_ms_interval: Annotated[Optional[list[float]], about("The two ends of its 90% interval, in ms.")]
    parts_ms: Annotated[
        Optional[dict[str, float]],
        about("The predicted time of `compute`, `communication`, `bubble` and `launches`, in ms."),
    ]
    parts_bytes: Annotated[
        dict[str, int],
        about(
            "The fullest stage's predicted `weights`, `gradients`, `optimizer`, `activations`, `logits` and `other`, "
            "in bytes."
        ),
    ]


class Layout(LayoutFigures):
    """The prediction for one layout. Where a figure was measured, both ends of its interval equal it."""

    peak_bytes: Annotated[list[int], about("Each rank's peak memory, in bytes.")]
    peak_bytes_interval: Annotated[list[list[int]], about("The two ends of each rank's 90% interval, in bytes.")]


class PredictionBasis(TypedDict):
    calibrated: Annotated[bool, about("Whether the prediction of memory learnt from any measurement.")]
    learnt_from: Annotated[Evidence, about("How many measured configs it learnt from.")]
    limit_bytes: Annotated[Optional[int], about("The memory that one device has for the job, in bytes.")]
    notes: Notes


class Prediction(PredictionBasis):
    """What `rankprof predict --json` prints."""

    layouts: Annotated[list[Layout], about("The layouts, fastest first. Without times, the smallest is first.")]
    refused: Annotated[dict[str, str], about("Why each other layout has no prediction, by its label.")]
