"""A real, headless Chromium that reaches nothing but files."""

import contextlib
import os
import shutil

import pytest

_FLAGS = [
    "--headless",
    "--window-size=1200,900",
    "--disable-gpu",
    "--disable-dev-shm-usage",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND",
]


@contextlib.contextmanager
def chromium():
    webdriver = pytest.importorskip("selenium.webdriver")
    driver, program = shutil.which("chromedriver"), shutil.which("chromium")
    if not (driver and program):
        pytest.skip("needs chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    # As root it does not start with its sandbox.
    for flag in [*_FLAGS, "--no-sandbox"] if os.geteuid() == 0 else _FLAGS:
        options.add_argument(flag)
    # With the driver named, Selenium downloads nothing.
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        yield browser
