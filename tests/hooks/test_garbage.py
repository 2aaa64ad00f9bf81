"""A full garbage collection is named as the cause of its pause, wherever it began."""

import gc
import threading

import pytest
from campaign import report
from cpu_loops import Sleepy, X, sgd, update
from harness import timing

import rankprof
from rankprof.hooks.core.guard import guarded


def on_another_thread():
    thread = threading.Thread(target=gc.collect)
    thread.start()
    thread.join()


@timing
@pytest.mark.parametrize("collect", [gc.collect, on_another_thread, guarded(gc.collect)], ids=["own", "other", "hook"])
def test_a_collection_is_not_put_down_to_the_line_that_it_stops(collect):
    model, _kept = Sleepy(10), [[] for _ in range(1_000_000)]
    with rankprof.profile("runs"):
        optimizer = sgd(model)
        for number in range(32):
            loss = model(X)
            if number % 10 == 5:
                collect()
            update(optimizer, loss)
    (finding,) = report("runs")["findings"]
    assert (finding["kind"], finding["cause"]) == ("spike", "gc")
    assert finding["message"].startswith("3 of 30 iterations paused")
