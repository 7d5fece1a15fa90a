"""The browser, for these tests and for those of replicas."""

from types import SimpleNamespace

import pytest

from testkit.chromium import launch
from tests.services import require

PATIENCE_MS = 120_000
# The page polls every two seconds, and most tests wait for several polls.
HURRY = "{ const wait = setTimeout; window.setTimeout = (action, ms, ...rest) => wait(action, ms / 8, ...rest); }"


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import expect, sync_playwright  # every run loads this module

    require(SimpleNamespace(program="chromium", package="Debian's chromium"))
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        yield launch(playwright)


@pytest.fixture
def page(browser):
    """It lists what it fetches and each error in its console, and fails the test if a script does."""
    with browser.new_context(locale="en-US", color_scheme="light") as context:
        context.set_default_timeout(PATIENCE_MS)
        context.add_init_script(HURRY)
        page, failures = context.new_page(), []
        page.complaints, page.fetched = [], []
        page.on("console", lambda message: message.type == "error" and page.complaints.append(message.text))
        page.on("request", lambda request: page.fetched.append(request.url))
        page.on("pageerror", lambda error: failures.append(error))
        yield page
        assert failures == []
