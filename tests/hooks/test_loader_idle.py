"""Whether a loader is idle is told from its own workers and threads, whatever else waits in the job."""

import queue
import threading
import time

import pytest
import torch

from rankprof.hooks.iterations.loaders import Loaders


@pytest.fixture
def waiting_for_room():
    """The id of a thread that waits for room in a queue."""
    full = queue.Queue(1)
    full.put(0)
    thread = threading.Thread(target=full.put, args=(1,))
    thread.start()
    while not full.not_full._waiters:
        time.sleep(0.001)
    yield thread.ident
    full.get()
    thread.join()


class Slow(torch.utils.data.Dataset):
    def __len__(self):
        return 3

    def __getitem__(self, index):
        time.sleep(2 * (index == 1))
        return index


def test_only_the_given_threads_count_as_prefetchers(waiting_for_room):
    assert Loaders().idle_share({waiting_for_room}) == 1
    assert Loaders().idle_share({threading.get_ident()}) == Loaders().idle_share(set()) == 0


def test_a_full_queue_elsewhere_does_not_make_busy_workers_idle(waiting_for_room):
    loaders, batches = Loaders(), iter(torch.utils.data.DataLoader(Slow(), num_workers=1))
    next(batches)
    loaders.fetched(vars(batches))
    assert loaders.idle_share({waiting_for_room}) == 0
    assert len(list(batches)) == 2
    loaders.fetched(vars(batches))
    assert loaders.idle_share(set()) == 1
