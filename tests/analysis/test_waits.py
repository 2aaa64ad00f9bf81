"""The time that a host takes to queue a wait on an idle device is not waiting."""

import pytest

from rankprof.analysis.tables.transfers import waiting_ns
from rankprof.schema import PART, TRANSFER, WAIT, Detail, Row

US = 1000


def waited_us(host_us, device_us, lane):
    """The host begins its wait after 1 ms, and an idle device passes each event 5 microseconds after it was queued."""
    rows = [
        Row(PART, "forward", None, 0, 0, 9000 * US, 5 * US, 9000 * US),
        Row(TRANSFER, "all_reduce", 0, 0, 900 * US, 100 * US, 905 * US, 20 * US, transfer=1, lane=lane),
        Row(WAIT, "", 0, 0, 1000 * US, host_us * US, 1005 * US, device_us * US, transfer=1),
    ]
    return waiting_ns(Detail("train", 2, rows, stream=0)) / US


@pytest.mark.parametrize(
    ("host_us", "device_us", "lane", "expected_us"),
    [
        pytest.param(200, 200, 0, 0, id="the device keeps up with the host"),
        pytest.param(200, 700, 0, 700, id="the device waits for longer"),
        pytest.param(3000, 3000, 0, 3000, id="the host is blocked too"),
        pytest.param(200, 200, None, 200, id="the transfer runs on the host"),
    ],
)
def test_only_the_launch_of_a_wait_is_left_out(host_us, device_us, lane, expected_us):
    assert waited_us(host_us, device_us, lane) == expected_us
