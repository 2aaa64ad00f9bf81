"""The doctor reads the idle share from the vendors' traces. These were written on real devices."""

import csv

import pytest
from records import SHARED, needs_shared

from rankprof.doctor.kernel_trace import kernel_time


@needs_shared
@pytest.mark.parametrize(
    ("name", "share"),
    [
        ("two-ranks/sampled_rank-0.json.gz", 675.191 / 1222.847),
        ("cpu-only/rank-34.Jul_15_10_52_41.1074.pt.trace.json.gz", None),
    ],
)
def test_a_kineto_trace_gives_the_published_idle_share(name, share):
    found = kernel_time(SHARED / "traces/kineto" / name)
    assert (found and found.idle_share) == pytest.approx(share, abs=1e-5)


@needs_shared
def test_an_ascend_trace_gives_the_share_in_which_no_kernel_runs():
    folder = SHARED / "traces/ascend/rank0_ascend_pt/ASCEND_PROFILER_OUTPUT"
    (step,) = csv.DictReader((folder / "step_trace_time.csv").read_text().splitlines())
    share = kernel_time(folder / "trace_view.json").idle_share
    assert share == pytest.approx(float(step["Free"]) / float(step["Stage"]), abs=1e-4)
