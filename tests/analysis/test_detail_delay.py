"""The time that rankprof's own detail adds to an iteration is not the job's fault."""

import pytest
from campaign import report
from synthetic import write_ddp

from rankprof.analysis.tables.own_delay import OwnDelay
from rankprof.schema import PART, TRANSFER, Detail, Iteration, Row

US = 1000


def diagnosed(folder, slow, exchanges=600):
    """Every tenth iteration has detail. The `slow` ones take 70 ms longer."""
    run = write_ddp(
        folder,
        ranks=2,
        iterations=100,
        sampled=lambda number: number % 10 == 5,
        extra=lambda rank, number: {"forward": 70 * slow(number)},
        exchanges=exchanges,
    )
    found = report(run)
    return [each["kind"] for each in found["findings"]], " ".join(found["notes"])


def test_iterations_that_detail_has_slowed_are_no_spikes(tmp_path):
    kinds, notes = diagnosed(tmp_path, lambda number: number % 10 == 5)
    assert not kinds and "slowed 10 iterations by about 70" in notes


def test_a_few_rows_do_not_explain_such_a_delay(tmp_path):
    kinds, notes = diagnosed(tmp_path, lambda number: number % 10 == 5, exchanges=0)
    assert kinds == ["spike"] and "rankprof's own" not in notes


def test_pauses_that_fall_on_some_iterations_with_detail_are_still_found(tmp_path):
    kinds, notes = diagnosed(tmp_path, lambda number: number % 7 == 5)
    assert kinds == ["spike"] and "rankprof's own" not in notes


@pytest.mark.parametrize(
    ("lead_us", "own_us", "without_detail", "expected_us"),
    [
        pytest.param(0, 5000, 1, 7000, id="the device idles for as long as the hooks take"),
        pytest.param(0, 50_000, 1, 19_800, id="it cannot idle for longer than the stretch"),
        pytest.param(5000, 5000, 1, 0, id="the host is ahead"),
        pytest.param(0, 5000, 0, 0, id="every iteration has detail"),
    ],
)
def test_the_hooks_delay_a_device_only_as_far_as_it_is_idle(lead_us, own_us, without_detail, expected_us):
    """The host issues a transfer every 200 microseconds."""
    rows = [Row(PART, "other", None, 0, 0, None, 0, None)]
    rows += [Row(TRANSFER, "all_reduce", 0, 0, at * US, US, (at + lead_us) * US, US) for at in range(0, 20_000, 200)]
    iteration = Iteration("train", 2, 0, 20_000 * US, 25_000 * US, 0)
    delay = OwnDelay(iteration, Detail("train", 2, rows, stream=0, own_ns=own_us * US), [], without_detail)
    assert delay.total_ns / US == pytest.approx(expected_us)


@pytest.mark.parametrize(("every", "expected_ms"), [(1, 0), (10, 0.9 * 7)])
def test_a_delay_that_adds_no_time_stands_for_waiting_only_in_iterations_without_detail(tmp_path, every, expected_ms):
    def waiting_ms(own_ns):
        options = {"sampled": lambda number: number % every == 0, "exchanges": 600, "own_ns": own_ns}
        run = write_ddp(tmp_path / str(own_ns), ranks=2, iterations=102, noise=0, **options)
        return report(run)["phases"]["train"]["waiting_ms"]

    assert waiting_ms(5000 * US) - waiting_ms(0) == pytest.approx(expected_ms, abs=0.1)


def test_on_the_cpu_the_hooks_time_stays_in_the_work():
    rows = [Row(TRANSFER, "send", None, None, at * US, US, at * US, US) for at in range(0, 20_000, 200)]
    iteration = Iteration("train", 2, 0, 20_000 * US, 20_000 * US, 0)
    assert OwnDelay(iteration, Detail("train", 2, rows, own_ns=5000 * US), []).total_ns == 0
