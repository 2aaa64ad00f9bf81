"""What a report says of a rank whose memory on the host grows."""

import pytest
from campaign import report
from records import write_rank

from rankprof.schema import HostMemory, Iteration

MS, MIB = 1_000_000, 1 << 20


@pytest.mark.parametrize(
    ("iterations", "pace"),
    [
        (100, "by 10.0 MiB per iteration, or 100.0 MiB a second."),
        (6, "by 100.0 MiB a second, mostly while no iteration ended."),
    ],
)
def test_growth_is_a_leak_of_each_iteration_only_if_iterations_went_on(iterations, pace):
    lines = [Iteration("train", number, number * 100 * MS, 100 * MS, 100 * MS, 0, 1) for number in range(iterations)]
    lines += [HostMemory(at * 250 * MS, (500 + 25 * at) * MIB, 0) for at in range(41)]
    (finding,) = report(write_rank("runs", lines).parent)["findings"]
    assert finding["message"].startswith(f"The host memory of rank 0 grew to 1500.0 MiB, {pace}")
