"""The time that a host takes to queue a wait on an idle device is not waiting."""

import pytest

from rankprof.analysis.tables.transfers import waiting_ns
from rankprof.schema import PART, TRANSFER, WAIT, Detail, Group, Row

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


def row_of_collectives(ends_us):
    """The host takes 100 microseconds to launch each. The device ends them at these times."""
    rows, group = [Row(PART, "other", None, 0, 0, 900 * US, 0, 900 * US)], Group("0", (0, 1))
    for index, (before_us, end_us) in enumerate(zip([0, *ends_us], ends_us)):
        start_us = max(before_us, 100 * index)
        times = 100 * index * US, 100 * US, start_us * US, (end_us - start_us) * US
        rows.append(Row(TRANSFER, "all_reduce", None, 0, *times, len(rows), group, size_bytes=32, lane=0))
        rows.append(Row(WAIT, "", None, 0, *times, len(rows) - 1))
    return Detail("train", 2, rows, stream=0)


def test_a_launch_hides_a_transfer_that_is_as_long_as_those_which_were_queued_ahead():
    assert waiting_ns(row_of_collectives([240, 300, 360, 420, 500, 600])) == (240 + 5 * 60) * US


def test_a_wait_for_a_late_peer_does_not_give_the_length_of_hidden_transfers():
    assert waiting_ns(row_of_collectives([100, 200, 420, 430])) == 220 * US
