"""The console in Chromium. A tab fails its test on any error in the page, and on any request to another origin."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

PATIENCE_MS = 60_000
expect.set_options(PATIENCE_MS)


@contextmanager
def chromium():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=["--disable-gpu", "--disable-quic"]
        )


class Tab:
    """`refusals` are the statuses that the test provokes, which Chromium logs as errors."""

    def __init__(self, browser, url, refusals=()):
        self.url, self.faults, self.requests = url, [], []
        self._expected = [f"status of {status}" for status in refusals]
        self.page = page = browser.new_page(viewport={"width": 1360, "height": 860})
        page.set_default_timeout(PATIENCE_MS)
        page.on("console", lambda message: self.faults.append(message.text))
        page.on("pageerror", lambda error: self.faults.append(str(error)))
        page.on("request", lambda request: self.requests.append(request.url))
        self.main = page.locator("main")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.page.context.close()
        assert [each for each in self.faults if not any(text in each for text in self._expected)] == []
        assert [each for each in self.requests if not each.startswith(f"{self.url}/")] == []

    def open(self, fragment=""):
        """Afresh, as from a link."""
        self.page.goto("about:blank")
        self.page.goto(f"{self.url}/#{fragment}")
        expect(self.main).to_have_attribute("aria-busy", "false")
        for wrong in ("undefined", "NaN", "[object", "Infinity"):
            assert wrong not in self.main.inner_text()

    def card(self, title):
        return self.page.get_by_role("region", name=title, exact=True)

    def press(self, name):
        self.page.get_by_role("button", name=name, exact=True).click()

    def tab_to(self, target):
        """With the keyboard alone."""
        for _ in range(120):
            if target.evaluate("each => each === document.activeElement"):
                return
            self.page.keyboard.press("Tab")
        raise AssertionError("The keyboard does not reach it.")
