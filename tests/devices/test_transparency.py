"""One script gives the same results, errors, files and device memory with rankprof and without it."""

import pytest
from harness import DEVICES, JOBS, KIND, finish, rows, start, timing, torchrun_command
from transparency import SCENARIOS

import rankprof

MODES = {"bare": ([], {}), "the variable": ([], {"RANKPROF": 1, "RANKPROF_DIR": "out"}), "all detail": (["each"], {})}
PROFILED = pytest.mark.parametrize("mode", list(MODES)[1:])

pytestmark = pytest.mark.skipif(KIND != "cpu" and DEVICES < 2, reason="needs 2 devices")


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    """Nothing here is timed, so they run side by side."""
    folders = {mode: tmp_path_factory.mktemp("transparency") for mode in MODES}
    processes = {
        mode: start([*torchrun_command(2), JOBS / "transparency.py", *arguments], folders[mode], env)
        for mode, (arguments, env) in MODES.items()
    }
    try:
        return {mode: finish(process, folders[mode]) for mode, process in processes.items()}
    finally:
        for process in processes.values():
            process.terminate()


@PROFILED
@pytest.mark.parametrize("name", [each.__name__ for each in SCENARIOS[1:]])
def test_the_job_sees_no_difference(jobs, name, mode):
    for rank in (0, 1):
        assert jobs[mode].facts[rank][name] == jobs["bare"].facts[rank][name]


@PROFILED
@timing
def test_a_comm_hook_needs_no_more_memory(jobs, mode):
    """The backend's watchdog decides when tensors are freed, so readings vary in a bare job too. Memory that rankprof
    held would shift them all, and the two jobs would then have no reading in common.
    """
    for rank in (0, 1):
        (memory, result), (bare_memory, bare_result) = (jobs[each].facts[rank]["comm_hook"] for each in (mode, "bare"))
        assert (result, len(memory)) == (bare_result, len(bare_memory))
        for readings, bare_readings in zip(memory, bare_memory):
            assert set(readings) & set(bare_readings)


def test_the_bare_job_shows_what_is_compared(jobs):
    facts = jobs["bare"].facts[1]
    assert [result for result in facts.values() if isinstance(result, str)] == []
    assert facts["freed_send"][0] == [[value] for value in (1, 2, 3, 4, 5)]
    assert len(facts["comm_hook"][0]) == (0 if KIND == "cpu" else 4)
    assert len(set(facts["patched_by_the_job"][1])) == 6


@PROFILED
def test_the_jobs_files_are_the_same_and_it_was_recorded(jobs, mode):
    def own_files(job):
        files = (path for path in job.folder.rglob("*") if path.is_file() and not any(path.parent.glob("*.jsonl")))
        return {path.relative_to(job.folder): path.read_bytes() for path in files if "/." not in str(path)}

    assert own_files(jobs[mode]) == own_files(jobs["bare"]) != {}
    runs = [rankprof.load(folder) for folder in (jobs[mode].folder / "out").glob("2*")]
    assert {run.status for run in runs} == {"finished"}
    assert sum(len(rows(run, "transfers", rank=0, kind="all_reduce")) for run in runs) > 30
