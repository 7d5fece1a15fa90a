"""The browser, for these tests and for those of replicas."""

from types import SimpleNamespace

import pytest

from testkit.chromium import launch
from tests.services import require

PATIENCE_MS = 120_000
# The page polls every two seconds, and most tests wait for several polls.
HURRY = "{ const wait = setTimeout; window.setTimeout = (action, ms, ...rest) => wait(action, ms / 8, ...rest); }"


@pytest.fixture(scope="module")
def tab():
    """A module's tests share it, since a new one takes a process of its own and starts cold."""
    from playwright.sync_api import expect, sync_playwright  # every run loads this module

    require(SimpleNamespace(program="chromium", package="Debian's chromium"))
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        page = launch(playwright).new_page(locale="en-US")
        page.set_default_timeout(PATIENCE_MS)
        page.add_init_script(HURRY)
        page.on("console", lambda message: message.type == "error" and page.complaints.append(message.text))
        page.on("request", lambda request: page.fetched.append(request.url))
        page.on("pageerror", lambda error: page.failures.append(error))
        yield page


@pytest.fixture
def page(tab):
    """It lists what it fetches and each error in its console, and fails the test if a script does."""
    tab.complaints, tab.fetched, tab.failures = [], [], []
    tab.set_viewport_size({"width": 1280, "height": 720})
    tab.emulate_media(color_scheme="light")
    yield tab
    tab.evaluate("() => { if (origin !== 'null') for (const one of [localStorage, sessionStorage]) one.clear(); }")
    tab.goto("about:blank")
    assert tab.failures == []
