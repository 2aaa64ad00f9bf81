"""Whatever befalls a job or its disk, the job goes as it would without us, and its record opens."""

import gc
import json
import os
import re
import resource
import shutil
import signal
import sys
import threading
import time
import traceback
import tracemalloc
from pathlib import Path

import pytest
from campaign import report
from harness import ON_CPU, SLOW, python, rows, timing, torchrun

import rankprof
from rankprof.hooks.record import encoder, record_file, writer
from rankprof.hooks.timing import part_times
from rankprof.job import lifecycle
from rankprof.job.exports import Refresher

UNGUARDED = {**ON_CPU, "_RANKPROF_RAISE": None}


@timing
def test_after_sigkill_the_record_opens_and_lacks_at_most_half_a_second():
    due = json.loads(python("victims.py", 200 if SLOW else 20, env=ON_CPU).stdout)
    assert sum(last >= 0 for last in due) > len(due) / 2
    for number, last in enumerate(due):
        run = rankprof.load(f"runs{number}")
        numbers = run.table("iterations")["iteration"]
        assert (numbers, run.status, run.damage) == (list(range(len(numbers))), "crashed", [])
        assert len(numbers) > last


@pytest.fixture(scope="module")
def exits(tmp_path_factory):
    job = python("exits.py", folder=tmp_path_factory.mktemp("exits"), env=UNGUARDED)
    return job.folder, json.loads(job.stdout)


@pytest.mark.parametrize(
    ("way", "exit_status", "status"),
    [
        ("sigterm", -signal.SIGTERM, "stopped"),
        ("sigterm while stuck", -signal.SIGTERM, "stopped"),
        ("handler before", 143, "stopped"),
        ("handler after", 143, "stopped"),
        ("handler outlives", 143, "finished"),
        ("faulthandler outlives", 0, "finished"),
        ("ctrl-c", 1, "stopped"),
        ("os._exit", 5, "crashed"),
        ("exception", 1, "crashed"),
        ("fork", 0, "finished"),
    ],
)
@timing
def test_the_jobs_handlers_traceback_and_exit_status_are_its_own(exits, way, exit_status, status):
    folder, outcomes = exits
    without, with_us = outcomes[way]
    assert with_us[0] == without[0] == exit_status
    assert with_us[1] == without[1]
    run = rankprof.load(folder / way)
    assert (run.status, len(run.table("iterations")["rank"]) >= 3) == (status, True)


@pytest.mark.parametrize("first", range(4 if SLOW else 1))  # all the functions would take too long for one job
def test_an_error_in_any_hook_gets_one_warning_and_the_losses_are_the_same(first):
    facts = torchrun(2, "injected.py", first, 4 if SLOW else 30, env=UNGUARDED).facts
    assert len(facts[0]["tried"]) > (150 if SLOW else 12)
    assert facts[0]["harmful"] == facts[1]["harmful"] == []


def iterate(count):
    for _ in rankprof.iterate(range(count)):
        pass


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def dropped():
    (note,) = (note for note in report("runs")["notes"] if "dropped" in note)
    return int(re.search(r"(\d+) lines were dropped", note)[1])


def kept():
    return len(rankprof.load("runs").table("iterations")["rank"])


@pytest.mark.parametrize("recovers", [True, False])
@timing
def test_a_full_disk_gets_one_warning_and_what_is_dropped_is_counted(recovers, monkeypatch, capsys):
    monkeypatch.setattr(writer, "MAX_BACKLOG", 2000)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        with rankprof.profile("runs"):
            iterate(100)
            resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
            for _ in range(8):
                iterate(1000)
                time.sleep(0.1)
            assert len(lifecycle.state.session.recorder.writer._lines) < 2100
            if recovers:
                resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert capsys.readouterr().err.count("cannot write the record") == 1
    assert (rankprof.load("runs").status, rankprof.load("runs").damage) == ("finished", [])
    assert 0 < 8100 - kept() <= dropped() < 8100 - kept() + 50


def test_a_read_only_disk_gets_one_warning(capsys):
    with rankprof.profile("/proc/rankprof"):
        iterate(1000)
    assert re.fullmatch(r"rankprof: cannot write the record in /proc/rankprof: .*\n", capsys.readouterr().err)


def test_a_stalled_disk_holds_up_neither_training_nor_the_end(monkeypatch, capsys):
    """A pipe that nobody reads takes the file's place, so the writer blocks in the kernel."""
    monkeypatch.setattr(writer, "MAX_BACKLOG", 2000)
    reading, writing = os.pipe()
    create = record_file.create_record
    monkeypatch.setattr(record_file, "create_record", lambda *place: (create(*place)[0], writing))
    try:
        with rankprof.profile("runs"):
            own = lifecycle.state.session.recorder.writer
            for _ in range(8):
                iterate(1500)
                time.sleep(0.1)
        assert own._thread.is_alive()
        assert len(own._lines) < 2100
        assert capsys.readouterr().err.count("rankprof: ") == 1
    finally:
        os.close(reading)
        own._thread.join()


def test_a_folder_that_is_deleted_gets_one_warning_and_a_new_record(capsys):
    with rankprof.profile("runs", config="mine"):
        iterate(100)
        until(lambda: Path("runs/rankprof-latest").exists() and report("runs") and kept() == 100)
        shutil.rmtree("runs", ignore_errors=True)  # the writer may be making a file in it
        until(Path("runs/rankprof-latest").exists)
        iterate(50)
    assert capsys.readouterr().err.count("cannot write the record") == 1
    assert (kept(), rankprof.load("runs").config, dropped() >= 100) == (50, "mine", True)


def test_spans_from_several_threads_keep_their_own_nesting():
    def work(name):
        for _ in range(200):
            with rankprof.span(name), rankprof.span(f"{name} inner"):
                time.sleep(0)

    with rankprof.profile("runs"), rankprof.iteration():
        threads = [threading.Thread(target=work, args=(f"thread {number}",)) for number in range(3)]
        for thread in threads:
            thread.start()
        work("main")
        for thread in threads:
            thread.join()
    spans = rows(rankprof.load("runs"), "spans")
    assert len(spans) == 4 * 400
    assert all(row["parent"] == (row["name"][:-6] if row["name"].endswith("inner") else None) for row in spans)
    assert all(row["host_ms"] is not None for row in spans)


def writing():
    """Whether our threads are at work on the record or the exports, for which they hold memory for a while."""
    frames = (frame for top in sys._current_frames().values() for frame, _ in traceback.walk_stack(top))
    return any(frame.f_code in (writer.Writer._flush.__code__, Refresher._refresh.__code__) for frame in frames)


def traced_bytes_at_rest():
    sizes = []
    while len(sizes) < 3:
        time.sleep(0.03)
        if not writing():
            gc.collect()  # which also empties Python's free lists
            size = tracemalloc.get_traced_memory()[0]
            sizes += [] if writing() else [size]
    return min(sizes)


@pytest.mark.parametrize("misuse", ["none", "names", "unclosed iterations", "unclosed spans", "threads"])
def test_memory_stays_flat(misuse, monkeypatch):
    monkeypatch.setattr(encoder, "MAX_NAMES", 20)
    monkeypatch.setattr(part_times, "MAX_INTERVALS", 20)

    def stretch(first):
        for number in range(first, first + 1500):
            if misuse == "unclosed iterations":
                rankprof.iteration(f"phase {number}").__enter__()
                continue
            with rankprof.iteration(), rankprof.span(f"batch {number}" if misuse == "names" else "batch"):
                if misuse == "unclosed spans":
                    rankprof.span("open").__enter__()
                elif misuse == "threads":
                    thread = threading.Thread(target=rankprof.span("aside")(list))
                    thread.start()
                    thread.join()
        own = lifecycle.state.session.recorder.writer
        until(lambda: not own._lines and not own._file._unwritten)
        return traced_bytes_at_rest()

    tracemalloc.start()
    try:
        with rankprof.profile("runs"):
            sizes = [stretch(first) for first in (0, 1500, 3000)]
    finally:
        tracemalloc.stop()
    assert sizes[2] - sizes[1] < 60_000
    assert rankprof.load("runs").status == "finished"
