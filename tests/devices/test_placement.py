"""The devices that are read are those that hold the model, whichever is current."""

import pytest
from harness import DEVICES, KIND, csv_values, exported, median, planted, python, timing

import rankprof

pytestmark = pytest.mark.skipif(DEVICES < 3, reason="needs three accelerators, real or simulated")

SOURCE = """
    import planted, torch, rankprof
    from planted import KIND, accelerator as api

    class Layer(torch.nn.Linear):
        def __init__(self, index, mib):
            super().__init__(16, 16, device=f"{KIND}:{index}")
            self.mib = mib

        def forward(self, x):
            with api.device(self.weight.device):
                planted.work(15)
            torch.empty(self.mib << 20, dtype=torch.uint8, device=self.weight.device)
            return super().forward(x.to(self.weight.device))

    planted.start()
    scrap = torch.ones(1, device=f"{KIND}:0")
    for name, layers in (("elsewhere", [(1, 64)]), ("spanning", [(0, 16), (2, 256)])):
        with rankprof.profile(name):
            model = torch.nn.Sequential(*(Layer(*each) for each in layers))
            optimizer, x = torch.optim.SGD(model.parameters(), lr=0.1), torch.ones(4, 16, device=model[0].weight.device)
            for _ in range(10):
                model(x).sum().backward()
                optimizer.step()
        planted.tell(**{name: max(api.max_memory_allocated(index) for index, _ in layers)})
        del model, optimizer
    left_over = torch.empty(512 << 20, dtype=torch.uint8, device=f"{KIND}:0")
    with rankprof.profile("later"):
        del left_over
        for _ in rankprof.iterate(range(3)):
            scrap + 1
"""


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return python(SOURCE, folder=tmp_path_factory.mktemp("placement"))


@pytest.mark.parametrize(("name", "least_mib"), [("elsewhere", 64), ("spanning", 256)])
def test_a_ranks_peak_is_the_highest_of_the_devices_that_hold_its_model(job, name, least_mib):
    assert csv_values(job.folder / name, "peak_memory.csv") == [job.facts[0][name] / 2**20]
    assert job.facts[0][name] >= least_mib << 20


def test_a_peak_that_was_still_held_when_a_profile_began_is_not_that_profiles(job):
    assert set(exported(job.folder / "later")) == {"step_time_summary.csv", "timings_pp1_world1_summary.txt"}


@timing
def test_a_job_that_leaves_device_0_current_is_timed_on_its_own(job):
    run = rankprof.load(job.folder / "elsewhere")
    assert (run.table("ranks")["device"], median(run, "iterations", "time_ms")) == ([f"{KIND}:1"], planted(15))
