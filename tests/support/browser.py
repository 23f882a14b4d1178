"""Using the console as a person does. FEDFORGET_SCREENSHOTS names a folder for pictures of it."""

import contextlib
import html
import os
import re
import shutil
from pathlib import Path

from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect, sync_playwright

from tests.support.checks import need

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
PHONE, DESK = 375, 1100
# Whatever takes a click must be reached by Tab, in the page's own order.
OFF_THE_KEYBOARD = "a:not([href]), [onclick], [tabindex]:not([tabindex='0'], main)"


@contextlib.contextmanager
def chromium_page(base_url):
    """A script's error, a breach of the page's policy or a call outside `base_url` is a trouble."""
    need("chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
        page, troubles = browser.new_context(base_url=base_url).new_page(), []
        page.set_default_timeout(15_000)
        page.on("pageerror", troubles.append)
        page.on(
            "console", lambda line: "Content Security" in line.text and troubles.append(line.text)
        )
        page.on(
            "request", lambda asked: asked.url.startswith(base_url) or troubles.append(asked.url)
        )
        yield page, troubles


def sign_in(page, token):
    page.context.clear_cookies()
    page.goto("./")
    page.get_by_label("Token").fill(token)
    page.keyboard.press("Enter")
    expect(page.get_by_role("button", name="Sign out")).to_be_visible()


def control(page, name):
    named = page.get_by_role("button", name=name, exact=True)
    return named.or_(page.get_by_role("link", name=name, exact=True))


def press(page, name):
    """By keyboard, so that each test also shows that its work needs no mouse."""
    with page.expect_navigation():
        control(page, name).press("Enter")


def unfold(page, words):
    page.locator("summary", has_text=words).press("Enter")


def download(page, name):
    with page.expect_download() as begun:
        control(page, name).press("Enter")
    return Path(begun.value.path())


def plain_text(page_html):
    """For a check of words alone, which is far quicker without a browser."""
    return " ".join(html.unescape(re.sub("<[^>]+>", " ", page_html.partition("<main")[2])).split())


def look(page, name):
    """No page may hold users' markup, be wider than a phone, or have a fault that axe finds."""
    assert page.locator(f"img, {OFF_THE_KEYBOARD}").count() == 0, name
    for width in (PHONE, DESK):
        page.set_viewport_size({"width": width, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") <= width, name
        if folder := os.environ.get("FEDFORGET_SCREENSHOTS"):
            page.screenshot(path=Path(folder, f"{name}-{width}.png"), full_page=True)
    found = Axe().run(page, options={"resultTypes": ["violations"], "preload": 0})
    assert found.violations_count == 0, f"{name}: {found.generate_report()}"
