"""Functions that `torch.compile` compiles again after warm-up."""

from __future__ import annotations

import collections
import dataclasses
import math
import re
from collections.abc import Iterator

from rankprof.analysis.findings.candidate import MEAN_COST, Candidate, Words
from rankprof.analysis.findings.case import Case
from rankprof.analysis.findings.pauses import recompiling_ns
from rankprof.analysis.findings.shared_loss import shared_loss
from rankprof.analysis.report import FEWEST_ITERATIONS
from rankprof.analysis.tables.frames import frames_from, location_in
from rankprof.analysis.wording import counted, line_text, sentence, time_text
from rankprof.schema import COMPILATION, Compilation

_BY_SHAPE = "Where shapes vary, use dynamic=True or torch._dynamo.mark_dynamic, or pad batches to a few sizes."


@dataclasses.dataclass(frozen=True)
class Recompilation(Candidate):
    latest: Compilation  # of the function that took longest
    count: int  # of that function, on the rank that has most
    iterations: int
    compiling_ns: float
    others: int  # further functions

    kind, generality, is_replayed, json_keys = "recompilation", 1, False, ("count", "reason")

    @property
    def reason(self) -> str | None:
        """Torch starts it with the number of the compilation, and may end it with a line of code as a comment."""
        return re.sub(r"^\d+/\d+\w*: |\s{2,}# .*", "", self.latest.reason or "") or None

    def words(self) -> Words:
        function = "".join(map(line_text, frames_from([self.latest.function])))
        evidence = [
            f"Compiling took {time_text(self.compiling_ns)} in all, most recently in iteration {self.latest.number}."
        ]
        evidence += [f"The job also recompiled {counted(self.others, 'other function')}."] * bool(self.others)
        advice = "Pass the value that the guard checks as a tensor, or keep it the same."
        if self.reason is None:
            advice = f"PyTorch gave no reason. Check that it is defined and compiled only once. {_BY_SHAPE}"
        elif re.search(r"\b(size|stride|shape|len)\b", self.reason):
            advice = _BY_SHAPE
        return Words(
            f"The code at {function} was recompiled {counted(self.count, 'time')} in {self.iterations} iterations."
            + ("" if self.reason is None else " " + sentence(f"this guard failed: {self.reason}")),
            evidence,
            advice,
            MEAN_COST,
            location_in([*self.latest.stack, self.latest.function]),
        )


def _most_exposed_ns(case: Case) -> float:
    """If every iteration compiles, none shows how much of that the device hides. The stack samples do."""
    lost_ns = {rank: collections.defaultdict[str, float](float) for rank in case.sampled_hosts}
    for rank, host in case.sampled_hosts.items():
        for each in host:
            lost_ns[rank][each.part] += each.exposed_ns * (each.cause == COMPILATION)
    most_ns = max((sum(own.values()) for own in lost_ns.values()), default=0)
    return max(most_ns, shared_loss(case, dict(lost_ns))[1]) if most_ns else math.inf


def find(case: Case) -> Iterator[Candidate]:
    series = case.everyone
    if len(series) < FEWEST_ITERATIONS or not (lost_ns := recompiling_ns(series)).any():
        return
    alike: dict[tuple[int, str], list[Compilation]] = collections.defaultdict(list)
    first, last = series.numbers[[0, -1]].tolist()
    for record in series.records:
        for each in record.compilations:
            if each.phase == series.phase and each.reason is not None and first <= each.number <= last:
                alike[record.rank, each.function].append(each)
    worst = max(alike.values(), key=lambda own: sum(each.ns for each in own))
    yield Recompilation(
        sorted({rank for rank, _ in alike}),
        case.slowdown_by(min(float(lost_ns.mean()), _most_exposed_ns(case) if lost_ns.all() else math.inf)),
        worst[-1],
        len(worst),
        len(series),
        sum(each.ns for each in worst),
        len({function for _, function in alike}) - 1,
    )
