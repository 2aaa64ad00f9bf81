import os

import hypothesis
import pytest

for name in [name for name in os.environ if name.startswith("RANKPROF")]:
    del os.environ[name]
# In tests our own errors rise, where a job would get a warning. Jobs that the tests start inherit this.
os.environ["_RANKPROF_RAISE"] = "1"
os.environ["OMP_NUM_THREADS"] = "1"

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
hypothesis.settings.load_profile("seeded")
pytest.register_assert_rewrite("cpu_loops", "harness", "pages", "records")

ONLY_TIMING_FAILED = 75


def pytest_sessionfinish(session):
    """`.ci/run` tries again only for this status, which says that no other kind of test failed."""
    results = session.config.pluginmanager.get_plugin("terminalreporter").stats
    failures = [*results.get("failed", []), *results.get("error", [])]
    if session.exitstatus == pytest.ExitCode.TESTS_FAILED and all("timing" in each.keywords for each in failures):
        session.exitstatus = ONLY_TIMING_FAILED


@pytest.fixture(autouse=True)
def fresh_process(tmp_path, monkeypatch):
    """Each test gets its own working folder, and what rankprof remembers about its process starts anew."""
    from rankprof import text
    from rankprof.hooks.record.recorder import Recorder
    from rankprof.job import lifecycle

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(text, "_said", set())
    monkeypatch.setattr(Recorder, "opened_in_process", False)
    lifecycle.state.__init__()
    yield
    lifecycle.stop(lifecycle.state.profile, None)
