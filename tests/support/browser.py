"""A real browser: Debian's chromium, driven through its chromedriver."""

import contextlib
import os
import shutil
from pathlib import Path

from selenium import webdriver
from selenium.webdriver.support.wait import WebDriverWait

PROGRAM, DRIVER = shutil.which("chromium") or shutil.which("chromium-browser"), shutil.which("chromedriver")
DESKTOP, PHONE, HEIGHT = 1280, 400, 800  # in pixels
_QUIET = ("gpu", "quic", "background-networking", "component-update", "sync")

# Gives each pair of texts that are drawn over each other, and each label that a plot's edge cuts.
_OVERPRINTS = """
    const boxes = [], faults = [], walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
    for (let node; node = walker.nextNode();) {
        const parent = node.parentElement, text = node.textContent.trim(), range = new Range();
        if (!text || !parent.checkVisibility() || parent.closest("#js-plotly-tester, .hoverlayer")) continue;
        range.selectNode(node);
        for (let { left, right, top, bottom } of range.getClientRects()) {
            const area = (right - left) * (bottom - top);
            for (let each = parent; each !== document.body; each = each.parentElement) {
                if (getComputedStyle(each).overflowX === "visible") continue;
                const clip = each.getBoundingClientRect();
                [left, right] = [Math.max(left, clip.left), Math.min(right, clip.right)];
                [top, bottom] = [Math.max(top, clip.top), Math.min(bottom, clip.bottom)];
            }
            if (parent.closest("svg") && (right - left) * (bottom - top) < 0.9 * area) faults.push(`${text} is cut`);
            if (right > left && bottom > top) boxes.push({ node, text, left, right, top, bottom });
        }
    }
    boxes.sort((a, b) => a.top - b.top);
    boxes.forEach((one, at) => {
        for (let other; (other = boxes[++at]) && other.top < one.bottom - 3;) {
            const shared = Math.min(one.right, other.right) - Math.max(one.left, other.left);
            if (shared > 1 && one.node !== other.node) faults.push(`${one.text} over ${other.text}`);
        }
    });
    return faults;
"""
_IS_SETTLED = """
    const plots = [...document.querySelectorAll("[data-plot]")].filter(plot => plot.checkVisibility());
    return document.body.dataset.drawn
        && plots.every(plot => plot.querySelector(".main-svg")?.width.baseVal.value === plot.clientWidth);
"""


@contextlib.contextmanager
def chromium():
    options = webdriver.ChromeOptions()
    options.binary_location = PROGRAM
    flags = ["--headless", "--no-first-run", "--window-size=1300,1000", *(f"--disable-{name}" for name in _QUIET)]
    for flag in flags + ["--no-sandbox"] * (os.geteuid() == 0):  # it does not start as root without that
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(DRIVER)) as driver:
        yield driver


def show(driver, path, theme="light", width=DESKTOP):
    features = [{"name": "prefers-color-scheme", "value": theme}]
    driver.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})
    _emulate(driver, width)
    driver.get(Path(path).resolve().as_uri())
    settle(driver)


def resize(driver, width):
    _emulate(driver, width)
    settle(driver)


def _emulate(driver, width):
    """The narrow screen is a phone's, with touch."""
    screen = {"width": width, "height": HEIGHT, "deviceScaleFactor": 1, "mobile": width == PHONE}
    driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
    driver.execute_cdp_cmd("Emulation.setTouchEmulationEnabled", {"enabled": width == PHONE})


def settle(driver):
    """Waits until every plot is drawn at the width that it now has."""
    wait_for(lambda: driver.execute_script(_IS_SETTLED))


def wait_for(found):
    return WebDriverWait(None, 60, 0.05).until(lambda _: found())


def overprints(driver):
    return driver.execute_script(_OVERPRINTS)


def page_width(driver):
    """It is more than the screen's if something sticks out."""
    return driver.execute_script("return document.documentElement.scrollWidth")


def middle_of(driver, element):
    """Scrolls to an element, and gives its place on the screen."""
    script = "arguments[0].scrollIntoView({block: 'center'}); return arguments[0].getBoundingClientRect()"
    box = driver.execute_script(script, element)
    return {"x": box["x"] + box["width"] / 2, "y": box["y"] + box["height"] / 2}


def tap(driver, element):
    """The browser makes the whole gesture, so that a busy machine cannot turn it into a long press."""
    driver.execute_cdp_cmd("Input.synthesizeTapGesture", {**middle_of(driver, element), "gestureSourceType": "touch"})


def _drag(driver, points):
    """Moves a finger through the points. Lifting it would fling the page, which would scroll on into the next test."""
    moves = [("touchMove", [each]) for each in points[1:]]
    for kind, touching in [("touchStart", points[:1]), *moves, ("touchCancel", [])]:
        driver.execute_cdp_cmd("Input.dispatchTouchEvent", {"type": kind, "touchPoints": touching})


def swipe(driver, element):
    """Drags a finger down from the middle of an element, and gives the pixels by which the page then scrolled."""
    driver.execute_script("document.body.style.marginTop = '100vh'")  # so that even a short page can scroll
    start = middle_of(driver, element)
    before = driver.execute_script("return scrollY")
    _drag(driver, [{**start, "y": start["y"] + down} for down in (0, 40, 80, 120, 120, 120)])
    return before - driver.execute_async_script("requestAnimationFrame(() => arguments[0](scrollY))")
