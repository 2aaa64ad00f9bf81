"""A full garbage collection is named as the cause of its pause, and frees what it would without rankprof."""

import gc
import threading
import time
import weakref

import pytest
from campaign import report
from cpu_loops import Sleepy, X, sgd, update
from harness import timing

import rankprof
from rankprof.hooks.core.guard import guarded
from rankprof.hooks.core.stacks import frames_of_thread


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


class Cycle:
    def __init__(self, on_freeing=lambda: None):
        self.itself, self.on_freeing = self, on_freeing

    def __del__(self):
        self.on_freeing()


@timing
def test_the_jobs_collection_is_not_skipped_while_another_thread_is_in_one():
    is_inside = threading.Event()

    def collect_slowly():
        Cycle(lambda: (is_inside.set(), time.sleep(0.02)))
        gc.collect(0)

    with rankprof.profile("runs"):
        alive = weakref.ref(held := Cycle())
        (thread := threading.Thread(target=collect_slowly)).start()
        assert is_inside.wait(30)
        del held
        gc.collect()
        assert alive() is None
        thread.join()


def test_a_collection_inside_a_finalizer_is_skipped_at_once(monkeypatch):
    found, sleeps = [], []
    with rankprof.profile("runs"):
        monkeypatch.setattr(time, "sleep", sleeps.append)
        Cycle(lambda: found.append(gc.collect(generation=2)))
        gc.collect()
    assert (found, sleeps) == ([0], [])


def test_a_sample_does_not_keep_the_globals_of_generated_code_alive():
    scope = {"__name__": "generated", "held": Cycle(), "sample": lambda: frames_of_thread(threading.get_ident())}
    alive, fields = weakref.ref(scope["held"]), eval("sample()", scope)
    del scope
    gc.collect()
    assert ("generated" in fields, alive()) == (True, None)
