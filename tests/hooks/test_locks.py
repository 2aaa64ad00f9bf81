"""A hook's lock keeps threads apart, and cannot hang the job."""

import threading
import time

from rankprof.hooks.core.locks import BoundedLock


def test_a_thread_waits_for_the_holder():
    lock, order = BoundedLock(), []
    other = threading.Thread(target=lock.run, args=(order.append, "other"))

    def hold():
        other.start()
        time.sleep(0.05)
        lock.run(order.append, "holder")

    lock.run(hold)
    other.join()
    assert order == ["holder", "other"]


def test_a_holder_that_is_stuck_stops_no_other_thread():
    lock, holds, may_leave = BoundedLock(), threading.Event(), threading.Event()
    stuck = threading.Thread(target=lock.run, args=(lambda: (holds.set(), may_leave.wait(60)),))
    stuck.start()
    holds.wait()
    assert [lock.run(abs, -number) for number in range(100)] == list(range(100))
    assert stuck.is_alive()
    may_leave.set()
    stuck.join()
