"""Chromium, as found on PATH, driven by Playwright."""

import os
import shutil
from contextlib import contextmanager

import pytest

_NAMES = "chromium", "chromium-browser", "google-chrome"
# It is to talk to the test's own server and to nothing else.
_FLAGS = (
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync", "--no-proxy-server"),
    "--host-resolver-rules=MAP proxy.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, "
    "EXCLUDE localhost",
)


@contextmanager
def chromium():
    from playwright.sync_api import expect, sync_playwright

    path = next(filter(None, map(shutil.which, _NAMES)), None)
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not on PATH")
    expect.set_options(timeout=20_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=list(_FLAGS))
        try:
            yield browser
        finally:
            browser.close()


@contextmanager
def watched_page(browser, **options):
    """A page on which a script's error, a dialog or a breach of the policy fails the test."""
    faults = []
    with browser.new_context(**options) as context:
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        page.on("console", lambda m: "Security Policy" in m.text and faults.append(m.text))
        yield page
    assert faults == []


def copied_by(button):
    """Press a button, and return what it has put on the clipboard."""
    button.page.context.grant_permissions(["clipboard-read"])
    button.click()
    return button.page.evaluate("navigator.clipboard.readText()")


def out_of_view(page, selector):
    """Return the text of each such element that is hidden, or is not within the window's width."""
    return page.locator(selector).evaluate_all(
        """all => all.filter((each) => {
            const box = each.getBoundingClientRect();
            const isInView = box.width && box.left >= 0 && box.right <= innerWidth;
            return each.textContent.trim() && !isInView;
        }).map((each) => each.textContent)"""
    )
