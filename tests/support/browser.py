"""A real, headless Firefox that reaches nothing but files."""

import contextlib
import shutil
from pathlib import Path

import pytest

# A proxy that nobody answers at, for what Firefox would fetch on its own.
_OFFLINE = {
    "network.proxy.type": 1,
    "network.proxy.http": "127.0.0.1",
    "network.proxy.http_port": 9,
    "network.proxy.ssl": "127.0.0.1",
    "network.proxy.ssl_port": 9,
    "network.proxy.failover_direct": False,
}


@contextlib.contextmanager
def firefox():
    webdriver = pytest.importorskip("selenium.webdriver")
    driver, program = shutil.which("geckodriver"), shutil.which("firefox")
    if not (driver and program):
        pytest.skip("needs firefox and geckodriver")
    options = webdriver.FirefoxOptions()
    # conda-forge's `firefox` is a script in front of this.
    behind = Path(program).parent / "FirefoxApp/firefox"
    options.binary_location = str(behind) if behind.exists() else program
    options.add_argument("--headless")
    for name, value in _OFFLINE.items():
        options.set_preference(name, value)
    # With the driver named, Selenium downloads nothing.
    with webdriver.Firefox(options, webdriver.FirefoxService(driver)) as browser:
        browser.set_window_size(1200, 900)
        yield browser
