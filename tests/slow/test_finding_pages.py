"""The page of each kind of finding that takes a real job, on simulated CUDA devices and in a real browser."""

import campaign
import pages
import pytest
from harness import run_in, timing
from pages import PLANTED, check_finding, show

chromium, driver, pytestmark = pages.chromium, pages.driver, pages.needs_browser

BY_NAME = {case["name"]: case for case in PLANTED}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    shared = [{"iterations": 20, **case} for case in PLANTED if case["fault"] in campaign.SLOWDOWNS]
    uneven = [case for case in PLANTED if case["fault"] not in campaign.SLOWDOWNS]
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("pages"))
        run_in("cuda", ["python", *campaign.command(shared)[1:]], "cuda")
        with pytest.raises(AssertionError, match="OutOfMemoryError"):  # its last case runs out of memory
            run_in("cuda", ["python", *campaign.command(uneven)[1:]], "cuda", campaign.slow_link(BY_NAME["link"]))
    return folder


@pytest.mark.parametrize("name", BY_NAME)
@timing
def test_a_finding_stands_beside_its_chart(folder, driver, name):
    show(driver, "report", folder / name, theme="dark")
    check_finding(driver, campaign.report(folder / name), campaign.expected(BY_NAME[name])["kind"])
