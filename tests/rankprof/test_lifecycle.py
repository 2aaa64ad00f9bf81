"""Starting, stopping and failing, in one process on the CPU."""

import gc
import os
import signal
import sys
import threading
import time
import weakref
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from harness import ON_CPU, finish, median, planted, python, rows, script, start, timing

import rankprof
from rankprof.hooks.timing import timeline


@rankprof.span("decorated")
def double(value):
    return 2 * value


def use_every_call():
    model = rankprof.watch(torch.nn.Linear(2, 2))
    for _ in rankprof.iterate(range(3)):
        model(torch.ones(2)).sum().backward()
        with rankprof.ring_pass() as ring, ring.step() as step, step.communicate(), step.compute((0, 0)), step.wait():
            assert double(2) == 4
    with rankprof.iteration("eval"):
        pass
    assert len(rankprof.benchmark(list, warmup=1, repeat=2).slowest_ms) == 2


def test_outside_a_profile_the_calls_run_the_code_and_record_nothing(capsys):
    use_every_call()
    assert (os.listdir(), capsys.readouterr().err) == ([], "")


def test_the_variable_set_to_0_turns_a_profile_off(monkeypatch, capsys):
    monkeypatch.setenv("RANKPROF", "0")
    with rankprof.profile():
        use_every_call()
    assert (os.listdir(), capsys.readouterr().err) == ([], "")


def test_profile_takes_over_from_the_variable_and_keeps_its_watched_models(monkeypatch):
    monkeypatch.setenv("RANKPROF", "1")
    model = rankprof.watch(torch.nn.Linear(2, 2))
    with rankprof.profile("mine"), rankprof.iteration():
        model(torch.ones(2))
    assert os.listdir() == ["mine"]
    assert rankprof.load("mine").table("modules")["module"] == ["Linear"]


def test_a_profile_leaves_its_files_and_prints_one_summary(capsys):
    with rankprof.profile("runs", config="label"):
        os.chdir("runs")
        use_every_call()
    output = capsys.readouterr()
    assert (output.out, output.err.count("rankprof: ")) == ("", 1)
    assert output.err.startswith("rankprof: label, 1 rank on cpu, finished\n  train: ")
    assert {path.name for path in Path("rankprof-latest").glob("[!.]*")} == {
        *("rank-00000.jsonl", "peak_memory.csv", "step_time_summary.csv", "timings_pp1_world1_summary.txt"),
        *("ring_attention_profile.txt", "ring_attention_profile.json"),
    }


def test_each_profile_gets_a_folder_of_its_own():
    for count in (1, 2):
        with rankprof.profile("runs"):
            list(rankprof.iterate(range(count)))
    counts = [len(rankprof.load(path).table("iterations")["rank"]) for path in Path("runs").glob("2*")]
    assert (sorted(counts), len(rankprof.load("runs").table("iterations")["rank"])) == ([1, 2], 2)


def test_a_profile_inside_another_is_ignored_with_a_warning(capsys):
    with rankprof.profile("outer"):
        with rankprof.profile("inner"):
            list(rankprof.iterate(range(1)))
        list(rankprof.iterate(range(1)))
    assert (os.listdir(), rankprof.load("outer").table("iterations")["iteration"]) == (["outer"], [0, 1])
    assert "inside another" in capsys.readouterr().err


def test_a_run_with_nothing_to_time_says_so_and_why(capsys):
    with rankprof.profile("runs"):
        double(1)
    said = capsys.readouterr().err
    assert "so there are no timings. No optimizer stepped. Loop over rankprof.iterate(loader)" in said
    assert "only inside iterations, and 1 were outside" in said
    with rankprof.profile("runs"):
        list(rankprof.iterate(range(2)))
    assert "No train iteration was timed after warm-up" in capsys.readouterr().err
    assert not list(Path("runs").glob("*/timings*"))


@timing
def test_the_end_of_a_profile_leaves_no_patch_hook_or_thread():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2))
    checkpoint = sys.modules["torch.utils.checkpoint"]
    owners = torch._C, dist.ProcessGroup, dist.Work, torch.nn.Module, model, model[0]
    owners += checkpoint.CheckpointFunction, checkpoint._CheckpointFrame, torch.autograd.Variable, torch.cuda.CUDAGraph
    owners += torch.autograd.function._SingleLevelFunction, torch.autograd.function.BackwardCFunction, torch.cuda.Stream
    owners += rankprof.span, torch.utils.data.DataLoader, torch.utils.data.dataloader._SingleProcessDataLoaderIter
    hooks = sys.modules["torch.optim.optimizer"]

    def snapshot():
        callbacks = [
            *gc.callbacks,
            *hooks._global_optimizer_pre_hooks,
            *hooks._global_optimizer_post_hooks,
            torch.save,
            sys.exit,
        ]
        return [dict(vars(owner)) for owner in owners], callbacks, set(threading.enumerate())

    before = snapshot()
    with rankprof.profile(module_depth=1):
        rankprof.watch(model)
        use_every_call()
        assert snapshot() != before
    assert snapshot() == before


@timing
def test_iterate_counts_the_fetch_keeps_the_length_and_can_be_reused():
    class Slow:
        def __len__(self):
            return 4

        def __iter__(self):
            for item in range(4):
                time.sleep(0.02)
                yield item

    loader = rankprof.iterate(Slow())
    with rankprof.profile("runs"):
        assert (len(loader), list(loader), list(loader)) == (4, [0, 1, 2, 3], [0, 1, 2, 3])
        stepped = rankprof.iterate(iter("ab"), "stepped")
        assert (next(stepped), list(stepped)) == ("a", ["b"])
    run = rankprof.load("runs")
    assert [row["iteration"] for row in rows(run, "iterations", phase="train", finished=True)] == list(range(8))
    assert median(run, "iterations", "time_ms", phase="train") == planted(20, "cpu")


def test_iterate_starts_afresh_after_an_epoch_that_was_stepped_by_hand():
    loader = rankprof.iterate([1, 2, 3])
    assert (next(loader), list(loader), list(loader), list(loader)) == (1, [2, 3], [1, 2, 3], [1, 2, 3])


def test_iterate_keeps_no_batch_alive():
    with rankprof.profile():
        for batch in rankprof.iterate(torch.ones(1) for _ in range(2)):
            reference = weakref.ref(batch)
            del batch
            assert reference() is None


def test_an_iteration_left_by_break_is_recorded_but_not_timed():
    with rankprof.profile("runs", warmup=0):
        for number in rankprof.iterate(range(9)):
            if number == 2:
                break
    assert rankprof.load("runs").table("iterations")["finished"] == [True, True, False]


@timing
def test_an_exception_that_leaves_spans_open_is_untouched_and_the_next_iteration_is_right():
    error = KeyError("the job's own")
    with rankprof.profile("runs", warmup=0):
        with pytest.raises(KeyError) as caught, rankprof.iteration():
            rankprof.span("left open").__enter__()
            rankprof.ring_pass().__enter__().step().__enter__()
            raise error
        for _ in range(5):
            with rankprof.iteration(), rankprof.span("next"):
                time.sleep(0.02)
    assert (caught.value, error.__context__) == (error, None)
    run = rankprof.load("runs")
    assert [(row["name"], row["parent"], row["time_ms"] is None) for row in rows(run, "spans")[:2]] == [
        ("left open", None, True),
        ("next", None, False),
    ]
    assert median(run, "iterations", "time_ms", finished=True) == planted(20, "cpu")
    assert (run.status, run.table("ring_steps")["step"]) == ("finished", [])


@pytest.mark.parametrize(
    ("error", "status"),
    [
        (ValueError("bad"), "crashed"),
        (SystemExit(3), "crashed"),
        (SystemExit(0), "finished"),
        (KeyboardInterrupt(), "stopped"),
        (torch.cuda.OutOfMemoryError("Tried to allocate"), "out_of_memory"),
    ],
)
def test_the_record_says_how_the_rank_ended(error, status):
    with pytest.raises(type(error)), rankprof.profile("runs"):
        list(rankprof.iterate(range(3)))
        raise error
    assert rankprof.load("runs").status == status
    assert Path("runs/rankprof-latest/peak_memory.csv").exists() == (status != "out_of_memory")


@timing
def test_an_unwritable_folder_gets_one_warning_at_start_up(capsys):
    Path("file").write_text("mine")
    with rankprof.profile("file/runs"):
        (warning,) = capsys.readouterr().err.splitlines()
        use_every_call()
    assert "file/runs: Not a directory" in warning
    assert (capsys.readouterr().err, Path("file").read_text()) == ("", "mine")


def test_a_rank_that_gets_sigterm_while_it_closes_is_not_taken_for_a_killed_one():
    source = """
        import os, signal, rankprof
        from rankprof.hooks.record.writer import Writer
        with rankprof.profile("runs"):
            list(rankprof.iterate(range(3)))
            while not rankprof.job.lifecycle.state.session.recorder.flush():
                pass
            Writer.close = lambda *_: os.kill(os.getpid(), signal.SIGTERM)
    """
    assert python(source, check=False).status == -15
    assert rankprof.load("runs").status == "stopped"


def test_a_python_that_was_built_for_an_old_glibc_records(monkeypatch):
    monkeypatch.delattr("time.CLOCK_BOOTTIME", raising=False)
    with rankprof.profile("runs") as run:
        list(rankprof.iterate(range(3)))
    assert run.records[0].fact("process_start_ns", int) < 0


def test_an_error_of_ours_gets_one_warning_and_the_job_goes_on(monkeypatch, capsys):
    monkeypatch.delenv("_RANKPROF_RAISE")
    with rankprof.profile("runs"):
        list(rankprof.iterate(range(3)))
        monkeypatch.setattr(timeline.Timeline, "open", lambda *_: 1 / 0)
        use_every_call()
    assert capsys.readouterr().err.count("recording has stopped and the job goes on, after ZeroDivisionError") == 1
    run = rankprof.load("runs")
    assert run.table("iterations")["iteration"] == [0, 1, 2]
    assert [incident.kind for incident in run.records[0].incidents] == ["profiler_error"]


@timing
def test_a_running_job_can_be_read_and_a_killed_one_leaves_a_record_that_opens():
    source = """
        import time, rankprof
        with rankprof.profile("runs"):
            for number in rankprof.iterate(range(6)):
                with rankprof.span("stuck"):
                    time.sleep(600 * (number == 5))
    """
    process = start([sys.executable, script(source)], ".", ON_CPU)
    try:
        deadline, record = time.monotonic() + 120, Path("runs/rankprof-latest/rank-00000.jsonl")
        while not (record.exists() and "heartbeat" in record.read_text()):
            assert time.monotonic() < deadline
            time.sleep(0.1)
        run = rankprof.load("runs")
        assert (run.status, *run.records[0].heartbeat[2:5]) == ("running", ["stuck"], "train", 5)
    finally:
        process.kill()
    assert finish(process, ".", check=False).status == -signal.SIGKILL
    run = rankprof.load("runs")
    assert (run.status, run.table("iterations")["iteration"]) == ("crashed", [0, 1, 2, 3, 4])


def test_under_the_variable_a_forked_child_writes_nothing_and_a_crash_is_recorded():
    job = python(
        """
        import os, sys, rankprof
        for number in rankprof.iterate(range(3)):
            if number == 1 and os.fork() == 0:
                list(rankprof.iterate(range(50), "child"))
                sys.exit()
        os.wait()
        raise OSError("the job's own")
        """,
        env={**ON_CPU, "RANKPROF": 1},
        check=False,
    )
    assert job.status == 1
    assert "OSError: the job's own" in job.stderr
    assert len(list(Path("rankprof-runs").glob("2*/*.jsonl"))) == 1
    run = rankprof.load("rankprof-runs")
    assert (run.status, run.table("iterations")["phase"]) == ("crashed", ["train"] * 3)
