"""The time that rankprof's own detail adds to an iteration is not the job's fault."""

from campaign import report
from synthetic import write_ddp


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
