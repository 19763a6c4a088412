"""Headless Chromium, which can reach nothing but loopback."""

import contextlib
import os
from pathlib import Path

import pytest
from product import tool

FLAGS = [
    "--headless=new",
    "--no-sandbox",
    "--disable-gpu",
    "--disable-dev-shm-usage",
    "--hide-scrollbars",
    "--disable-background-networking",
    "--disable-component-update",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


class Browser:
    def __init__(self, driver):
        self.driver = driver

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)"
        return self.driver.execute_script(script, selector)

    def text(self, selector):
        return "\n".join(self.texts(selector))

    def find(self, selector):
        return self.driver.find_element("css selector", selector)

    def point_at(self, selector):
        """In one go, since a live page may draw the element anew at any moment."""
        event = "new PointerEvent('pointermove', {bubbles: true, clientX: 300, clientY: 300})"
        script = f"document.querySelector(arguments[0]).dispatchEvent({event})"
        self.driver.execute_script(script, selector)

    def hover(self, selector):
        from selenium.webdriver import ActionChains

        element = self.find(selector)
        self.driver.execute_script("arguments[0].scrollIntoView({block: 'center'})", element)
        ActionChains(self.driver, duration=0).move_to_element(element).perform()

    def choose(self, selector, value):
        self.find(f"{selector} option[value='{value}']").click()

    def prefer(self, scheme):
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        self.driver.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})

    def complaints(self):
        return [entry["message"] for entry in self.driver.get_log("browser")]

    def photograph(self, name):
        """Into $RANKHERD_SCREENSHOTS, if that is set."""
        folder = os.environ.get("RANKHERD_SCREENSHOTS")
        for scheme in ("light", "dark") if folder else ():
            self.prefer(scheme)
            height = self.driver.execute_script("return document.body.scrollHeight")
            self.resize(height)
            self.driver.execute_async_script("setTimeout(arguments[0], 400)")
            self.driver.save_screenshot(Path(folder, f"{name}-{scheme}.png"))

    def resize(self, height):
        size = {"width": 1440, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)


@contextlib.contextmanager
def chromium(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    webdriver = pytest.importorskip("selenium.webdriver")
    program, driver = tool("chromium"), tool("chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    for flag in FLAGS:
        options.add_argument(flag)
    # Given the driver's path, Selenium neither downloads one nor reports its use.
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as session:
        browser = Browser(session)
        browser.resize(900)
        yield browser
