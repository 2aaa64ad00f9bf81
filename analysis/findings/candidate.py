"""What a finder gives the resolver."""

from __future__ import annotations

import abc
import dataclasses
from typing import Any, ClassVar, NamedTuple

from rankprof.analysis.findings.case import Case
from rankprof.analysis.wording import listed
from rankprof.schema import Frame

LEAST_SLOWDOWN = 1.05  # a cause that costs less is not worth a finding
# A candidate may explain these, besides kinds of work. The last is idle time that all ranks share.
TRANSFERS, MEMORY, HOST = "transfers", "memory", "host"
STEADY_COST = "This costs {share} of the time: {lost} of each {whole} iteration."
MEAN_COST = "This costs {share} of the time: on average, {lost} of each {whole} iteration."
SHORT_KERNELS = "The job launches many kernels. Samples miss short ones, so the device may be busier than it seems."
OWN_CORE = "give torch-npu's launching thread a core of its own, as CPU_AFFINITY_CONF=2 does."
_HOSTS_MAY_LAG = (
    "The gain is smaller if the hosts cannot keep up. "
    "Their own pace is not known, as a host that waits for room in its launch queue seems to work."
)


def move_threads(names: list[str]) -> str:
    """The advice for a training thread that waits for the GIL."""
    return f"Move the work of its other threads to another process: {listed(names)}."


def at_least(cost: str) -> str:
    """The same template, for a cost that may be higher."""
    return cost.replace("{share}", "at least {share}")


class Words(NamedTuple):
    """Each is one or more whole sentences. Only the lines of a stack, in the evidence, are not."""

    problem: str
    evidence: list[str]
    advice: str
    cost: str = STEADY_COST  # a template, for a finding that has a slowdown
    location: Frame | None = None  # the user's line that is to blame
    other_cost: str = "How much time this costs is not known."  # for one that has none. It may be empty


class Doubt(NamedTuple):
    """Something is amiss, and nobody can be blamed for it. A minor one is too small to be a finding."""

    text: str  # whole sentences
    is_minor: bool = False


@dataclasses.dataclass(frozen=True)
class Candidate(abc.ABC):
    ranks: list[int]  # none means all
    slowdown: float | None

    # Where two candidates explain the same time, the more general one keeps only the cost that the other leaves.
    generality: ClassVar[int] = 0
    yields_to_narrower: ClassVar[bool] = True
    least_slowdown: ClassVar[float] = LEAST_SLOWDOWN
    is_replayed: ClassVar[bool] = True  # its slowdown rests on the replay
    json_keys: ClassVar[tuple[str, ...]] = ()  # attributes that the report's JSON gives

    @property
    @abc.abstractmethod
    def kind(self) -> str: ...

    @property
    def explains(self) -> set[str]:
        """The kinds of work, `TRANSFERS` or `MEMORY` that it accounts for, on its ranks."""
        return set()

    @property
    def weight(self) -> float:
        """The slowdown by which it is ranked."""
        return self.slowdown or 1

    @property
    def fits_a_slow_loader(self) -> bool:
        """Whether a loader that is always too slow would look like this."""
        return False

    @property
    def is_a_lower_bound(self) -> bool:
        """If so, its slowdown ranks it, but the report does not give that as the gain of a fix."""
        return False

    def why_an_upper_bound(self, case: Case, fixed_ns: float) -> str | None:
        """A sentence, if its fix may leave iterations longer than the predicted `fixed_ns`."""
        return _HOSTS_MAY_LAG if self.is_replayed and case.may_outrun_the_hosts(fixed_ns) else None

    def whole_ns(self, case: Case) -> float:
        """The iteration time from which its slowdown was worked out."""
        return case.measured_ns if self.is_replayed else case.mean_ns

    def may_cause(self, other: Candidate) -> bool:
        """If so, it comes before the other."""
        return False

    def replaces(self, other: Candidate) -> bool:
        """If so, the other is only another view of this cause, and is dropped."""
        return False

    def apart_from(self, case: Case, lines: set[Frame | None]) -> Candidate:
        """The same, described without the lines that narrower causes name."""
        return self

    def words_if_new(self) -> Words:
        """For a cause that is absent from the rest of the run."""
        return self.words()

    @abc.abstractmethod
    def words(self) -> Words: ...

    def details(self) -> dict[str, Any]:
        return {key: value for key in self.json_keys if (value := getattr(self, key)) is not None}
