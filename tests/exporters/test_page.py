"""The page of a run, in a real browser. `tests/slow/test_finding_pages.py` has the findings of real jobs."""

import random
import re

import campaign
import pages
import pytest
import synthetic
from harness import ON_CPU, slow, timing, torchrun
from pages import PAGE, browser, check_both_widths, check_finding, figure, rows, show, text, texts, tiles
from records import iterations, ring_iteration, ring_schedule, write_rank
from synthetic import BYTES, write_ddp

from rankprof.exporters import page
from rankprof.exporters.page.findings import KINDS
from rankprof.schema import (
    CRASHED,
    EXCEPTION,
    FORWARD,
    PARTS,
    PYTHON,
    Detail,
    Frame,
    Incident,
    Iteration,
    MemorySnapshot,
    Row,
    Stacks,
    StackSample,
)

ActionChains = pytest.importorskip("selenium.webdriver").ActionChains
chromium, driver, pytestmark = pages.chromium, pages.driver, pages.needs_browser

HOSTILE = '</script><img src=x onerror="alert(1)"><b>%{x}$data'
MS = 10**6


def slow_rank(**options):
    return write_ddp("runs", extra=lambda rank, _: {"backward": 25 * (rank == 2)}, noise=0, **options)


def point_at(driver, chart, x, y):
    """Moves the mouse to shares of a plot's width and height, and returns what it shows."""
    area = chart.find_element("css selector", ".nsewdrag")
    browser.middle_of(driver, area)
    offsets = round((x - 0.5) * area.size["width"]), round((y - 0.5) * area.size["height"])
    ActionChains(driver).move_to_element_with_offset(area, *offsets).pause(0.2).perform()
    return chart.find_element("css selector", ".hoverlayer").get_attribute("textContent")


def details_in(chart):
    return browser.wait_for(lambda: chart.find_elements("css selector", ".details"))[0]


def click(inside, label):
    inside.find_element("xpath", f'.//button[starts-with(., "{label}")]').click()


def row_warmth(driver, chart):
    """Red less blue, down a heat map as it is drawn."""
    script = """
        const image = new Image(), [chart, done] = arguments;
        image.onload = () => {
            const context = new OffscreenCanvas(image.width, image.height).getContext("2d");
            context.drawImage(image, 0, 0);
            const pixels = context.getImageData(image.width * 0.28, 0, 1, image.height).data;
            done(Array.from({ length: image.height }, (_, row) => pixels[4 * row] - pixels[4 * row + 2]));
        };
        image.src = chart.querySelector(".hm image").href.baseVal;
    """
    return driver.execute_async_script(script, chart)


@timing
def test_the_page_opens_with_the_verdict_and_figures_and_its_charts_show_the_slow_rank(driver):
    peak = MemorySnapshot("train", 1, "forward", None, BYTES, BYTES, BYTES // 4, device_total_bytes=4 * BYTES)
    folder = slow_rank(tokens=lambda *_: 1000, config="dp4", facts=lambda _: {"peak": peak._asdict()})
    show(driver, "report", folder)
    assert text(driver, "h1").startswith("Rank 2 is slow in backward")
    # Nothing tells this run's MFU, or what a device did.
    assert tiles(driver) == {"Iteration time": "125.0 ms", "Throughput": "32,000 tokens/s", "Peak memory": "1.0 GiB"}
    assert "25% of 4.0 GiB" in text(driver, "#tiles")
    assert texts(driver, "h2")[:4] == ["Findings", "Time", "Memory", "Ranks"]
    beside = figure(driver, "A mean iteration on each rank")
    assert [row["Waiting, ms"] for row in rows(beside)] == ["26.00", "26.00", "1.00", "26.00"]
    widths = [each.rect["width"] for each in beside.find_elements("css selector", "td [title=backward]")]
    assert [60 * width / widths[0] for width in widths] == pytest.approx([60, 60, 85, 60], abs=0.5)

    heat_map = figure(driver, "Each rank in each iteration")
    for paper in ("rgb(245, 246, 248)", "rgb(16, 19, 24)"):
        assert driver.execute_script("return getComputedStyle(document.body).backgroundColor") == paper
        warmth = row_warmth(driver, heat_map)
        assert [warmth[round((rank + 0.5) * len(warmth) / 4)] > 50 for rank in range(4)] == [False, False, True, False]
        driver.execute_script("document.getElementById('theme').click()")
    assert point_at(driver, heat_map, 0.275, 0.625) == "rank 2, iteration 7work: 124 ms"
    click(heat_map, "waiting")
    assert point_at(driver, heat_map, 0.525, 0.375) == "rank 1, iteration 12waiting: 26 ms"
    ActionChains(driver).click().perform()
    details = details_in(heat_map)
    assert {"Rank 1": "26.00", "Median rank": "26.00"} in rows(details) and "Iteration 12" in details.text
    details.find_element("css selector", "input").send_keys("\b2")
    assert {"Rank 2": "1.00", "Median rank": "26.00"} in rows(details)
    browser.settle(driver)
    check_finding(driver, campaign.report(folder), "slow_rank")


def write_rings(ranks, steps, count=4, noise=0.0):
    """Rank r waits for 1 + r / 100 ms in each step."""
    for rank in range(ranks):
        chance = random.Random(rank)
        times = [[ms * chance.gauss(1, noise) for ms in (3, 5, 1 + rank / 100, 17)] for _ in range(2 * steps)]
        passes = [("fwd", ring_schedule(steps), times[:steps]), ("bwd", ring_schedule(steps), times[steps:])]
        lines = [line for number in range(count) for line in ring_iteration(number, passes)]
        path = write_rank(
            "runs", lines, rank=rank, world_size=ranks, host=f"node{rank // 8}", peak=BYTES + rank * 10**6
        )
    return path.parent


@pytest.mark.parametrize("ranks", [128, pytest.param(1024, marks=slow)])
@timing
def test_a_large_jobs_page_is_small_its_tables_sort_and_any_rank_shows_its_ring_steps_beside_the_chart(driver, ranks):
    show(driver, "report", write_rings(ranks, 4, count=2))
    longest = 33 * ranks // 64 - 1  # in the row that is pointed at
    wait_ms = f"{1 + longest / 100:.2f}"
    assert PAGE.stat().st_size < 3e6
    ring = figure(driver, "Each rank in each step")
    assert point_at(driver, ring, 0.2, 32.5 / 64) == f"rank {longest}, step fwd 1wait: {wait_ms} ms"
    ActionChains(driver).click().perform()
    browser.wait_for(lambda: ring.find_element("css selector", "input").get_attribute("value") == str(longest))
    details, plot = details_in(ring), ring.find_element("css selector", "[data-plot]")
    steps = [f"{direction} {step}" for direction in ("fwd", "bwd") for step in range(4)]
    times = {"Comm": "3.00", "Compute": "5.00", "Wait": wait_ms, "Total": "17.00"}
    assert rows(details) == [{"Step": step, **times} for step in steps]
    assert details.rect["x"] > plot.rect["x"] + plot.rect["width"] and details.rect["y"] == plot.rect["y"]
    details.find_element("css selector", "input").send_keys("\b\b\b100")
    assert {row["Wait"] for row in rows(details)} == {"2.00"}

    every = figure(driver, "All ranks")
    click(every, "Peak")
    assert [row["Rank"] for row in rows(every)] == [str(ranks - 1 - place) for place in range(12)]
    every.find_element("css selector", f"tr[data-rank='{ranks - 4}']").click()
    assert {row["Wait"] for row in rows(details_in(every))} == {f"{1 + (ranks - 4) / 100:.2f}"}
    click(every, "Host")
    click(every, f"Show all {ranks:,}")
    assert [row["Host"] for row in rows(every)] == [f"node{rank // 8}" for rank in range(ranks)]
    click(every, "Show only")
    browser.settle(driver)

    browser.resize(driver, browser.PHONE)
    peaks = figure(driver, "Peak memory of each rank")
    browser.tap(driver, peaks.find_element("css selector", ".points path:last-child"))
    assert len(rows(details_in(peaks))) == len(steps)
    check_both_widths(driver)


@slow
@timing
def test_at_1024_ranks_a_noisy_ring_of_64_is_rounded_to_fit_and_the_page_says_so(driver):
    show(driver, "report", write_rings(1024, 64, count=1, noise=0.05))
    assert PAGE.stat().st_size < 3e6
    details = details_in(figure(driver, "Each rank in each step"))
    assert len(rows(details)) == 128 and re.search("rounded to [23] significant digits", details.text)
    check_both_widths(driver)


@slow
@timing
def test_at_1024_ranks_a_heat_map_keeps_a_slow_rank_and_a_lone_outlier(driver):
    def extra(rank, number):
        return {"backward": 25 * (rank == 517), "data": 300 * ((rank, number) == (77, 9))}

    folder = write_ddp("runs", 1024, 14, extra)
    show(driver, "report", folder)
    heat_map = figure(driver, "Each rank in each iteration")
    warmth = row_warmth(driver, heat_map)
    assert warmth.index(max(warmth)) / len(warmth) == pytest.approx(517 / 1024, abs=0.02)
    assert point_at(driver, heat_map, 7.5 / 12, 72 / 1024).startswith("rank 77, iteration 9work: 39")
    assert texts(driver, "article .marked td:first-child") == ["517"]
    check_finding(driver, campaign.report(folder), "slow_rank")


@slow
@timing
def test_a_later_ring_unfolds_and_is_the_first_to_go_from_a_page_that_is_too_large(driver, monkeypatch):
    for rank in range(2):
        passes = [("fwd", ring_schedule(steps), [(1, 1, 1.234 + rank, 9)] * steps) for steps in (4, 2)]
        lines = [line for number in range(4) for line in ring_iteration(number, passes)]
        write_rank("runs", lines, rank=rank, world_size=2)
    show(driver, "report", "runs")
    later = figure(driver, "Each rank in each step")
    later.find_element("css selector", "summary").click()
    browser.settle(driver)
    assert [row["Wait"] for row in rows(details_in(later))] == ["2.23"] * 2
    assert point_at(driver, later, 0.75, 0.25) == "rank 0, step fwd 1wait: 1.234 ms"
    monkeypatch.setattr(page, "_MOST_BYTES", 1)
    show(driver, "report", "runs")
    assert [row["Wait"] for row in rows(details_in(figure(driver, "Each rank in each step")))] == ["2.2"] * 4
    assert "no room for each rank's steps in 1 more ring schedule" in text(driver, "#notes")


def write_idle(name):
    """In each iteration of 100 ms, the device is idle for 30 ms in one line and for 10 ms in another."""
    top, library = Frame("/job/train.py", 9, "main"), Frame("/env/site-packages/yaml/loader.py", 5, "load")
    places = [
        *[((top, Frame("/job/model.py", 40, "forward")), "forward", 0)] * 6,
        *[((top, Frame("/job/log.py", 7, name), library), "other", 10 * MS)] * 3,
        ((top._replace(line=12),), "other", 10 * MS),
    ]
    samples = [StackSample(stack, part, PYTHON, 10 * MS, idle_ns, 10 * MS) for stack, part, idle_ns in places]
    lines, parts_ns = [], tuple(60 * MS * (part == FORWARD) for part in PARTS)
    for number in range(12):
        lines.append(Iteration("train", number, number * 100 * MS, 100 * MS, 100 * MS, 0, 1, 1, 1, parts_ns))
        lines.append(Stacks("train", number, True, samples, {"forward": 60 * MS, "other": 40 * MS}))
    return write_rank("runs", lines).parent


@timing
def test_the_flame_graph_has_the_lines_that_leave_the_device_idle(driver):
    folder = write_idle(HOSTILE)
    show(driver, "report", folder, theme="dark")
    assert driver.execute_script("return getComputedStyle(document.body).backgroundColor") == "rgb(16, 19, 24)"
    assert tiles(driver)["Device computes"] == "60%"
    boxes = {
        each.text.rpartition(", ")[0]: each
        for each in driver.find_elements("css selector", "#idle-time .call > button")
    }
    assert list(boxes) == [
        "All sampled idle time",
        "train.py:9 in main",
        f"log.py:7 in {HOSTILE}",
        "yaml/loader.py:5 in load",
        "train.py:12 in main",
    ]
    whole, *_, last = boxes.values()
    assert whole.text.endswith(", 40.0 ms")
    shares = [each.rect["width"] / whole.rect["width"] for each in boxes.values()]
    assert shares == pytest.approx([1, 0.75, 0.75, 0.75, 0.25], abs=0.01)
    assert [row["ms"] for row in rows(figure(driver, "The costliest lines"))] == ["30.00", "10.00"]
    assert text(driver, "article button.blamed").startswith("log.py:7")
    last.click()
    assert (len(texts(driver, "#idle-time .call > button")), last.rect["width"]) == (2, whole.rect["width"])
    check_finding(driver, campaign.report(folder), "host_bound")


def crash():
    for rank in range(3):
        failure = [Incident(10**8, EXCEPTION, "ValueError: no")] * (rank == 1)
        status = {"status": CRASHED} if rank == 1 else {}
        path = write_rank("runs", [*iterations([10] * 6), *failure], rank=rank, world_size=4, **status)
    return path.parent


def exposed_communication():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(synthetic, "WIRE_NS", 60 * MS)
        return write_ddp("runs")


def mishap(fault):
    torchrun(2, "mishaps.py", fault, 1, env={**ON_CPU, "RANKPROF": 1}, check=False)
    return "rankprof-runs"


def uneven_work():
    def more(rank, number):
        return random.Random(f"{rank} {number}").random()

    def extra(*place):
        return {"forward": 30 * more(*place), "backward": 60 * more(*place)}

    return write_ddp("runs", 8, 42, extra, tokens=lambda *place: round(1000 * (1 + more(*place))))


RUNS = {
    "crash": crash,
    "exposed_communication": exposed_communication,
    "data_loading": lambda: write_ddp("runs", extra=lambda *_: {"data": 60}),
    "uneven_work": uneven_work,
    "spike": lambda: write_ddp("runs", iterations=42, extra=lambda _, number: {"gc": 80 * (number % 5 == 0)}),
    "drift": lambda: write_ddp("runs", 2, 3000, lambda _, number: {"forward": number / 50}, sampled=True),
    "memory_growth": lambda: write_ddp("runs", allocated=lambda rank, number: BYTES + (rank == 2) * number * 10**7),
    "memory_imbalance": lambda: write_ddp("runs", 100, 8, allocated=lambda rank, _: BYTES * (1 + (rank == 3))),
    "hang": lambda: mishap("uneven_batches"),
    "collective_mismatch": lambda: mishap("other_size"),
    "crash of a host that ran out of memory": lambda: mishap("workers_leak"),
}


@pytest.mark.parametrize("name", RUNS)
@slow
@timing
def test_a_finding_stands_beside_its_chart(driver, name):
    folder = RUNS[name]()
    show(driver, "report", folder)
    check_finding(driver, campaign.report(folder), name.split()[0])


def test_every_kind_of_finding_has_a_chart_and_a_test():
    sources = "".join(path.read_text() for path in (campaign.ROOT / "analysis/findings").glob("*.py"))
    declared = set(re.findall(r'^    kind\b[\w, ]* = "(\w+)"', sources, re.MULTILINE))
    assert len(declared) > 15 and declared <= set(KINDS) == set(pages.CHARTS)
    assert set(KINDS) <= {*RUNS, *(campaign.expected(case)["kind"] for case in pages.PLANTED)}


@timing
def test_hostile_names_stay_text(driver):
    for rank in range(2):
        lines = []
        for number in range(6):
            passes = [("fwd", ring_schedule(2), [(None, 1, 2 + rank, 9)] * 2)]
            summary, detail = ring_iteration(number, passes, phase=HOSTILE)
            module = Row(FORWARD, HOSTILE[:38], None, 0, 0, MS, 0, MS)
            lines += summary, Detail(HOSTILE, number, [*detail.rows, module], stream=0)
        write_rank("runs", lines, rank=rank, world_size=2, config=HOSTILE, host=HOSTILE)
    show(driver, "report", "runs")
    assert all(HOSTILE in each for each in (driver.title, text(driver, "#about"), text(driver, ".details")))
    assert rows(figure(driver, "Modules"))[0]["Module"] == HOSTILE[:38]
    assert driver.find_elements("css selector", "img, b") == []
    # The time of its transfers is not known.
    assert set(rows(details_in(figure(driver, "Each rank in each step")))[0]) == {"Step", "Compute", "Wait", "Total"}
    check_both_widths(driver)


def test_a_run_with_nothing_to_draw_still_gets_its_verdict(driver):
    show(driver, "report", write_rank("runs", peak=None))
    assert text(driver, "h1").startswith("No iteration was recorded")
    assert (tiles(driver), PAGE.stat().st_size < 1e5) == ({}, True)


def test_the_checks_find_labels_that_overprint_and_a_chart_that_keeps_a_swipe(driver):
    show(driver, "report", write_rank("runs", peak=None), width=browser.PHONE)
    chart = driver.find_element("css selector", ".scroller")
    assert (browser.overprints(driver), browser.swipe(driver, chart) > 50) == ([], True)
    driver.execute_script("document.querySelector('h1').style.marginTop = '-20px'")
    driver.execute_script("arguments[0].addEventListener('touchstart', event => event.preventDefault())", chart)
    assert (len(browser.overprints(driver)), browser.swipe(driver, chart)) == (1, 0)
