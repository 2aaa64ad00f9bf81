"""What the tests of pages share. A module that imports the two fixtures has one browser for all its tests."""

import json
from pathlib import Path

import campaign
import pytest

from rankprof.cli import main

browser = pytest.importorskip("browser")
needs_browser = pytest.mark.skipif(not (browser.PROGRAM and browser.DRIVER), reason="needs chromium and chromedriver")
PAGE = Path("page.html")
# For each kind of finding, how the title of the chart beside it may begin.
CHARTS = {
    "slow_rank": ("A mean iteration on each rank", "Each rank in each iteration", "Device time on each rank"),
    **dict.fromkeys(("uneven_work", "uneven_generation"), ("A mean iteration on each rank", "Each rank in each iter")),
    "slow_link": "Time on each link",
    **dict.fromkeys(("slow_stage", "pipeline_bubble"), "A mean iteration on each stage"),
    "ring_imbalance": "Each rank in each step",
    "expert_imbalance": "Tokens for the experts",
    "data_loading": ("A mean iteration on each rank", "Time of each iteration"),
    **dict.fromkeys(("exposed_communication", "extra_communication", "debug_mode"), "Where an iteration's time goes"),
    "host_bound": ("What the host runs while the device is idle", "Where the training thread spends its time"),
    "device_sync": "Why the device is idle",
    **dict.fromkeys(("recompilation", "spike", "drift"), "Time of each iteration"),
    "memory_growth": ("Memory held between iterations", "Host memory of rank"),
    "memory_imbalance": "Peak memory of each rank",
    **dict.fromkeys(("allocator_retries", "stray_memory", "out_of_memory"), "What each rank holds"),
    **dict.fromkeys(("hang", "crash", "collective_mismatch"), ("The job's ranks", "Host memory of rank")),
}
# Cases of `campaign` for the kinds of finding that take a real job.
_SHARED = "host_bound reads_back recompiles no_sync_missing hot_expert few_microbatches rollout debugging_left_on"
PLANTED = [
    {"name": "backward", "fault": "backward", "rank": 2},
    {"name": "stage", "layout": "pipeline", "fault": "stage", "rank": 1},
    {"name": "causal", "layout": "ring", "fault": "causal"},
    {"name": "link", "layout": "lone ring", "fault": "link", "rank": 2, "direction": -1, "size": 0.5},
    {"name": "oom", "fault": "oom", "rank": 1, "since": 8},
    *(
        {"name": each, "fault": each, "rank": 1}
        for each in (*_SHARED.split(), "crowded_allocator", "loads_onto_device_0")
    ),
]


@pytest.fixture(scope="module")
def chromium():
    with browser.chromium() as driver:
        yield driver


@pytest.fixture
def driver(chromium):
    """The test fails if its page logs anything, or asks for any other file."""
    chromium.get("about:blank")
    chromium.get_log("performance")
    yield chromium
    assert chromium.get_log("browser") == []
    events = [json.loads(entry["message"])["message"] for entry in chromium.get_log("performance")]
    urls = {each["params"]["request"]["url"] for each in events if each["method"] == "Network.requestWillBeSent"}
    assert {url for url in urls if not url.startswith("data:")} == {PAGE.resolve().as_uri()}


def show(driver, *arguments, **screen):
    assert main([*map(str, arguments), "--html", str(PAGE)]) == 0
    browser.show(driver, PAGE, **screen)


def texts(driver, selector):
    """Of the elements that can be seen."""
    script = "return [...document.querySelectorAll(arguments[0])].filter(each => each.checkVisibility())"
    return driver.execute_script(f"{script}.map(each => each.textContent.trim())", selector)


def text(driver, selector):
    (found,) = texts(driver, selector)
    return found


def figure(driver, title):
    """The last that has such a title, which is not the one beside a finding."""
    return driver.find_elements("xpath", f'//*[contains(@class, "figure")][*[1][starts-with(., "{title}")]]')[-1]


def rows(inside):
    """The rows of a table that can be seen, as the text of each cell by its heading."""
    script = """
        const table = arguments[0].querySelector("table");
        return [...table.rows].filter(row => !row.hidden).map(row => [...row.cells].map(cell => cell.textContent));
    """
    heads, *body = inside.parent.execute_script(script, inside)
    return [{head: cell for head, cell in zip(heads, row) if head} for row in body]


def tiles(driver):
    return dict(zip(texts(driver, "#tiles dt"), texts(driver, "#tiles .value")))


def check_both_widths(driver):
    """Nothing overprints or sticks out, and on a phone a swipe over each kind of chart scrolls the page."""
    for width in (browser.DESKTOP, browser.PHONE):
        browser.resize(driver, width)
        assert browser.overprints(driver) == []
        assert browser.page_width(driver) <= width
    for selector in ("article .bodies", "section:not(#findings) .canvas", "section:not(#findings) .scroller"):
        for chart in driver.find_elements("css selector", selector)[:1]:
            assert browser.swipe(driver, chart) > 50


def check_finding(driver, report, kind):
    """The open page has that report's findings, and the one of that kind stands beside its chart."""
    findings = report["findings"]
    cards = driver.find_elements("css selector", "article")
    assert len(cards) == len(findings) and kind in campaign.kinds_found(report)
    card, finding = next(pair for pair in zip(cards, findings) if pair[1]["kind"] == kind)
    words, chart = card.find_elements("xpath", "*")
    assert all(line.strip() in words.text for line in (finding["advice"], *finding["evidence"]))
    assert chart.text.startswith(CHARTS[kind])
    assert chart.find_elements("css selector", ".trace, .hm image, td.bar i, .call, .rank-grid i")
    assert chart.rect["x"] > words.rect["x"] + words.rect["width"] and chart.rect["y"] == words.rect["y"]
    check_both_widths(driver)
