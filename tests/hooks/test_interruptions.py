"""What a job's signal handler raises reaches the job, even if the signal comes while rankprof's code runs."""

import gc
import signal
import sys
import time

import pytest
from cpu_loops import Sleepy, X, sgd
from harness import rows

import rankprof
from rankprof.hooks.core.guard import guard, guarded


class Timeout(Exception):
    pass


@pytest.fixture
def alarm_raises():
    def set_handler(error):
        def handler(*_):
            raise error

        signal.signal(signal.SIGALRM, handler)

    before = signal.getsignal(signal.SIGALRM)
    yield set_handler
    signal.signal(signal.SIGALRM, before)
    guard.reset()


@pytest.mark.parametrize("error", [Timeout(), KeyboardInterrupt(), SystemExit(143)])
def test_a_signal_during_a_collection(alarm_raises, error, request):
    others = gc.callbacks[:]  # a signal would be lost in the callback that Hypothesis leaves behind
    gc.callbacks.clear()
    request.addfinalizer(lambda: gc.callbacks.extend(others))
    alarm_raises(error)
    gc.collect()  # Python also drops what is raised in the weak references' callbacks of earlier tests' garbage
    with rankprof.profile("runs") as run:
        model = Sleepy()
        optimizer = sgd(model)
        for number in range(6):
            model(X).sum().backward()
            if number == 3:
                with pytest.raises(type(error)) as caught:
                    signal.setitimer(signal.ITIMER_REAL, 0.01)  # with torch loaded, a collection takes far longer
                    gc.collect()
                    time.sleep(0.01)
            optimizer.step()
    assert (caught.value is error, sys.getprofile()) == (True, None)
    assert [row["gc_ms"] > 0 for row in rows(run, "iterations")][3:] == [True, False, False]


def test_a_signal_inside_a_hook_stops_the_recording_and_reaches_the_job(alarm_raises, monkeypatch, capsys):
    monkeypatch.delenv("_RANKPROF_RAISE")
    alarm_raises(Timeout("the step took too long"))
    with rankprof.profile("runs"), pytest.raises(Timeout):
        guarded(signal.raise_signal)(signal.SIGALRM)
    assert capsys.readouterr().err.count("recording has stopped") == 1
