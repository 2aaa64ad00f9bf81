import re
import sys

import pytest
from harness import DEVICES, KIND, SIMULATED, needs_cuda, python, run, slow, slow_but_on_cuda, slow_on_ascend, timing

WRONG_TIMER = """
    import os, sys, torch
    from rankprof.cli import main
    from rankprof.doctor import run_checks
    from rankprof.hooks.timing import timeline

    between = timeline.device_ns_between
    timeline.device_ns_between = lambda *marks: round(1.2 * between(*marks))
    run_checks.CHECKS, run_checks._ATTEMPTS = run_checks.CHECKS[:2], 1
    os.environ.update(RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    sys.exit(main(["doctor"]))
"""


def results(job):
    return dict(re.findall(r"^(\S.*?)  .*  (pass|FAIL)$", job.stdout, re.MULTILINE))


@slow_on_ascend
@timing
def test_the_doctor_passes_here_whatever_the_jobs_settings():
    queues = 1 if KIND == "cuda" else 8
    env = {"RANKPROF": 0, "RANKPROF_DIR": "unused", "CUDA_DEVICE_MAX_CONNECTIONS": queues}
    job = run([sys.executable, "-m", "rankprof", "doctor"], env=env)
    expected = {"peak memory", "iteration", "span", "forward", "backward", "overhead, with detail"}
    expected |= {"host not held up", "overlap of two streams"} if KIND != "cpu" else set()
    expected |= {f"idle time, by a {'stopwatch' if SIMULATED else 'trace'}"} if KIND != "cpu" else set()
    expected |= {"ring compute", "ring wait"} if DEVICES != 1 else set()
    expected |= {"overlap in a ring"} if DEVICES > 1 else set()
    assert results(job) == dict.fromkeys(expected, "pass")
    assert "Start-up through RANKPROF=1 is installed.\n" in job.stdout
    assert (f"variables: CUDA_DEVICE_MAX_CONNECTIONS={queues}\n" in job.stdout, list(job.folder.iterdir())) == (
        True,
        [],
    )


@slow_but_on_cuda
@timing
@slow
def test_the_doctor_fails_when_a_timer_is_wrong():
    job = python(WRONG_TIMER, check=False)
    assert (job.status, results(job)["iteration"], results(job)["peak memory"]) == (1, "FAIL", "pass")


@needs_cuda
@timing
@slow
def test_samples_that_lie_far_apart_do_not_lean_to_long_calls():
    """A run's first iterations have the longest periods. Its host lets go of the GIL often, but only for a moment."""
    source = """
        import planted
        from rankprof.doctor import bench, checks
        checks._IDLE_ITERATIONS, device = 16, bench.Bench()
        found = [next(checks.idle_time(device, 1)) for _ in range(30)]
        planted.tell(errors=[each.ours - each.independent for each in found if each.ours is not None])
    """
    errors = python(source).facts[0]["errors"]
    assert len(errors) > 20
    assert sum(errors) / len(errors) == pytest.approx(0, abs=3)
