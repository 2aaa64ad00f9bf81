"""The page, in a real browser."""

import json
from pathlib import Path

import pytest
from harness import timing
from records import ring_iteration, ring_schedule, write_rank
from synthetic import write_ddp

from rankprof.cli import main
from rankprof.schema import FORWARD, Detail, Row

browser = pytest.importorskip("browser")
ActionChains = pytest.importorskip("selenium.webdriver").ActionChains
pytestmark = pytest.mark.skipif(not (browser.PROGRAM and browser.DRIVER), reason="needs chromium and chromedriver")

HOSTILE = '</script><img src=x onerror="alert(1)"><b>%{x}$data'


@pytest.fixture(scope="module")
def driver():
    with browser.chromium() as driver:
        yield driver


@pytest.fixture(autouse=True)
def no_error_or_request(driver):
    driver.get("about:blank")
    driver.get_log("performance")
    yield
    assert driver.get_log("browser") == []
    events = [json.loads(entry["message"])["message"] for entry in driver.get_log("performance")]
    urls = [each["params"]["request"]["url"] for each in events if each["method"] == "Network.requestWillBeSent"]
    assert [url for url in urls if not url.startswith("data:")] == [Path("page.html").resolve().as_uri()]


def show(driver, folder, theme="light"):
    assert main(["report", str(folder), "--html", "page.html"]) == 0
    browser.show(driver, "page.html", theme)


def text(driver, selector):
    return driver.execute_script("return document.querySelector(arguments[0]).textContent", selector)


def point_at(driver, chart, x, y):
    """Moves the mouse to shares of a chart's width and height, and returns what it shows."""
    area = driver.find_element("css selector", f"#{chart} .nsewdrag")
    driver.execute_script("arguments[0].scrollIntoView({block: 'center'})", area)
    offsets = round((x - 0.5) * area.size["width"]), round((y - 0.5) * area.size["height"])
    ActionChains(driver).move_to_element_with_offset(area, *offsets).pause(0.3).perform()
    return text(driver, f"#{chart} .hoverlayer")


def row_brightness(driver):
    """Of the map as it is drawn, down its middle."""
    return driver.execute_async_script("""
        const image = new Image(), done = arguments[0];
        image.onload = () => {
            const context = new OffscreenCanvas(image.width, image.height).getContext("2d");
            context.drawImage(image, 0, 0);
            done([...context.getImageData(image.width * 0.26, 0, 1, image.height).data].filter((_, at) => at % 4 == 0));
        };
        image.src = document.querySelector("#map .hm image").href.baseVal;
    """)


@pytest.mark.parametrize(("theme", "paper"), [("light", "rgb(255, 255, 255)"), ("dark", "rgb(20, 23, 28)")])
@timing
def test_the_straggler_is_visible_and_hovering_and_choosing_work(driver, theme, paper):
    show(driver, write_ddp("runs", extra=lambda rank, _: {"backward": 25 * (rank == 2)}, noise=0), theme)
    assert text(driver, "h1").startswith("Rank 2 is slow in backward")
    assert driver.execute_script("return getComputedStyle(document.body).backgroundColor") == paper
    reds = row_brightness(driver)
    assert [reds[round((rank + 0.5) * len(reds) / 4)] > 200 for rank in range(4)] == [False, False, True, False]
    assert point_at(driver, "map", 0.275, 0.625) == "rank 2, iteration 7work: 124 ms"
    driver.find_element("xpath", "//button[.='waiting']").click()
    assert point_at(driver, "map", 0.525, 0.375) == "rank 1, iteration 12waiting: 26 ms"
    ActionChains(driver).click().pause(0.4).perform()
    assert "rank 1median" in text(driver, "#rank-detail") and "waiting26.00" in text(driver, "#rank-detail")
    assert text(driver, "#iteration-detail").startswith("Iteration 12")
    driver.find_element("id", "rank").send_keys("\b2")
    assert "waiting1.00" in text(driver, "#rank-detail")


@timing
def test_at_1024_ranks_the_page_is_small_and_keeps_a_lone_outlier(driver):
    def extra(rank, number):
        return {"backward": 12 * (rank == 517), "data": 300 * ((rank, number) == (77, 9))}

    show(driver, write_ddp("runs", 1024, 14, extra))
    assert Path("page.html").stat().st_size < 5e6
    reds = row_brightness(driver)
    assert reds.index(max(reds)) / len(reds) == pytest.approx(517 / 1024, abs=0.01)
    assert point_at(driver, "map", 7.5 / 12, 76 / 1024).startswith("rank 77, iteration 9work: 39")
    assert text(driver, "#iteration-detail").startswith("Iteration 9: a spike")


@timing
def test_hostile_names_stay_text_and_the_rings_steps_are_mapped(driver):
    for rank in range(2):
        lines = []
        for number in range(6):
            summary, detail = ring_iteration(
                number, [("fwd", ring_schedule(2), [(3, 1, 2 + rank, 9)] * 2)], phase=HOSTILE
            )
            module = Row(FORWARD, HOSTILE[:38], None, 0, 0, 10**6, 0, 10**6)
            lines += summary, Detail(HOSTILE, number, [*detail.rows, module], stream=0)
        write_rank("runs", lines, rank=rank, world_size=2, config=HOSTILE, host=HOSTILE)
    show(driver, "runs")
    for selector in ("title", "#figures", "#time-about", "#rank-detail"):
        assert HOSTILE in text(driver, selector)
    assert text(driver, "#modules .ytick") == HOSTILE[:38]
    assert point_at(driver, "modules", 0.5, 0.5).startswith(HOSTILE[:38])
    assert driver.find_elements("css selector", "img, b") == []
    assert point_at(driver, "ring", 0.75, 0.75) == "rank 1, step fwd 1wait: 3 ms"


def test_a_run_with_nothing_to_draw_still_gets_its_verdict(driver):
    assert main(["report", str(write_rank("runs")), "--html", "page.html"]) == 0
    driver.get(Path("page.html").resolve().as_uri())
    assert text(driver, "h1").startswith("No iteration was recorded")
