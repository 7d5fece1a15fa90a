import re

import pytest
from playwright.sync_api import expect

from tests.server.harness import CHAT, COMPLETIONS, serving
from tests.tiny import PROSE


@pytest.fixture
def server(tiny_model):
    """One of its own, whose list starts empty."""
    with serving(tiny_model, request_log="off") as running:
        yield running


def ask(server, name, question="Why?", system=None):
    messages = [{"role": "system", "content": system}] * bool(system) + [{"role": "user", "content": question}]
    server.fetch(CHAT, {"messages": messages, "max_tokens": 1}, {"X-Request-Id": name})


def row_of(page, name):
    return page.locator("#rows tr", has=page.get_by_text(name, exact=True))


def test_each_row_names_its_cause_and_the_list_can_be_filtered_by_it(page, server):
    ask(server, "first", "What is a tide?", PROSE[:600])
    ask(server, "other-question", "Who sails at night, and where to?", PROSE[:600])
    ask(server, "stamped", system=f"At 09:15. {PROSE[700:1700]}")
    ask(server, "stamped-again", system=f"At 17:42. {PROSE[700:1700]}")
    server.fetch("/reset_prefix_cache", {})
    ask(server, "after-reset", "What is a tide?", PROSE[:600])
    ask(server, "too-long", "tide " * 3000)
    page.goto(server.url)
    expect(page.locator("#rows tr")).to_have_count(6)
    causes = {
        "hit": ["other-question"],
        "new text": ["stamped", "first"],
        "changed": ["stamped-again"],
        "evicted": ["after-reset"],
        "error": ["too-long"],
    }
    for cause, names in causes.items():
        page.get_by_role("radio", name=cause, exact=True).check()
        expect(page.locator("#rows .name")).to_have_text(names)
        expect(page.locator("#rows .tag")).to_have_text(["invalid 400" if cause == "error" else cause] * len(names))
        expect(page.locator("#meanings").get_by_text(re.compile(rf"^{cause} \w.+\.$"))).to_be_visible()


def test_a_request_that_could_not_hit_shows_why(page, server):
    ask(server, "too-long", "tide " * 3000)
    ask(server, "short")
    server.fetch(COMPLETIONS, b"{", {"X-Request-Id": "not-json"})
    page.goto(server.url)
    for name in ("too-long", "not-json"):
        expect(row_of(page, name)).to_have_text(re.compile(rf"{name}invalid 400 [a-z]+ [^/]+$"))
    expect(row_of(page, "short").locator(".tag")).to_have_text("too short to hit")
    page.get_by_role("radio", name="hit").check()
    expect(page.locator("#requests")).to_contain_text("No recent request is marked “hit”")


def test_the_list_goes_back_and_keeps_the_readers_place_as_requests_arrive(page, server):
    for number in range(130):
        ask(server, f"r{number}")
    page.goto(server.url)
    names, older = page.locator("#rows .name"), page.get_by_role("button", name="Show older requests")
    for length in (20, 120):
        expect(names).to_have_count(length)
        older.click()
    expect(names).to_have_text([f"r{number}" for number in reversed(range(130))])
    expect(older).to_be_hidden()

    row_of(page, "r60").scroll_into_view_if_needed()
    place = row_of(page, "r60").bounding_box()["y"]
    ask(server, "later")
    expect(names.first).to_have_text("later")
    assert row_of(page, "r60").bounding_box()["y"] == pytest.approx(place, abs=2)


def test_the_table_stays_live_around_a_selected_id_and_keeps_it_selected(page, server):
    ask(server, "chosen")
    page.goto(server.url)
    names = page.locator("#rows .name")
    names.click()
    for numbers in (range(1), range(1, 25)):  # it moves down, and then would drop off the end
        for number in numbers:
            ask(server, f"r{number}")
        expect(names.first).to_have_text(f"r{numbers[-1]}")
        expect(names.last).to_have_text("chosen")
        assert page.evaluate("String(getSelection())") == "chosen"
    page.locator("h1").click()
    expect(names.last).to_have_text("r5")
