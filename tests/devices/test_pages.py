"""The page of each kind of finding that takes a real job, in a real browser."""

import campaign
import pages
import pytest
from harness import KIND, SIMULATED, run, slow, timing
from pages import PLANTED, check_finding, show

chromium, driver = pages.chromium, pages.driver
pytestmark = [
    slow,
    pages.needs_browser,
    pytest.mark.skipif(KIND != "cuda" or not SIMULATED, reason="needs simulated CUDA"),
]

BY_NAME = {case["name"]: case for case in PLANTED}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pages")
    shared = [{"iterations": 20, **case} for case in PLANTED if case["fault"] in campaign.SLOWDOWNS]
    uneven = [case for case in PLANTED if case["fault"] not in campaign.SLOWDOWNS]
    run(campaign.command(shared), folder)
    run(campaign.command(uneven), folder, campaign.slow_link(BY_NAME["link"]), check=False)
    return folder


@pytest.mark.parametrize("name", BY_NAME)
@timing
def test_a_finding_stands_beside_its_chart(folder, driver, name):
    show(driver, "report", folder / name, theme="dark")
    check_finding(driver, campaign.report(folder / name), campaign.expected(BY_NAME[name])["kind"])
