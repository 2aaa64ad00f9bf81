"""A real browser: Debian's chromium, driven through its chromedriver."""

import contextlib
import os
import shutil
from pathlib import Path

from selenium import webdriver
from selenium.webdriver.support.wait import WebDriverWait

PROGRAM, DRIVER = shutil.which("chromium") or shutil.which("chromium-browser"), shutil.which("chromedriver")
_QUIET = ("gpu", "quic", "background-networking", "component-update", "sync")


@contextlib.contextmanager
def chromium():
    options = webdriver.ChromeOptions()
    options.binary_location = PROGRAM
    flags = ["--headless", "--no-first-run", "--window-size=1300,2200", *(f"--disable-{name}" for name in _QUIET)]
    for flag in flags + ["--no-sandbox"] * (os.geteuid() == 0):  # it does not start as root without that
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(DRIVER)) as driver:
        yield driver


def show(driver, path, theme="light"):
    features = [{"name": "prefers-color-scheme", "value": theme}]
    driver.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})
    driver.get(Path(path).resolve().as_uri())
    WebDriverWait(driver, 60).until(lambda _: driver.execute_script("return document.body.dataset.drawn"))
